"""What every later release must still open: recorded histories, a dump of Redis, and the public API."""
