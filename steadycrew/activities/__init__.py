"""The steps of a turn: everything that touches a model, a tool, user code or Redis."""
