"""The state that custom agents, middleware and `map_input` are given."""

from __future__ import annotations

from typing import Any, cast

from steadycrew.activities.agents.history import read_history, size, window_of
from steadycrew.activities.agents.input import AgentInput, content_of
from steadycrew.activities.agents.placeholders import turn_placeholders
from steadycrew.activities.context import StepContext
from steadycrew.authoring.agents import OrchestratorState
from steadycrew.authoring.slots import Slots
from steadycrew.core.graph_choice import starting_agent
from steadycrew.core.wire.data import Message
from steadycrew.core.wire.step_ids import INPUT, StepId
from steadycrew.core.wire.steps import Step
from steadycrew.crew.templates import fill
from steadycrew.providers.messages import to_langchain


def _this_turn(context: StepContext[Step], agent_input: AgentInput) -> list[Message]:
    """The messages of this turn, which follow the session's history.

    For a model or a graph they are the request as it will be sent, so that middleware can change all of it.
    Plain code gets what was said, in order: the user's message, then other agents' replies.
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
    # With input guardrails, the request is the one that they passed, which the turn's first step recorded.
    checked = StepId.first_visit(starting_agent(context.plan, context.ticket.context)).entry_step
    request = checked if context.plan.guards_input and context.step.id != checked else INPUT
    records = await context.journal.read([request, *assignment.steps.values()])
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
    ticket, override = context.ticket, agent_input.changes.messages
    before, after = agent_input.around_history or ([], _this_turn(context, agent_input))
    room = window_of(context) - size(context, [*before, *after])
    summary, history = await read_history(context, room if override is None else 0)
    messages = [*before, *history, *after] if override is None else override
    state = {
        **await read_steps(context),
        "knowledge_context": _knowledge(context),
        "summary": summary,
        "task": agent_input.source.text,
        "input": agent_input.source.value,
        **agent_input.changes.state,
        "messages": [to_langchain(message) for message in messages],
        "context_slots": SlotValues(slots),
        "current_agent": context.agent,
        "session_id": ticket.session_id,
        "user_id": ticket.user_id,
        "tenant_id": ticket.tenant_id,
        "request_id": ticket.turn_id,
    }
    return cast(OrchestratorState, state), len(history)


def _knowledge(context: StepContext[Step]) -> dict[str, str]:
    """A custom agent's own code fills in any other placeholders of its react_core.md."""
    node = context.node
    has_prompt = node.role == "custom" and node.prompt
    prompt = {"react_core": fill(node.prompt, turn_placeholders(context))} if has_prompt else {}
    return prompt | {name: module.text for name, module in node.knowledge.items()}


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
