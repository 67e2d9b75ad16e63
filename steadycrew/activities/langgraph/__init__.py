"""Running LangGraph graphs, unchanged, inside activities. `step` is the way in.

A graph's node runs again from its start after a crash or an approval. So that it repeats no call,
`interception` catches each LangChain tool and model call that it makes, and `recording` sends that through
the same policy and journal as an `llm` agent's calls.
"""
