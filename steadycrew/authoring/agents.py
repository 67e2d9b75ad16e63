"""What users build on: custom agents and middleware."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, NotRequired, TypedDict

from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langgraph.graph.message import add_messages


def _merged(left: dict[str, Any], right: dict[str, Any]) -> dict[str, Any]:
    return {**left, **right}


class OrchestratorState(TypedDict):
    """What a custom agent or a middleware is given.

    `task` is the agent's own input as text, and `input` the same as data where it has any. `steps`
    holds the latest result of each pipeline step. `user_message` and `turn_input` are the request's.
    `summary` is the session's, and stands for messages older than those in `messages`.
    """

    messages: Annotated[list[BaseMessage], add_messages]
    context_slots: Annotated[dict[str, Any], _merged]
    current_agent: str
    knowledge_context: Annotated[dict[str, str], _merged]
    session_id: NotRequired[str]
    user_id: NotRequired[str | None]
    tenant_id: NotRequired[str | None]
    request_id: NotRequired[str]
    task: NotRequired[str]
    input: NotRequired[Any]
    steps: NotRequired[dict[str, Any]]
    user_message: NotRequired[str]
    turn_input: NotRequired[Any]
    summary: NotRequired[str | None]


@dataclass(frozen=True)
class AgentResponse:
    """An agent's reply. `slots_tier` gives the tiers of `slots_update`, and `data` is structured output."""

    agent_name: str
    content: str
    next_agent: str | None = None
    slots_update: dict[str, Any] = field(default_factory=dict)
    slots_tier: dict[str, str] = field(default_factory=dict)
    token_usage: dict[str, int] | None = None
    data: Any = None


@dataclass(frozen=True)
class AgentConfig:
    name: str
    type: str = "custom"
    description: str = ""
    model: str | None = None
    knowledge_enabled: bool = False


class AgentMiddleware:
    """Hooks around an agent. Each may run on another worker, and again after a crash."""

    async def before_invoke(
        self, agent_name: str, state: OrchestratorState, config: RunnableConfig | None
    ) -> OrchestratorState:
        return state

    async def after_invoke(
        self,
        agent_name: str,
        state: OrchestratorState,
        response: AgentResponse,
        config: RunnableConfig | None,
    ) -> AgentResponse:
        return response

    async def on_error(
        self, agent_name: str, state: OrchestratorState, error: Exception, config: RunnableConfig | None
    ) -> None:
        return None


class BaseAgent(ABC):
    """A custom agent. One instance serves every turn on a worker, so keep state in slots."""

    config: AgentConfig = AgentConfig(name="")
    middleware: Sequence[AgentMiddleware] = ()

    def __init__(
        self, config: AgentConfig | None = None, middleware: Sequence[AgentMiddleware] | None = None
    ) -> None:
        self.config = config or self.config
        self.middleware = tuple(middleware or self.middleware)

    @property
    def name(self) -> str:
        return self.config.name

    @abstractmethod
    async def process(
        self, state: OrchestratorState, config: RunnableConfig | None = None
    ) -> AgentResponse: ...

    async def astream_process(
        self, state: OrchestratorState, config: RunnableConfig | None = None
    ) -> AsyncIterator[tuple[dict[str, Any], Any]]:
        """Override to stream. Yield `({"chunk_type": "token", "delta": text}, text_so_far)` for each piece.

        End with `({"chunk_type": "final", ...}, reply)`. The reply is an `AgentResponse`, or else its
        text, with `next_agent`, `slots_update` and `slots_tier` in the first element.
        """
        yield {"chunk_type": "final"}, await self.process(state, config)
