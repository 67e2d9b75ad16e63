"""Running LangGraph graphs, unchanged, inside activities."""
