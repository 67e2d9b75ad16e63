"""A metrics collector for tests."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple


class AgentRun(NamedTuple):
    agent_name: str
    seconds: float
    token_usage: Mapping[str, int] | None
    error: Exception | None


class InMemoryMetricsCollector:
    """Give it to `MetricsMiddleware`, and read `runs`."""

    def __init__(self) -> None:
        self.runs: list[AgentRun] = []

    def record(
        self, agent_name: str, seconds: float, token_usage: Mapping[str, int] | None, error: Exception | None
    ) -> None:
        self.runs.append(AgentRun(agent_name, seconds, token_usage, error))
