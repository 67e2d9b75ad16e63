"""The steps of an `llm` agent: its prompt, its passes, its replies and its tool calls."""
