"""What users build on: custom agents and middleware."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, NotRequired, TypedDict

from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langgraph.graph.message import add_messages

from steadycrew.moved_modules import keep_stored_name


def _merged(left: dict[str, Any], right: dict[str, Any]) -> dict[str, Any]:
    return {**left, **right}


class OrchestratorState(TypedDict):
    """What a custom agent or a middleware is given."""

    # The conversation.
    messages: Annotated[list[BaseMessage], add_messages]
    # The values of the slots that the agent can see.
    context_slots: Annotated[dict[str, Any], _merged]
    current_agent: str
    # The text of the agent's knowledge modules, by name.
    knowledge_context: Annotated[dict[str, str], _merged]
    session_id: NotRequired[str]
    user_id: NotRequired[str | None]
    tenant_id: NotRequired[str | None]
    # The turn's id.
    request_id: NotRequired[str]
    # This agent's own input, as text.
    task: NotRequired[str]
    # The same input as data, if it is structured.
    input: NotRequired[Any]
    # The latest result of each step of the pipeline, by the step's id.
    steps: NotRequired[dict[str, Any]]
    # The message and the `input` that the turn was sent with.
    user_message: NotRequired[str]
    turn_input: NotRequired[Any]
    # The session's summary, which stands for the messages that are older than those in `messages`.
    summary: NotRequired[str | None]


@dataclass(frozen=True)
class AgentResponse:
    """An agent's reply."""

    agent_name: str
    content: str
    # The agent that gets the reply next, along an edge of the topology. "__end__" ends the turn.
    next_agent: str | None = None
    # The slots to write, and the tier of any of them that should have a certain one.
    slots_update: dict[str, Any] = field(default_factory=dict)
    slots_tier: dict[str, str] = field(default_factory=dict)
    token_usage: dict[str, int] | None = None
    # Structured output.
    data: Any = None


@dataclass(frozen=True)
class AgentConfig:
    """What the crew file says about a custom agent."""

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


keep_stored_name(__name__)
