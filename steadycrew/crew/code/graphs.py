"""Making LangGraph graphs: a user's own, and the one that stands for an `llm` agent."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from langchain_core.messages import SystemMessage
from langchain_core.tools import BaseTool
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel

from steadycrew.core.base import Json
from steadycrew.core.errors import CrewError
from steadycrew.core.wire.plan import Node
from steadycrew.crew.code.crew_model import CrewModel, gateway, with_options


def graph_of_llm_agent(node: Node, crew_model: CrewModel, tools: list[BaseTool]) -> StateGraph[Any]:
    """The agent's loop of model and tools, as an uncompiled graph that a user can add nodes to."""
    if node.reply_format != "tools":
        raise CrewError(
            f'a graph calls tools natively, and "{node.name}" replies in {node.reply_format}. Give it'
            " `reply_format: tools`."
        )
    model = with_options(crew_model, {"tools": tools})

    async def agent(state: MessagesState) -> Json:
        step = gateway.get()
        prompt = await step.system_prompt(node.name) if step else node.prompt
        system = [SystemMessage(prompt)] if prompt else []
        return {"messages": [await model.ainvoke([*system, *state["messages"]])]}

    def onward(state: MessagesState) -> str:
        return "tools" if getattr(state["messages"][-1], "tool_calls", None) else END

    graph = StateGraph(MessagesState)
    graph.add_node("agent", agent)
    graph.add_node("tools", ToolNode(tools, handle_tool_errors=True))
    graph.add_edge(START, "agent")
    graph.add_conditional_edges("agent", onward, ["tools", END])
    graph.add_edge("tools", "agent")
    return graph


def build_graph(
    found: Any, offered: dict[str, Callable[[], Any]], blame: Callable[[BaseException], str]
) -> Pregel[Any]:
    """Compile what a crew names as its graph: a `StateGraph`, a compiled graph, or a factory of either.

    `offered` has the parameters that a factory may take, each with a function that makes its value. Only
    those that the factory names are made. `blame` words an error of the user's code.
    """
    try:
        if is_factory(found):
            parameters = inspect.signature(found).parameters
            if inspect.iscoroutinefunction(found):
                raise CrewError(
                    "a graph's factory must be a plain function. Open resources in the worker's lifespan."
                )
            found = found(**{name: make() for name, make in offered.items() if name in parameters})
        return compiled(found)
    except CrewError:
        raise
    except Exception as error:
        raise CrewError(
            f"the graph can't be built: {blame(error)}. A factory may take: {', '.join(offered)}."
        ) from None


def is_factory(found: Any) -> bool:
    return callable(found) and not isinstance(found, Pregel | StateGraph)


def compiled(graph: Any) -> Pregel[Any]:
    if isinstance(graph, StateGraph):
        return graph.compile()
    if not isinstance(graph, Pregel):
        raise CrewError(
            f"this is a {type(graph).__name__}. Give a StateGraph, a compiled graph, or a function that"
            " returns one."
        )
    return graph


def first_nodes(graph: Pregel[Any]) -> str:
    """The names of the nodes that the graph starts with, as a label for its first step in the Temporal UI."""
    builder = getattr(graph, "builder", None)
    if builder is None:
        return ", ".join(graph.nodes)
    return ", ".join(sorted(target for source, target in builder.edges if source == START)) or "start"
