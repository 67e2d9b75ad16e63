"""The worker: its assembly and lifecycle, and the local servers. The keeper starts from here, so it stays light."""
