"""The interpreter of plans. It does no I/O, and all of its state is data."""
