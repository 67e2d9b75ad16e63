"""Queueing, committing and reading a turn. The client and the activities share this code."""
