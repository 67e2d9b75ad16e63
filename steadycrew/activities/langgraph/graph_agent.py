"""From an agent's input to its graph's, and from the graph's final state to the agent's reply."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import uuid
from collections.abc import AsyncIterator
from typing import Any

import structlog
from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    HumanMessage,
    RemoveMessage,
    ToolMessage,
    convert_to_openai_messages,
)
from langgraph.graph.message import REMOVE_ALL_MESSAGES, add_messages
from langgraph.pregel import Pregel
from langgraph.types import StateSnapshot

from steadycrew import compat
from steadycrew.activities.agents.history import read_history, size, window_of
from steadycrew.activities.agents.input import AgentInput, read_agent_input
from steadycrew.activities.agents.state import agent_state
from steadycrew.activities.context import StepContext
from steadycrew.activities.langgraph.last_run import closing_messages
from steadycrew.activities.langgraph.recording.crew_prompt import INSTRUCTION
from steadycrew.activities.langgraph.recording.model_replies import check_is_an_answer
from steadycrew.activities.langgraph.recording.tasks import OURS
from steadycrew.activities.langgraph.settings import declared_settings, settable
from steadycrew.activities.langgraph.state_shape import (
    as_messages,
    chat_key,
    ends_with_message,
    holds,
    text_input,
)
from steadycrew.activities.langgraph.store import store_for
from steadycrew.activities.user_code import runnable_config, user_code
from steadycrew.authoring.agents import AgentResponse
from steadycrew.authoring.slots import Slots
from steadycrew.core.base import Json, as_text, jsonable, strict_json
from steadycrew.core.errors import AgentError
from steadycrew.core.secrets import describe
from steadycrew.core.wire.data import Message
from steadycrew.core.wire.steps import GraphStep
from steadycrew.crew.code.calling import call_user_code
from steadycrew.providers.messages import to_langchain
from steadycrew.providers.think_tags import without_thinking
from steadycrew.store.session.graph_states import thread_of

log = structlog.get_logger("steadycrew")

# Keys of a checkpoint's metadata: the run of the graph that wrote it, which starts with its turn's id,
# and that turn's place in its session.
RUN = "steadycrew_run"
POSITION = "steadycrew_position"


def _text_of(message: BaseMessage) -> str:
    return without_thinking(str(message.text)) if isinstance(message, AIMessage) else str(message.text)


def as_response(agent: str, value: Any) -> AgentResponse:
    """Text is a reply, and any other value is data."""
    if isinstance(value, BaseMessage):
        value = _text_of(value)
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
        self.factory = context.crew.graph_factory(context.node)
        self.store = store_for(context)

    @property
    def thread_id(self) -> str:
        context = self.context
        if self.in_session:
            return thread_of(context.ticket.session_id, context.agent)
        return str(context.step.frame)

    def settings(self, graph: Pregel[Any] | None) -> Json:
        """`config["configurable"]`. No key of the turn's context can replace the turn's own identity.

        A project was written for LangGraph's server, which passes on all that is sent, and nothing else.
        """
        ticket, is_project = self.context.ticket, self.context.crew.is_project
        identity = ticket.model_dump(include={"session_id", "user_id", "tenant_id"}, exclude_none=is_project)
        if is_project or graph is None:
            given = settable(copy.deepcopy(ticket.context))
        else:
            given = declared_settings(graph, ticket.context)
        return given | {"thread_id": self.thread_id, OURS: True, **identity}

    @contextlib.asynccontextmanager
    async def open_graph(self) -> AsyncIterator[Pregel[Any]]:
        """The graph for one step. A project's factory makes it now, and what that opens is closed after."""
        if self.factory is None:
            yield self.graph()
            return
        context, stack = self.context, contextlib.AsyncExitStack()
        given, config = copy.deepcopy(context.ticket.context), runnable_config(context)
        config["configurable"] = self.settings(None)
        try:
            with user_code(context, f'The factory of "{context.agent}"'):
                graph = await self.factory.open(
                    stack, config, compat.runtime_to_run(self.store, given or None)
                )
            yield graph
        finally:
            # The factory isn't shown the exception by which a step waits, since it could swallow or wrap it.
            try:
                await stack.aclose()
            except Exception as error:
                log.warning("a graph's factory failed to close", agent=context.agent, error=describe(error))

    def graph(self) -> Pregel[Any]:
        return self.context.crew.graph(self.context.node)

    async def input(self, graph: Pregel[Any], last: StateSnapshot) -> Any:
        """The graph's input. `last` is its state from earlier turns of the session."""
        context, agent_input = self.context, await read_agent_input(self.context)
        if context.node.map_input:
            state = await agent_state(context, agent_input, self.slots)
            return await call_user_code(context.crew.code.function(context.node.map_input), state)
        if not hasattr(graph, "builder"):  # The functional API takes any value.
            return agent_input.source.value
        fields = _input_fields(graph, agent_input)
        key = _input_chat_key(graph, fields)
        if key is None:
            return fields or self._text_input(graph, agent_input)
        messages = await self._new_messages(graph, key, agent_input, last)
        return {
            **fields,
            key: convert_to_openai_messages(messages) if holds(graph, key) == "dicts" else messages,
        }

    def _text_input(self, graph: Pregel[Any], agent_input: AgentInput) -> Json:
        value = agent_input.source.value
        if isinstance(value, str) and (given := text_input(graph, value)):
            return given
        raise AgentError(
            f'The graph of "{self.context.agent}" has no `messages` that hold a chat, and its input has none'
            f" of its keys ({', '.join(sorted(compat.input_keys(graph)))}). Give the agent a `map_input`"
            " function, or send such an input."
        )

    async def _new_messages(
        self, graph: Pregel[Any], key: str, agent_input: AgentInput, last: StateSnapshot
    ) -> list[BaseMessage]:
        """What to add to the chat that the graph's state has under `key`."""
        context = self.context
        earlier = as_messages(last.values.get(key)) if isinstance(last.values, dict) else []
        given = agent_input.messages(context.assignment.caller)
        merges = getattr(graph.channels[key], "operator", None) is add_messages
        if agent_input.changes.messages and merges:
            return [RemoveMessage(REMOVE_ALL_MESSAGES), *map(to_langchain, given)]
        metadata: Json = dict(last.metadata or {})
        history: list[Message] = []
        if not agent_input.changes.messages:
            # The state has the turns that the graph took part in. Add the turns since then.
            since = metadata.get(POSITION, -1) + 1 if earlier else 0
            _, seen = await read_history(context, window_of(context) - size(context, given), since)
            history = [one for one in seen if one.role != "tool" and not one.tool_calls]
        new = [
            *await closing_messages(context, earlier, str(metadata.get(RUN)), was_cut_short=bool(last.tasks)),
            *map(to_langchain, [*history, *given]),
        ]
        return _with_fresh_instructions(earlier, new) if merges else new

    async def response(self, graph: Pregel[Any], values: Any) -> AgentResponse:
        context = self.context
        if context.node.map_output:
            return as_response(
                context.agent,
                await call_user_code(context.crew.code.function(context.node.map_output), values),
            )
        if hasattr(graph, "builder") and isinstance(values, dict):
            values = {key: value for key, value in values.items() if key in graph.output_channels}
        chat = await self._output_chat_key(graph, values) if isinstance(values, dict) else None
        if chat is None:
            return as_response(context.agent, values)
        *before, last = as_messages(values[chat])
        if isinstance(last, HumanMessage) and before and isinstance(before[-1], AIMessage):
            # A reflection loop ends on a critique in the user's role. The reply is the message before.
            asked = (await read_agent_input(context)).request(context.assignment.caller).text
            last = last if last.text == asked or context.node.map_input else before[-1]
        if isinstance(last, AIMessage):
            check_is_an_answer(last)
        data = values.get("structured_response")
        rest = {key: value for key, value in values.items() if key != chat}
        text = (
            ""
            if isinstance(last, HumanMessage) or (data is not None and isinstance(last, ToolMessage))
            else _text_of(last)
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

    async def _output_chat_key(self, graph: Pregel[Any], values: Json) -> str | None:
        """Where to look for the reply. A chat under another name counts only if the input was put there."""
        if ends_with_message(values.get("messages")):
            return "messages"
        if not hasattr(graph, "builder") or self.context.node.map_input:
            return None
        key = _input_chat_key(graph, _input_fields(graph, await read_agent_input(self.context)))
        return key if key and ends_with_message(values.get(key)) else None


def _input_fields(graph: Pregel[Any], agent_input: AgentInput) -> Json:
    """The keys of the graph's input that the turn's `input`, or a message in JSON, gives a value."""
    keys = compat.input_keys(graph)
    return {key: item for key, item in _as_mapping(agent_input.source.value).items() if key in keys}


def _input_chat_key(graph: Pregel[Any], fields: Json) -> str | None:
    """The key that the conversation goes in, or None if the graph is to get only `fields` or a text."""
    key = chat_key(graph, compat.input_keys(graph))
    if key != "messages":
        return None if fields else key
    return None if key in fields and holds(graph, key) != "chat" else key


def _with_fresh_instructions(earlier: list[BaseMessage], new: list[BaseMessage]) -> list[BaseMessage]:
    """System messages from middleware or a transcript hold for one run, and must not pile up in the state."""
    stale = [RemoveMessage(one.id) for one in earlier if one.id and one.id.startswith(INSTRUCTION)]
    for message in new:
        if message.type == "system":
            message.id = f"{INSTRUCTION}{uuid.uuid4()}"
    return [*stale, *new]


def _as_mapping(value: Any) -> Json:
    try:
        value = strict_json(value) if isinstance(value, str) else value
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}
