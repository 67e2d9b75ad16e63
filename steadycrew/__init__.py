"""Run teams of LLM agents durably on Temporal."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from steadycrew.moved_modules import keep_old_names

if TYPE_CHECKING:
    from steadycrew.authoring.agents import AgentMiddleware, AgentResponse, BaseAgent, OrchestratorState
    from steadycrew.authoring.builtin_tools.attachments import read_attachment
    from steadycrew.authoring.context import ToolContext, tool_context
    from steadycrew.authoring.plugins import Commit, KnowledgeLoader, RateLimiter, SessionStore, TokenCounter
    from steadycrew.authoring.waits import Wait, WaitTimeoutError, ask_user
    from steadycrew.client.access import NO_TENANT
    from steadycrew.client.client import Client
    from steadycrew.client.handle import TurnHandle
    from steadycrew.core.attachments.stored import Attachment
    from steadycrew.core.errors import RetryableToolError, SteadycrewError
    from steadycrew.core.eviction import EvictionStrategy
    from steadycrew.core.wire.data import (
        Approval,
        AuditEvent,
        Event,
        Memory,
        Message,
        Page,
        Session,
        Slot,
        Turn,
        Usage,
    )
    from steadycrew.core.wire.listed import SessionSummary
    from steadycrew.core.wire.views import ModelRequest
    from steadycrew.crew.crew import Crew
    from steadycrew.crew.loader import load_crew
    from steadycrew.worker.local.servers import local_servers
    from steadycrew.worker.worker import Worker

__version__ = "0.1.0"

keep_old_names()

__all__ = [
    "AgentMiddleware",
    "AgentResponse",
    "Approval",
    "Attachment",
    "AuditEvent",
    "BaseAgent",
    "Client",
    "Commit",
    "Crew",
    "Event",
    "EvictionStrategy",
    "KnowledgeLoader",
    "Memory",
    "Message",
    "ModelRequest",
    "NO_TENANT",
    "OrchestratorState",
    "Page",
    "RateLimiter",
    "RetryableToolError",
    "Session",
    "SessionStore",
    "SessionSummary",
    "Slot",
    "SteadycrewError",
    "TokenCounter",
    "ToolContext",
    "Turn",
    "TurnHandle",
    "Usage",
    "Wait",
    "WaitTimeoutError",
    "Worker",
    "ask_user",
    "load_crew",
    "local_servers",
    "read_attachment",
    "tool_context",
]

# Names load on first use, so that `--help` and a workflow's sandbox import next to nothing.
_HOMES = {
    "core.wire.data": "Approval AuditEvent Event Memory Message Page Session Slot Turn Usage",
    "core.wire.listed": "SessionSummary",
    "core.wire.views": "ModelRequest",
    "core.errors": "RetryableToolError SteadycrewError",
    "core.eviction": "EvictionStrategy",
    "authoring.agents": "AgentMiddleware AgentResponse BaseAgent OrchestratorState",
    "core.attachments.stored": "Attachment",
    "authoring.builtin_tools.attachments": "read_attachment",
    "authoring.context": "ToolContext tool_context",
    "authoring.plugins": "Commit KnowledgeLoader RateLimiter SessionStore TokenCounter",
    "authoring.waits": "Wait WaitTimeoutError ask_user",
    "crew.crew": "Crew",
    "crew.loader": "load_crew",
    "client.access": "NO_TENANT",
    "client.client": "Client",
    "client.handle": "TurnHandle",
    "worker.local.servers": "local_servers",
    "worker.worker": "Worker",
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
