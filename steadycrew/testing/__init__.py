"""For testing your crews. To get the fixtures, put `pytest_plugins = ["steadycrew.testing"]` in conftest.py."""

from steadycrew.crew.script import ScriptedModel
from steadycrew.testing.stores import InMemorySessionStore, check_session_store

__all__ = ["InMemorySessionStore", "ScriptedModel", "check_session_store"]

pytest_plugins = ["steadycrew.testing.fixtures"]
