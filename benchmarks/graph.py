"""The job as a LangGraph graph, and the two workflows: Temporal's plugin, and bare activities."""

import operator
from datetime import timedelta
from typing import Annotated, Any, TypedDict

from temporalio import activity, workflow

with workflow.unsafe.imports_passed_through():
    from langchain_core.messages import SystemMessage, convert_to_messages
    from langgraph.graph import END, START, StateGraph
    from temporalio.langgraph import graph

    from benchmarks.job import InstantModel, fetch

Messages = list[dict[str, Any]]
TIMEOUT = timedelta(seconds=60)
MODEL = InstantModel()


class State(TypedDict):
    messages: Annotated[Messages, operator.add]


async def route(state: State) -> State:
    await MODEL.ainvoke([SystemMessage("Route"), *convert_to_messages(state["messages"])])
    return {"messages": []}


async def model(state: State) -> State:
    reply = await MODEL.ainvoke([SystemMessage("Work"), *convert_to_messages(state["messages"])])
    return {"messages": [{"role": "assistant", "content": reply.text, "tool_calls": reply.tool_calls}]}


async def tool(state: State) -> State:
    (call,) = state["messages"][-1]["tool_calls"]
    return {
        "messages": [
            {"role": "tool", "content": await fetch.ainvoke(call["args"]), "tool_call_id": call["id"]}
        ]
    }


async def onward(state: State) -> str:
    return "tool" if state["messages"][-1]["tool_calls"] else END


def job_graph() -> StateGraph[State]:
    builder = StateGraph(State)
    for node in (route, model, tool):
        builder.add_node(node, metadata={"execute_in": "activity", "start_to_close_timeout": TIMEOUT})
    builder.add_edge(START, "route").add_edge("route", "model").add_edge("tool", "model")
    return builder.add_conditional_edges("model", onward, ["tool", END])


@workflow.defn
class PluginTurn:
    @workflow.run
    async def run(self, messages: Messages) -> str:
        state = await graph("job").compile().ainvoke({"messages": messages}, {"recursion_limit": 1000})
        return str(state["messages"][-1]["content"])


@activity.defn
async def nothing() -> None:
    pass


@workflow.defn
class BareTurn:
    @workflow.run
    async def run(self) -> None:
        for _ in range(4):
            await workflow.execute_activity(nothing, start_to_close_timeout=TIMEOUT)
