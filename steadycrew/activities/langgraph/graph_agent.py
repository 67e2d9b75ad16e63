"""From an agent's input to its graph's, and from the graph's final state to the agent's reply."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import uuid
from typing import Any

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    HumanMessage,
    RemoveMessage,
    ToolMessage,
    convert_to_messages,
)
from langgraph.graph.message import REMOVE_ALL_MESSAGES, add_messages
from langgraph.pregel import Pregel
from langgraph.types import StateSnapshot

from steadycrew import compat
from steadycrew.activities.agents.history import read_history, size, window_of
from steadycrew.activities.agents.input import read_agent_input
from steadycrew.activities.agents.state import agent_state
from steadycrew.activities.context import StepContext
from steadycrew.authoring.agents import AgentResponse
from steadycrew.authoring.slots import Slots
from steadycrew.core.base import Json, as_text, jsonable, strict_json
from steadycrew.core.errors import AgentError
from steadycrew.core.wire.data import Message
from steadycrew.core.wire.steps import GraphStep
from steadycrew.crew.code.calling import call_user_code
from steadycrew.providers.messages import NO_RESULT, to_langchain
from steadycrew.turns.transcript import LOSS_NOTE, MAY_HAVE_RUN

# Keys of a checkpoint's metadata: the run of the graph that wrote it, which starts with its turn's id,
# and that turn's place in its session.
RUN = "steadycrew_run"
POSITION = "steadycrew_position"
# Starts the id of each system message that we add to the state.
_INSTRUCTION = "steadycrew-instruction-"
_TURNS_SEARCHED = 50


def as_response(agent: str, value: Any) -> AgentResponse:
    """Text is a reply, and any other value is data."""
    if isinstance(value, BaseMessage):
        value = str(value.text)
    if not isinstance(value, AgentResponse):
        value = (
            AgentResponse(agent, value) if isinstance(value, str) else AgentResponse(agent, "", data=value)
        )
    tiers = {key: str(getattr(tier, "value", tier)) for key, tier in (value.slots_tier or {}).items()}
    fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    fields |= {"slots_tier": tiers, "slots_update": value.slots_update or {}}
    plain = jsonable(fields)
    return AgentResponse(**{**plain, "content": as_text(plain["content"] or "")})


class GraphAgent:
    streams = True

    def __init__(self, context: StepContext[GraphStep], slots: Slots) -> None:
        self.context = context
        self.slots = slots
        self.visible = context.assignment.visible
        # Whether the graph's state lasts from one turn of the session to the next.
        self.in_session = context.plan.session.enabled and not context.assignment.may_run_concurrently

    def graph(self) -> Pregel[Any]:
        return self.context.crew.graph(self.context.node)

    async def input(self, graph: Pregel[Any], last: StateSnapshot) -> Any:
        """The graph's input. `last` is its state from earlier turns of the session."""
        context, agent_input = self.context, await read_agent_input(self.context)
        if context.node.map_input:
            state = await agent_state(context, agent_input, self.slots)
            return await call_user_code(context.crew.code.function(context.node.map_input), state)
        value, values = agent_input.source.value, last.values
        if not hasattr(graph, "builder"):  # The functional API takes any value.
            return value
        keys = compat.input_keys(graph)
        fields = {key: item for key, item in _as_mapping(value).items() if key in keys}
        if "messages" not in keys:
            if not fields:
                raise AgentError(
                    f'The graph of "{context.agent}" has no `messages`, and its input has none of its keys'
                    f" ({', '.join(sorted(keys))}). Give the agent a `map_input` function, or send such an"
                    " input."
                )
            return fields
        earlier = convert_to_messages(values.get("messages") or []) if isinstance(values, dict) else []
        given = agent_input.messages(context.assignment.caller)
        merges = getattr(graph.channels["messages"], "operator", None) is add_messages
        if agent_input.changes.messages and merges:
            return {**fields, "messages": [RemoveMessage(REMOVE_ALL_MESSAGES), *map(to_langchain, given)]}
        metadata: Json = dict(last.metadata or {})
        history: list[Message] = []
        if not agent_input.changes.messages:
            # The state has the turns that the graph took part in. Add the turns since then.
            since = metadata.get(POSITION, -1) + 1 if earlier else 0
            _, seen = await read_history(context, window_of(context) - size(context, given), since)
            history = [one for one in seen if one.role != "tool" and not one.tool_calls]
        new = [
            *await self._missing_results(earlier, str(metadata.get(RUN))),
            *map(to_langchain, [*history, *given]),
        ]
        return {**fields, "messages": _with_fresh_instructions(earlier, new) if merges else new}

    async def _missing_results(self, earlier: list[BaseMessage], run: str) -> list[ToolMessage]:
        """A turn that ended early may have left calls unanswered. The session knows which were made."""
        context, unanswered = self.context, _unanswered(earlier)
        if not unanswered:
            return []
        stop = context.position
        session = context.store.session(context.ticket)
        exchanges = await session.exchanges(max(0, stop - _TURNS_SEARCHED), stop) if stop else []
        said = [one for past in exchanges if run.startswith(f"{past.turn_id}/") for one in past.messages]
        # Where an id was used twice, there is no telling whose result it is.
        reused = {one.tool_call_id for one in earlier if isinstance(one, ToolMessage)}
        made = {
            one.tool_call_id: one
            for one in said
            if one.agent == context.agent and one.tool_call_id not in reused
        }
        why = MAY_HAVE_RUN if said and LOSS_NOTE in said[-1].text else NO_RESULT
        results = [made.get(call) or Message(role="tool", content=why, is_error=True) for call in unanswered]
        return [
            ToolMessage(result.text, tool_call_id=call, status="error" if result.is_error else "success")
            for call, result in zip(unanswered, results, strict=True)
        ]

    def runtime_context(self, graph: Pregel[Any]) -> Any:
        """Of the request's context, the keys that the graph's `context_schema` names."""
        kinds = getattr(graph.context_schema, "__mro__", ())
        names = {name for kind in kinds for name in inspect.get_annotations(kind)}
        given = {
            key: copy.deepcopy(item) for key, item in self.context.ticket.context.items() if key in names
        }
        if given or graph.context_schema is None:
            return given or None
        try:
            return graph.context_schema()
        except (TypeError, ValueError):  # Not all of its fields have defaults.
            return None

    async def response(self, graph: Pregel[Any], values: Any) -> AgentResponse:
        context = self.context
        if context.node.map_output:
            return as_response(
                context.agent,
                await call_user_code(context.crew.code.function(context.node.map_output), values),
            )
        if hasattr(graph, "builder") and isinstance(values, dict):
            values = {key: value for key, value in values.items() if key in graph.output_channels}
        if not (isinstance(values, dict) and values.get("messages")):
            return as_response(context.agent, values)
        *before, last = convert_to_messages(values["messages"])
        if isinstance(last, HumanMessage) and before and isinstance(before[-1], AIMessage):
            # A reflection loop ends on a critique in the user's role. The reply is the message before.
            asked = (await read_agent_input(context)).request(context.assignment.caller).text
            last = last if last.text == asked or context.node.map_input else before[-1]
        data = values.get("structured_response")
        rest = {key: value for key, value in values.items() if key != "messages"}
        text = (
            ""
            if isinstance(last, HumanMessage) or (data is not None and isinstance(last, ToolMessage))
            else str(last.text)
        )
        if not text.strip() and data is None and not rest:
            raise AgentError(
                f'The graph of "{context.agent}" ended with no reply. End it on a message with text, or give'
                " it a `map_output`."
            )
        return as_response(
            context.agent,
            AgentResponse(context.agent, text, data=rest if data is None and not text else data),
        )


def _with_fresh_instructions(earlier: list[BaseMessage], new: list[BaseMessage]) -> list[BaseMessage]:
    """System messages from middleware or a transcript hold for one run, and must not pile up in the state."""
    stale = [RemoveMessage(one.id) for one in earlier if one.id and one.id.startswith(_INSTRUCTION)]
    for message in new:
        if message.type == "system":
            message.id = f"{_INSTRUCTION}{uuid.uuid4()}"
    return [*stale, *new]


def _as_mapping(value: Any) -> Json:
    try:
        value = strict_json(value) if isinstance(value, str) else value
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def _unanswered(messages: list[BaseMessage]) -> list[str]:
    answered = set()
    for message in reversed(messages):
        if not isinstance(message, ToolMessage):
            calls = message.tool_calls if isinstance(message, AIMessage) else []
            return [str(call["id"]) for call in calls if call["id"] not in answered]
        answered.add(message.tool_call_id)
    return []
