"""The chat of `steadycrew run`."""
