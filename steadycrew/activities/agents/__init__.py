"""What every kind of agent shares: its input, the session's history, its state and its output."""
