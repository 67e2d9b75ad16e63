"""A custom agent, run as a graph with one node, so that it can interrupt and its calls are recorded."""

from __future__ import annotations

import dataclasses
from typing import Any, TypedDict

from langchain_core.runnables import RunnableConfig
from langgraph.graph import START, StateGraph
from langgraph.pregel import Pregel
from langgraph.types import StateSnapshot

from steadycrew.activities.agents.input import read_agent_input
from steadycrew.activities.agents.state import agent_state
from steadycrew.activities.calls.text_stream import TextStream
from steadycrew.activities.context import StepContext
from steadycrew.activities.langgraph.graph_agent import GraphAgent, as_response
from steadycrew.activities.waiting.events import stored_wait, wait_for_event
from steadycrew.authoring.agents import AgentResponse, BaseAgent
from steadycrew.authoring.slots import Slots
from steadycrew.authoring.waits import Wait
from steadycrew.core.base import Json
from steadycrew.core.wire import facts
from steadycrew.core.wire.steps import GraphStep
from steadycrew.core.wire.waits import StoredWait
from steadycrew.crew.code.calling import call_user_code, takes
from steadycrew.crew.verified import TASK_CONFIG_KEY


class _CustomState(TypedDict, total=False):
    response: Json


class CustomAgent(GraphAgent):
    def __init__(self, context: StepContext[GraphStep], slots: Slots) -> None:
        super().__init__(context, slots)
        self._handler = context.crew.handler(context.node)
        self._streams_itself = (
            isinstance(self._handler, BaseAgent)
            and type(self._handler).astream_process is not BaseAgent.astream_process
        )
        # Its code decides what the reply is, so what its models say isn't shown as the turn's answer.
        self.visible = False
        self.streams = not self._streams_itself
        self.in_session = False

    def graph(self) -> Pregel[Any]:
        builder = StateGraph(_CustomState)
        builder.add_node("run", self._run)
        builder.add_edge(START, "run")
        return builder.compile()

    async def input(self, graph: Pregel[Any], last: StateSnapshot) -> Any:
        return {"response": {}}

    async def response(self, graph: Pregel[Any], values: Any) -> AgentResponse:
        if "wait" in values["response"]:
            return await self._after_wait(StoredWait.model_validate(values["response"]["wait"]))
        return AgentResponse(**values["response"])

    async def _after_wait(self, wait: StoredWait) -> AgentResponse:
        """The handler returned a `Wait`. That is in the graph's last checkpoint, so it doesn't run again."""
        context = self.context
        result = await wait_for_event(context, context.step.frame.own_wait, wait)
        if result.timed_out:
            return AgentResponse(context.agent, result.text, data={"timed_out": True, "key": wait.key})
        if wait.key is None and not (context.assignment.root or context.assignment.caller):
            source = (await read_agent_input(context)).source  # In a pipeline, a sleep hands its input on.
            return AgentResponse(context.agent, source.text, data=source.data)
        return as_response(context.agent, result.text if result.value is None else result.value)

    async def _run(self, state: _CustomState, config: RunnableConfig) -> _CustomState:
        context, handler = self.context, self._handler
        given = await agent_state(context, await read_agent_input(context), self.slots)
        config = {
            **config,
            "configurable": {
                **config["configurable"],
                TASK_CONFIG_KEY: (context.crew.code, context.plan.options),
            },
        }
        if self._streams_itself:
            value = await self._stream(handler.astream_process(given, config))
        else:
            function = handler.process if isinstance(handler, BaseAgent) else handler
            value = await call_user_code(function, *([given, config] if takes(function, 2) else [given]))
        if isinstance(value, Wait):
            return {"response": {"wait": stored_wait(context, value).wire()}}
        return {"response": dataclasses.asdict(as_response(context.agent, "" if value is None else value))}

    async def _stream(self, chunks: Any) -> AgentResponse:
        """Publish the text that `astream_process` yields, and return the response that it ends with."""
        context, name = self.context, self.context.step.frame.child("text")
        _, marks = await context.look_up(name)
        stream = TextStream(
            context, name, marks, enabled=not context.assignment.withheld, visible=context.assignment.visible
        )
        await stream.begin()
        text, response = "", None
        try:
            async for meta, so_far in chunks:
                if meta.get("chunk_type") == "token":
                    text += meta["delta"]
                    stream.add(meta["delta"])
                elif isinstance(so_far, AgentResponse):
                    response = so_far
                elif meta.get("chunk_type") == "final":
                    fields = {
                        key: meta[key]
                        for key in ("next_agent", "slots_update", "slots_tier", "token_usage")
                        if meta.get(key)
                    }
                    response = AgentResponse(
                        context.agent, str(getattr(so_far, "content", so_far) or text), **fields
                    )
        except Exception:
            await stream.discard(None, 0.0)
            raise
        await stream.flush_rest()
        if stream.visible:
            await context.journal.set_flag(facts.streamed_text(context.step.frame, text))
        return response or AgentResponse(context.agent, text)
