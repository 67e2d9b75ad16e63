"""Running a tool for an `llm` agent, with what LangGraph would give it in a graph."""

from __future__ import annotations

import asyncio
import copy
import dataclasses
import inspect
import traceback
import warnings
from collections.abc import Callable
from typing import Any, get_args

from langchain_core.messages import ToolMessage, convert_to_messages
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool
from langgraph.errors import GraphBubbleUp
from langgraph.prebuilt import ToolRuntime
from langgraph.store.base import BaseStore
from langgraph.types import Command, interrupt
from pydantic import BaseModel

from steadycrew.activities.agents.history import window_of
from steadycrew.activities.agents.input import read_agent_input
from steadycrew.activities.agents.state import agent_state
from steadycrew.activities.calls.tool_output import outcome_of
from steadycrew.activities.calls.tool_request import Outcome
from steadycrew.activities.context import StepContext
from steadycrew.activities.llm.passes import read_passes
from steadycrew.authoring.slots import Slots
from steadycrew.core.base import Json
from steadycrew.core.secrets import describe
from steadycrew.core.wire.data import Message
from steadycrew.core.wire.steps import CallStep, ModelStep, Step
from steadycrew.crew.code import graph_needs
from steadycrew.crew.code.calling import call_without_exiting
from steadycrew.crew.code.generators import finished
from steadycrew.crew.code.tools import is_async
from steadycrew.providers.messages import to_langchain

# A plain `ToolRuntime` declares that it has no context. When it does have one, LangChain's check of the
# arguments makes Pydantic warn, and the warning would put the turn's context in the worker's log.
warnings.filterwarnings("ignore", r"Pydantic serializer warnings:\s+.*Expected `none`.*field_name='context'")

# Gives the store that the crew's graphs get.
StoreOf = Callable[[StepContext[Step]], BaseStore]


class _MissingState(KeyError):
    pass


class _State(dict[str, Any]):
    """Its errors can be told from any other `KeyError` in a tool."""

    def __missing__(self, key: str) -> Any:
        raise _MissingState(key)


@dataclasses.dataclass(frozen=True)
class Invocation:
    context: StepContext[CallStep]
    tool: BaseTool
    # The model's message that asks for the call, and the call's id in it.
    reply: Message
    call_id: str
    slots: Slots
    store_of: StoreOf

    async def run(self, args: Json) -> Outcome:
        tool = self.tool
        if reason := graph_needs.why_not_callable(tool):
            return Outcome(f"The call was not made: {reason}", is_error=True)
        config = self._config()
        given = args | await self._injected(config)
        options: Json = {"callbacks": config["callbacks"], "metadata": config["metadata"], "config": config}
        # Given a call's id, LangChain turns any result into text, even an object that gives only its address.
        # So the id is passed only where the tool needs it.
        options["tool_call_id"] = self.call_id if graph_needs.needs_call_id(tool) else None
        try:
            if is_async(tool):
                output = await tool.arun(given, **options)
            else:
                output = await asyncio.to_thread(call_without_exiting, tool.run, given, **options)
            return _outcome(tool.name, await finished(output))
        except GraphBubbleUp:
            return Outcome(f"{tool.name} stopped: it {graph_needs.needs_graph(interrupt)}", is_error=True)

    def on_error(self, error: Exception) -> Outcome:
        if isinstance(error, _MissingState):
            return Outcome(f"{self.tool.name} stopped: it {graph_needs.lacks_state(error.args[0])}", True)
        entered = {frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)}
        for function in graph_needs.GRAPH_FUNCTIONS:
            if function.__code__ in entered:
                return Outcome(f"{self.tool.name} stopped: it {graph_needs.needs_graph(function)}", True)
        return Outcome(describe(error), is_error=True)

    def _config(self) -> RunnableConfig:
        context = self.context
        identity = context.ticket.model_dump(include={"session_id", "user_id", "tenant_id"})
        return RunnableConfig(
            callbacks=context.runtime.callbacks, metadata=context.correlation(), configurable=identity
        )

    async def _injected(self, config: RunnableConfig) -> Json:
        parameters = graph_needs.injected_parameters(self.tool)
        state = await self._state() if any(one.kind in ("runtime", "state") for one in parameters) else {}
        values: Json = {}
        for parameter in parameters:
            match parameter.kind, parameter.state_key:
                case "runtime", _:
                    values[parameter.name] = ToolRuntime(
                        state=state,
                        context=_as_context(self.context.ticket.context, parameter.annotation),
                        config=config,
                        stream_writer=lambda _: None,
                        tool_call_id=self.call_id,
                        store=self.store_of(self.context),
                    )
                case "store", _:
                    values[parameter.name] = self.store_of(self.context)
                # LangChain fills this in only for a tool whose schema is a Pydantic model.
                case "call_id", _ if isinstance(self.tool.args_schema, dict):
                    values[parameter.name] = self.call_id
                case "state", None:
                    values[parameter.name] = state
                case "state", str(key) if key in state:
                    values[parameter.name] = state[key]
        return values

    async def _state(self) -> Json:
        """What a custom agent gets. Its messages go on with the agent's own passes, up to this call."""
        context, reply = self.context, self.context.step.reply
        state = await agent_state(context, await read_agent_input(context), self.slots)
        this_pass = ModelStep(
            turn=context.step.turn,
            id=reply,
            assignment=context.assignment,
            frame=reply.visit.body,
            number=reply.number,
        )
        in_pass: StepContext[Any] = context
        passes, _ = await read_passes(dataclasses.replace(in_pass, step=this_pass), window_of(context))
        return _State(state, messages=[*state["messages"], *map(to_langchain, [*passes, self.reply])])


def _as_context(sent: Json, annotation: Any) -> Any:
    """The turn's `context`: a dict, or for a `ToolRuntime[Context]` an instance of that class."""
    sent, kind = copy.deepcopy(sent), next(iter(get_args(annotation)), None)
    if not (isinstance(kind, type) and (dataclasses.is_dataclass(kind) or issubclass(kind, BaseModel))):
        return sent
    names = inspect.signature(kind).parameters
    try:
        return kind(**{name: value for name, value in sent.items() if name in names})
    except (TypeError, ValueError) as error:
        raise ValueError(f"the `context` sent with the turn makes no {kind.__name__}: {error}") from None


def _outcome(name: str, output: Any) -> Outcome:
    """Of a `Command`, the result is the message in its update. Anything else in it needs a graph."""
    parts = output if isinstance(output, list) else [output]
    if not (parts and all(isinstance(part, Command | ToolMessage) for part in parts)):
        return outcome_of(name, output)
    messages, unused = [part for part in parts if isinstance(part, ToolMessage)], []
    for command in (part for part in parts if isinstance(part, Command)):
        update = command.update or {}
        update = dict(update) if isinstance(update, dict) else {"state": update}
        said = update.pop("messages", [])
        messages += [
            one if isinstance(one, ToolMessage) else ToolMessage(one.content, tool_call_id="")
            for one in convert_to_messages(said if isinstance(said, list) else [said])
        ]
        unused += [f'update of "{key}"' for key in update]
        unused += [f"`{field}`" for field in ("goto", "resume") if getattr(command, field)]
    blocks = [
        block
        for one in messages
        for block in ([one.content] if isinstance(one.content, str) else one.content)
    ]
    if unused:
        blocks.append(
            f"{name} ran, but an llm agent can't carry out its Command's {' or '.join(unused)}."
            f" {graph_needs.USE_A_GRAPH}."
        )
    failed = unused or any(one.status == "error" for one in messages)
    content = blocks[0] if len(blocks) == 1 and isinstance(blocks[0], str) else blocks
    return outcome_of(name, ToolMessage(content, tool_call_id="", status="error" if failed else "success"))
