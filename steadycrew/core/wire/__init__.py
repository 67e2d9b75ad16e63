"""The data that Temporal and Redis store. Its field names and defaults must never change."""
