"""The state that custom agents, middleware and `map_input` are given, and the errors of such code."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator
from typing import Any, cast

import structlog
from langchain_core.runnables import RunnableConfig

from steadycrew.activities.context import StepContext
from steadycrew.activities.llm.conversation import (
    AgentInput,
    content_of,
    read_history,
    read_records,
    size,
    window_of,
)
from steadycrew.activities.postponing import Detour
from steadycrew.activities.providers.messages import to_langchain
from steadycrew.authoring.agents import OrchestratorState
from steadycrew.authoring.slots import Slots
from steadycrew.core.base import cut
from steadycrew.core.errors import AgentError, SteadycrewError
from steadycrew.core.secrets import redact
from steadycrew.core.wire.data import Message
from steadycrew.core.wire.protocol import INPUT, Step

log = structlog.get_logger("steadycrew")


def _this_turn(context: StepContext[Step], agent_input: AgentInput) -> list[Message]:
    """For a model or a graph, the request as it will be sent, so that middleware can change all of it.

    For plain code, what was said in its order: the user's message, then other agents' replies.
    """
    node = context.node
    if node.kind == "loop" or (node.role == "graph" and not node.map_input):
        return [*agent_input.transcript, agent_input.request(context.assignment.caller)]
    said = Message(role="user", content=content_of(agent_input.message or agent_input.source))
    replies = [
        reply.message or Message(role="assistant", content=reply.text) for reply in agent_input.earlier
    ]
    return [*agent_input.transcript, said, *replies] if agent_input.message else [said]


async def read_steps(context: StepContext[Step]) -> dict[str, Any]:
    """What templates and agents know of the turn: each pipeline step's latest result, and the request."""
    assignment = context.assignment
    cleared = f"1-{context.plan.entry}/0"
    request = cleared if context.plan.guards_input and context.step.id != cleared else INPUT
    records = await read_records(context, [request, *assignment.steps.values()])
    message = records[request].message
    return {
        "steps": {name: records[ref].value for name, ref in assignment.steps.items()},
        "user_message": message.text if message else "",
        "turn_input": records[request].data,
    }


async def agent_state(context: StepContext[Step], agent_input: AgentInput, slots: Slots) -> OrchestratorState:
    state, _ = await state_and_history(context, agent_input, slots)
    return state


async def state_and_history(
    context: StepContext[Step], agent_input: AgentInput, slots: Slots
) -> tuple[OrchestratorState, int]:
    """The state, and how many of its messages are from earlier turns."""
    ticket, override = context.ticket, agent_input.override
    before, after = agent_input.around_history or ([], _this_turn(context, agent_input))
    room = window_of(context) - size(context, [*before, *after])
    summary, history = await read_history(context, room if override is None else 0)
    messages = [*before, *history, *after] if override is None else override
    state = {
        **await read_steps(context),
        "knowledge_context": (
            {"react_core": context.node.prompt}
            if context.node.role == "custom" and context.node.prompt
            else {}
        )
        | {name: slot.text for name, slot in context.node.knowledge.items()},
        "summary": summary,
        "task": agent_input.source.text,
        "input": agent_input.source.value,
        **(agent_input.entered.extra.get("state", {}) if agent_input.entered else {}),
        "messages": [to_langchain(message) for message in messages],
        "context_slots": SlotValues(slots),
        "current_agent": context.agent,
        "session_id": ticket.session_id,
        "user_id": ticket.user_id,
        "tenant_id": ticket.tenant_id,
        "request_id": ticket.turn_id,
    }
    return cast(OrchestratorState, state), len(history)


class SlotValues(dict[str, Any]):
    """A plain copy of the slots. Reading a key counts as using that slot, as `lru` needs to know."""

    def __init__(self, slots: Slots) -> None:
        super().__init__(slots.snapshot())
        self._slots = slots

    def __getitem__(self, key: str) -> Any:
        self._slots.get(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self.items()),)


def runnable_config(context: StepContext[Step], **metadata: Any) -> RunnableConfig:
    fields = {key: value for key, value in context.correlation().items() if not key.startswith("langgraph")}
    return RunnableConfig(callbacks=context.runtime.callbacks, metadata=fields | metadata, configurable={})


def blamed(context: StepContext[Step], who: str, error: BaseException) -> AgentError:
    trace = redact("".join(traceback.format_exception(error)))
    log.warning("user code raised", who=who, trace=cut(trace, 20_000))
    return AgentError(f"{who} raised {context.crew.code.blame(error)}. Mend the code, then retry the turn.")


@contextlib.contextmanager
def user_code(context: StepContext[Step], who: str) -> Iterator[None]:
    """Our own errors pass as they are, so that user code can end a turn with the type that it chooses."""
    try:
        yield
    except (SteadycrewError, Detour):
        raise
    except (Exception, SystemExit) as error:
        raise blamed(context, who, error) from None
