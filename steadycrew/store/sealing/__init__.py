"""Encryption of what Redis holds. `Connection` applies it to every command, so no other code has to."""
