"""The local servers: a real Temporal and a real Redis that are installed and started on demand.

All processes with the same `Home` folder share one pair of servers. `servers.local_servers` joins them, and
starts the `keeper` if there is none. The keeper runs the `processes` until their last user has left. They all
coordinate through the file locks that `Home` lists.
"""
