"""The Python client. `Client` and `TurnHandle` are its public API, and the other modules do their work."""
