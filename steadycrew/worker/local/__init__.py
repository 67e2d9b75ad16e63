"""The local servers: a real Temporal and a real Redis that are installed and started on demand."""
