"""Every private name that steadycrew uses of LangChain, LangGraph and the clients under them.

These names move between minor releases. So no other file may use one, `pyproject.toml` allows only the tested
minors, and a worker tries them out before it serves (`activities/langgraph/self_check.py`).

The hooks that LangChain documents for subclasses, such as `_run` and `_generate`, don't count as private.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
import itertools
import typing
from collections.abc import Callable, Mapping
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool
from langgraph.checkpoint.base import CheckpointMetadata
from langgraph.runtime import Runtime
from langgraph.store.base import BaseStore

Method = Callable[..., Any]
Settings = Mapping[str, Any]  # The `configurable` part of a RunnableConfig.

LIBRARIES = ("langchain", "langchain-core", "langgraph", "langgraph-checkpoint", "langgraph-prebuilt")


def _private(module: str, name: str) -> Any:
    """Looked up when used, so that a missing name fails the worker's check and not `import steadycrew`."""
    return getattr(importlib.import_module(module), name)


def wrap_method(owner: type, name: str, wrapper: Callable[[Method], Method]) -> None:
    """Replace a method, for the whole process, with what `wrapper` makes of the original."""
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(wrapper(original)))


# Chat models


def provider_packages() -> dict[str, str]:
    """The module that `init_chat_model` imports for each provider that it knows."""
    providers = _private("langchain.chat_models.base", "_BUILTIN_PROVIDERS")
    return {provider: entry[0] for provider, entry in providers.items()}


def chat_model_class(provider: str) -> type[BaseChatModel]:
    module, name, _ = _private("langchain.chat_models.base", "_BUILTIN_PROVIDERS")[provider]
    kind: type[BaseChatModel] = _private(module, name)
    return kind


def make_chat_model(provider: str, kind: type[BaseChatModel], name: str, options: Settings) -> BaseChatModel:
    """What `init_chat_model` does, but `kind` may be a subclass of the provider's class."""
    *_, make = _private("langchain.chat_models.base", "_BUILTIN_PROVIDERS")[provider]
    model: BaseChatModel = make(cls=kind, model=name, **options)
    return model


def with_chat_completion_hooks(
    kind: type[BaseChatModel], *, on_reply: Method, on_request: Method
) -> type[BaseChatModel]:
    """A subclass of a `BaseChatOpenAI` class that shows each message's JSON beside LangChain's form of it.

    `on_reply(model, json, message)` may change a reply, or a chunk of one. `on_request(model, message, json)`
    may change the JSON that is sent for an earlier reply.
    """

    class Hooked(kind):  # type: ignore[valid-type, misc]
        def _convert_chunk_to_generation_chunk(self, chunk: Any, *args: Any, **options: Any) -> Any:
            made = super()._convert_chunk_to_generation_chunk(chunk, *args, **options)
            choices = chunk.get("choices") or chunk.get("chunk", {}).get("choices")
            if made and choices:
                on_reply(self, choices[0]["delta"], made.message)
            return made

        def _create_chat_result(self, response: Any, *args: Any, **options: Any) -> Any:
            result = super()._create_chat_result(response, *args, **options)
            whole = response if isinstance(response, dict) else response.model_dump(warnings=False)
            for choice, made in zip(whole["choices"], result.generations, strict=True):
                on_reply(self, choice["message"], made.message)
            return result

        def _get_generation_chunk_from_completion(self, completion: Any) -> Any:
            # A stream with a `response_format` ends with this chunk, which would repeat what the others said.
            made = super()._get_generation_chunk_from_completion(completion)
            made.message.additional_kwargs = {"parsed": made.message.additional_kwargs.get("parsed")}
            return made

        def _get_request_payload(self, input_: Any, **options: Any) -> Any:
            payload = super()._get_request_payload(input_, **options)
            messages = self._convert_input(input_).to_messages()
            # A request to the Responses API has no "messages".
            for message, sent in zip(messages, payload.get("messages", ()), strict=False):
                if sent["role"] == "assistant":
                    on_request(self, message, sent)
            return payload

    # Callbacks and traces show a model by its class's name.
    Hooked.__name__ = Hooked.__qualname__ = kind.__name__
    return Hooked


def sdk_clients(model: BaseChatModel) -> list[tuple[Any, dict[str, str]]]:
    """The clients of OpenAI's or Anthropic's SDK in `model`, each with the extra headers that it sends."""
    names = ("root_client", "root_async_client", "_client", "_async_client")
    clients: list[Any] = [getattr(model, name, None) for name in names]
    return [(client, client._custom_headers) for client in clients if hasattr(client, "_custom_headers")]


def async_http_client(model: BaseChatModel) -> Any:
    """The HTTP client that `model` gave to the async client of OpenAI's SDK, if it has one."""
    return getattr(getattr(model, "root_async_client", None), "_client", None)


def transport_under(network_stream: Any) -> Any:
    """The asyncio transport under one of httpcore's connections, with or without TLS, or else None."""
    stream = getattr(network_stream, "_stream", None)
    return getattr(getattr(stream, "transport_stream", stream), "_transport", None)


def listed_profile(provider: str, model_name: str) -> dict[str, Any]:
    """The `profile` that the provider's client would have for the model. Empty if its package lists none."""
    package = provider_packages().get(provider, "langchain").partition(".")[0]
    try:
        return dict(_private(f"{package}.data._profiles", "_PROFILES").get(model_name, {}))
    except ModuleNotFoundError:
        return {}


def infer_provider(model_name: str) -> str | None:
    provider: str | None = _private("langchain.chat_models.base", "_attempt_infer_model_provider")(model_name)
    return provider


@dataclasses.dataclass(frozen=True)
class ModelDescription:
    provider: str | None
    name: str | None
    max_tokens: int | None
    temperature: float | None


def describe_model(model: BaseChatModel) -> ModelDescription:
    params = model._get_ls_params()
    return ModelDescription(
        params.get("ls_provider"),
        params.get("ls_model_name"),
        params.get("ls_max_tokens"),
        params.get("ls_temperature"),
    )


def is_note(option: str) -> bool:
    """Whether a bound option is for LangChain's tracing, and is not sent."""
    return option.startswith("ls_")


def response_format_of(schema: type) -> Any:
    """What OpenAI's SDK sends as `response_format` for a Pydantic class."""
    return _private("openai.lib._parsing", "type_to_response_format_param")(schema)


def will_stream(model: BaseChatModel, run_manager: Any, options: Settings, *, is_async: bool) -> bool:
    return model._should_stream(async_api=is_async, run_manager=run_manager, **options)


def wrap_model_requests(sync: Callable[[Method], Method], async_: Callable[[Method], Method]) -> None:
    """Wrap the two methods that every request which isn't a `stream` call passes through.

    Both take `(model, messages, stop, run_manager, **options)` and return a `ChatResult`.
    """
    wrap_method(BaseChatModel, "_generate_with_cache", sync)
    wrap_method(BaseChatModel, "_agenerate_with_cache", async_)


# Tools

# The name under which a model is shown the one argument of a `Tool` that has no schema.
SINGLE_INPUT_NAME = "__arg1"


class UnparsedTool(BaseTool):
    """A tool whose `_run` gets its arguments as one mapping, with none parsed or filtered out by name."""

    def _to_args_and_kwargs(self, tool_input: Any, tool_call_id: str | None) -> tuple[Any, dict[str, Any]]:
        return (dict(tool_input),), {}

    def _filter_injected_args(self, tool_input: dict[str, Any]) -> dict[str, Any]:
        return dict(tool_input)


def without_injected(tool: BaseTool, arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments that a caller chose, without those that LangGraph injects, such as the graph's state."""
    return tool._filter_injected_args(arguments)


def injected_annotations(body: Method, schema: Any = None) -> dict[str, Any]:
    """The annotation of each injected parameter, from a tool's function `body` or from its schema."""
    base = "langchain_core.tools.base"
    of_body = _private(base, "_get_type_hints")(body, include_extras=True) or {}
    of_schema = _private(base, "get_all_basemodel_annotations")(schema) if isinstance(schema, type) else {}
    is_injected = _private(base, "_is_injected_arg_type")
    return {name: kind for name, kind in (*of_body.items(), *of_schema.items()) if is_injected(kind)}


def config_parameter(function: Method) -> str | None:
    """The name of the parameter by which LangChain would pass `function` its RunnableConfig."""
    name: str | None = _private("langchain_core.tools.base", "_get_runnable_config_param")(function)
    return name


def as_run_arguments(tool_input: Any, config: RunnableConfig | None) -> tuple[Any, dict[str, Any]]:
    """The input and the keyword arguments that `tool.invoke(tool_input, config)` passes to `tool.run`."""
    given, options = _private("langchain_core.tools.base", "_prep_run_args")(tool_input, config)
    return given, options


def tool_node_call_id(metadata: Settings) -> str | None:
    """The id of the call that a `ToolNode` is running, from the metadata that it gives the tool."""
    return metadata.get("lc_tool_call_id")


# Graphs

# Channels that a task writes to when it interrupts, is resumed, raises, or goes to an error handler.
INTERRUPT, RESUME, ERROR = "__interrupt__", "__resume__", "__error__"
TO_ERROR_HANDLER = "__error_source_node__"
_DELTA_COUNTERS = "counters_since_delta_snapshot"


def names_are_current() -> bool:
    """Whether LangGraph still uses the names that are spelt out here. A stale one would raise no error."""
    constants = importlib.import_module("langgraph._internal._constants")
    theirs = (constants.INTERRUPT, constants.RESUME, constants.ERROR, constants.ERROR_SOURCE_NODE)
    ours = (INTERRUPT, RESUME, ERROR, TO_ERROR_HANDLER)
    return theirs == ours and _DELTA_COUNTERS in CheckpointMetadata.__annotations__


def delta_channels(checkpoint_metadata: Settings) -> set[str]:
    """The channels whose values are rebuilt from the writes of earlier checkpoints."""
    return set(checkpoint_metadata.get(_DELTA_COUNTERS, ()))


def recursion_limit(graph: Any) -> int:
    """How many supersteps LangGraph allows one run of the graph."""
    default = _private("langgraph._internal._config", "DEFAULT_RECURSION_LIMIT")
    return int((graph.config or {}).get("recursion_limit", default))


def input_keys(graph: Any) -> set[str]:
    """The keys of a compiled `StateGraph`'s input."""
    return set(graph.builder.schemas.get(graph.builder.input_schema, ()))


def state_type(graph: Any, key: str) -> Any:
    """The type that a compiled `StateGraph` declares for a key, without its reducer."""
    schema = next(schema for schema, keys in graph.builder.schemas.items() if key in keys)
    return typing.get_type_hints(schema).get(key, Any) if isinstance(schema, type) else Any


def node_attempt(settings: Settings) -> int | None:
    """Which try of the running node this is, under its own retry policy, from 1. None outside a node."""
    if "__pregel_runtime" not in settings or (info := settings["__pregel_runtime"].execution_info) is None:
        return None
    return int(info.node_attempt)


def is_in_node(settings: Settings) -> bool:
    return "__pregel_scratchpad" in settings


def interrupt_id(namespace: str, index: int) -> str:
    """The id that LangGraph gives to the `index`th `interrupt()` in a namespace."""
    return str(_private("langgraph.types", "_interrupt_id")(namespace, index))


def in_own_namespace(settings: Settings, namespace: str, answers: list[Any]) -> dict[str, Any]:
    """A node's settings for a part of its code that numbers its interrupts and subgraphs by itself.

    That part's `interrupt()` calls return `answers` in turn. They aren't written down as the node's own.
    """
    send = settings["__pregel_send"]
    scratchpad = dataclasses.replace(
        settings["__pregel_scratchpad"],
        resume=answers,
        interrupt_counter=itertools.count().__next__,
        subgraph_counter=itertools.count().__next__,
    )
    return {
        **settings,
        "checkpoint_ns": namespace,
        "__pregel_scratchpad": scratchpad,
        "__pregel_send": lambda writes: send([write for write in writes if write[0] != RESUME]),
    }


def watch_unsaved_graphs(is_ours: Callable[[RunnableConfig], bool]) -> None:
    """Call `is_ours` whenever a graph with no checkpointer starts.

    Inside our graph, such a graph inherits `durability="sync"`, on which LangGraph crashes. So where
    `is_ours` returns true, it is run with `durability="async"`.
    """

    def wrapper(original: Method) -> Method:
        def defaults(graph: Any, config: RunnableConfig, **options: Any) -> Any:
            *others, checkpointer, store, cache, durability = original(graph, config, **options)
            if not checkpointer and is_ours(config):
                durability = "async"
            return (*others, checkpointer, store, cache, durability)

        return defaults

    wrap_method(_private("langgraph.pregel", "Pregel"), "_defaults", wrapper)


def with_stream_writer(
    settings: Settings, write: Callable[[Any], None], store: BaseStore | None
) -> dict[str, Any]:
    """Settings under which `get_stream_writer()` returns `write`, in a graph and in all of its subgraphs.

    The public way is to read the graph's `custom` stream, but that doesn't say which task wrote a value.
    """
    no_stream = _private("langgraph.pregel.protocol", "StreamProtocol")(lambda chunk: None, set())
    # A graph that is given a runtime takes its store from there too.
    runtime: Runtime[None] = Runtime(stream_writer=write, store=store)
    return {**settings, "__pregel_stream": no_stream, "__pregel_runtime": runtime}


def runtime_to_read(store: BaseStore) -> Any:
    """The `ServerRuntime` that LangGraph's server gives a factory when it only wants to see the graph."""
    return _private("langgraph_sdk.runtime", "_ReadRuntime")(access_context="assistants.read", store=store)


def runtime_to_run(store: BaseStore, context: Any) -> Any:
    """The `ServerRuntime` that LangGraph's server gives a factory for a run."""
    runtime = _private("langgraph_sdk.runtime", "_ExecutionRuntime")
    return runtime(access_context="threads.create_run", store=store, context=context)
