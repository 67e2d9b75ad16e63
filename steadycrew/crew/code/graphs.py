"""A user's LangGraph graph: finding it, looking inside it, and the model that a crew lends it."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable, Coroutine, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, SystemMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.runnables import Runnable
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langchain_core.utils.json import parse_json_markdown
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel

from steadycrew.core.base import Json, strict_json
from steadycrew.core.errors import CrewError
from steadycrew.core.wire.plan import Node

if TYPE_CHECKING:
    from steadycrew.crew.crew import Crew

_SEARCH_DEPTH = 8
_CODE_FIELDS = (
    "func",
    "afunc",
    "coroutine",
    "bound",
    "steps",
    "args",
    "keywords",
    "tools",
    "__self__",
    "__func__",
)


class Gateway(Protocol):
    """The running step, as the crew's model reaches it."""

    async def ask_crew_model(
        self, agent: str, messages: list[BaseMessage], options: Json, quiet: bool
    ) -> AIMessage: ...

    async def system_prompt(self, agent: str) -> str: ...

    def from_thread(self, work: Coroutine[Any, Any, Any]) -> Any: ...


gateway: ContextVar[Gateway | None] = ContextVar("steadycrew_gateway", default=None)
# True while a request that has passed the gateway is being sent. Models that it goes through are part of it.
in_request: ContextVar[bool] = ContextVar("steadycrew_in_request", default=False)


class CrewModel(BaseChatModel):
    """Stands for an agent's model: whichever the turn is pinned to, with its fallbacks, or the script."""

    crew: Any
    agent: str

    @property
    def _llm_type(self) -> str:
        return "steadycrew"

    def bind_tools(self, tools: Sequence[Any], **kwargs: Any) -> Runnable[Any, AIMessage]:
        return self.bind(tools=[convert_to_openai_tool(tool) for tool in tools], **kwargs)

    def with_structured_output(
        self, schema: Any, *, include_raw: bool = False, **kwargs: Any
    ) -> Runnable[Any, Any]:
        """By a forced tool call, which every provider has, unless the method is `json_mode`."""
        if kwargs.get("method") != "json_mode":
            return super().with_structured_output(schema, include_raw=include_raw, **kwargs)

        def parse(reply: AIMessage) -> Any:
            value = parse_json_markdown(reply.text, parser=strict_json)
            parsed = schema.model_validate(value) if hasattr(schema, "model_validate") else value
            return {"raw": reply, "parsed": parsed, "parsing_error": None} if include_raw else parsed

        return self.bind(response_format={"type": "json_object"}) | parse

    async def _agenerate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: Any = None,
        **kwargs: Any,
    ) -> ChatResult:
        options = {**kwargs, **({"stop": stop} if stop else {})}
        if (running := gateway.get()) and not in_request.get():
            reply = await running.ask_crew_model(
                self.agent, messages, options, "nostream" in getattr(run_manager, "tags", ())
            )
        else:
            plan = self.crew.plan
            model = self.crew.model(plan, plan.nodes[self.agent].model, self.agent)
            reply = await bound(model, options).ainvoke(messages, {"callbacks": []})
        return ChatResult(generations=[ChatGeneration(message=reply)])

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: Any = None,
        **kwargs: Any,
    ) -> ChatResult:
        running, work = gateway.get(), self._agenerate(messages, stop, run_manager, **kwargs)
        result: ChatResult = (
            running.from_thread(work) if running and not in_request.get() else asyncio.run(work)
        )
        return result


def bound(model: BaseChatModel, options: Json) -> Runnable[Any, AIMessage]:
    """`model` with the options of one request, tools among them."""
    rest = {name: value for name, value in options.items() if name != "tools" and value is not None}
    if options.get("tools"):
        return model.bind_tools(options["tools"], **rest)
    return model.bind(**rest) if rest else model


def native_graph(crew: Crew, node: Node) -> StateGraph[Any]:
    if node.reply_format != "tools":
        raise CrewError(
            f'a graph calls tools natively, and "{node.name}" replies in {node.reply_format}. Give it'
            " `reply_format: tools`."
        )
    tools = [crew.tool(spec) for spec in node.tools]
    model = bound(CrewModel(crew=crew, agent=node.name), {"tools": tools})

    async def agent(state: MessagesState) -> Json:
        running = gateway.get()
        prompt = await running.system_prompt(node.name) if running else node.prompt
        reply = await model.ainvoke([*([SystemMessage(prompt)] if prompt else []), *state["messages"]])
        return {"messages": [reply]}

    def onward(state: MessagesState) -> str:
        return "tools" if getattr(state["messages"][-1], "tool_calls", None) else END

    graph = StateGraph(MessagesState)
    graph.add_node("agent", agent)
    graph.add_node("tools", ToolNode(tools, handle_tool_errors=True))
    graph.add_edge(START, "agent")
    graph.add_conditional_edges("agent", onward, ["tools", END])
    graph.add_edge("tools", "agent")
    return graph


def compiled(
    found: Any, offered: dict[str, Callable[[], Any]], blame: Callable[[BaseException], str]
) -> Pregel[Any]:
    """A graph, a compiled graph, or what a factory returns when given the `offered` that it names."""
    try:
        if callable(found) and not isinstance(found, Pregel | StateGraph):
            parameters = inspect.signature(found).parameters
            if inspect.iscoroutinefunction(found):
                raise CrewError(
                    "a graph's factory must be a plain function. Open resources in the worker's lifespan."
                )
            found = found(**{name: make() for name, make in offered.items() if name in parameters})
        if isinstance(found, StateGraph):
            found = found.compile()
    except CrewError:
        raise
    except Exception as error:
        raise CrewError(
            f"the graph can't be built: {blame(error)}. A factory may take: {', '.join(offered)}."
        ) from None
    if not isinstance(found, Pregel):
        raise CrewError(
            f"this is a {type(found).__name__}. Give a StateGraph, a compiled graph, or a function that"
            " returns one."
        )
    return found


def first_nodes(graph: Pregel[Any]) -> str:
    builder = getattr(graph, "builder", None)
    if builder is None:
        return ", ".join(graph.nodes)
    return ", ".join(sorted(target for source, target in builder.edges if source == START)) or "start"


def tools_within(graph: Pregel[Any]) -> dict[str, BaseTool]:
    """The tools that the graph's nodes hold, or that their code refers to."""
    tools: dict[str, BaseTool] = {}
    seen: dict[int, Any] = {}

    def search(item: Any, depth: int) -> None:
        if id(item) in seen or depth > _SEARCH_DEPTH or isinstance(item, str | int | float | type | None):
            return
        seen[id(item)] = item
        if isinstance(item, BaseTool):
            tools.setdefault(item.name, item)
        for part in _parts(item):
            search(part, 0 if isinstance(part, Pregel | BaseTool) else depth + 1)

    search(graph, 0)
    return tools


def _parts(item: Any) -> list[Any]:
    if isinstance(item, dict):
        return list(item.values())[:1000]
    if isinstance(item, list | tuple | set):
        return list(item)[:1000]
    if isinstance(item, Pregel):
        return [node.bound for node in item.nodes.values()]
    if isinstance(item, ToolNode):
        return list(item.tools_by_name.values())
    if inspect.isfunction(item):
        cells = [cell.cell_contents for cell in item.__closure__ or () if "empty" not in repr(cell)[-8:]]
        ours = not (item.__module__ or "").startswith(("langchain", "langgraph", "asyncio", "typing"))
        named = [item.__globals__.get(name) for name in _global_names(item.__code__)] if ours else []
        return [*cells, *named]
    if inspect.ismodule(item):
        return [value for value in vars(item).values() if isinstance(value, BaseTool)]
    holds_code = callable(item) or isinstance(item, Runnable)
    return [getattr(item, field, None) for field in _CODE_FIELDS] if holds_code else []


def _global_names(code: Any) -> list[str]:
    return [
        *code.co_names,
        *(name for inner in code.co_consts if inspect.iscode(inner) for name in _global_names(inner)),
    ]
