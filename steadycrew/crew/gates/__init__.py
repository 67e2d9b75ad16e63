"""The expressions that decide whether a tool call needs approval."""
