"""The worker: its assembly and lifecycle, and the local servers."""
