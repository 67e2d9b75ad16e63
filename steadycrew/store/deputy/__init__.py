"""The deputy: a small second process that tells a busy worker from a dead or frozen one.

Code that blocks the event loop or keeps the GIL stops a worker from renewing its leases, though its calls are
still running. The deputy renews them meanwhile. If the worker dies, the deputy ends them at once.
"""
