"""The HTTP API and the console, as an app to run or to mount in your own."""

from steadycrew.server.app import create_app
from steadycrew.server.auth.callers import Caller

__all__ = ["Caller", "create_app"]
