"""Crew folders: their schema, their loading, and what their Python code builds on."""
