"""The steps of an `llm` agent: its prompt, its conversation, its replies and its tool calls."""
