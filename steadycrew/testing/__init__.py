"""For testing your crews. For the fixtures, put `pytest_plugins = ["steadycrew.testing"]` in conftest.py."""

from steadycrew.crew.code.script import ScriptedModel
from steadycrew.testing.cases import case_tests
from steadycrew.testing.metrics import InMemoryMetricsCollector
from steadycrew.testing.stores import InMemorySessionStore, check_session_store

__all__ = [
    "InMemoryMetricsCollector",
    "InMemorySessionStore",
    "ScriptedModel",
    "case_tests",
    "check_session_store",
]

pytest_plugins = ["steadycrew.testing.fixtures"]
