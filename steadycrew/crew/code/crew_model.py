"""The chat model that a crew lends to its custom agents and graph factories.

That code holds on to one model object, but each turn may be pinned to other model settings. So `CrewModel`
holds no settings. It hands each request to the step that is running, which makes and records the real call.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

from langchain_core.language_models import BaseChatModel, ModelProfile
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.runnables import Runnable
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.constants import TAG_NOSTREAM

from steadycrew.core.base import Json
from steadycrew.core.errors import SteadycrewError
from steadycrew.crew.code.structured import StructuredOutput

# The options of a request that ask for a reply in JSON.
FORMAT_OPTIONS = ("response_format", "structured_output")


class Gateway(Protocol):
    """What users' code needs from the step that is running it. The worker implements this."""

    async def ask_crew_model(
        self, agent: str, messages: list[BaseMessage], options: Json, quiet: bool
    ) -> AIMessage:
        """Call the agent's model under the turn's policy. If `quiet`, the reply is not streamed."""

    async def system_prompt(self, agent: str) -> str:
        """The agent's prompt, with its placeholders filled in for this turn."""

    def from_thread(self, work: Coroutine[Any, Any, Any]) -> Any:
        """Run `work` on the worker's event loop, and block the calling thread until it is done."""


# The step that is running the current code, or None outside a turn.
gateway: ContextVar[Gateway | None] = ContextVar("steadycrew_gateway", default=None)
# True while the worker is sending a model request that it already checks and records. If that model calls
# another one, as a wrapper does, the inner call is part of the same request and must not be recorded again.
in_request: ContextVar[bool] = ContextVar("steadycrew_in_request", default=False)


def _step_to_ask() -> Gateway | None:
    return None if in_request.get() else gateway.get()


class CrewModel(BaseChatModel):
    """Stands for an agent's model: the one that the turn is pinned to, with its fallbacks, or the script."""

    agent: str
    # Returns the real model, for calls that don't go through a step, such as those made outside any turn.
    direct_model: Callable[[], BaseChatModel]

    @property
    def _llm_type(self) -> str:
        return "steadycrew"

    def model_post_init(self, context: Any) -> None:
        """Graphs read `profile` to choose when to summarise, and how to ask for a structured reply."""
        super().model_post_init(context)
        with contextlib.suppress(SteadycrewError):  # There is no model, or no key. A call will say so.
            self.profile = _profile_of(self.direct_model())

    def bind_tools(self, tools: Sequence[Any], **kwargs: Any) -> Runnable[Any, AIMessage]:
        # A tool's `extras`, such as Anthropic's `cache_control`, have no place in OpenAI's form.
        offered = [tool if getattr(tool, "extras", None) else convert_to_openai_tool(tool) for tool in tools]
        return self.bind(tools=offered, **kwargs)

    def with_structured_output(
        self, schema: Any = None, *, include_raw: bool = False, **kwargs: Any
    ) -> Runnable[Any, Any]:
        output = StructuredOutput(schema, kwargs)
        if kwargs.get("method") == "json_mode":
            asking = self.bind(response_format={"type": "json_object"})
        else:
            asking = self.bind(structured_output=output)
        return asking | (output.parse_with_raw if include_raw else output.parse)

    async def _agenerate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: Any = None,
        **kwargs: Any,
    ) -> ChatResult:
        options = {**kwargs, **({"stop": stop} if stop else {})}
        if step := _step_to_ask():
            quiet = TAG_NOSTREAM in getattr(run_manager, "tags", ())
            reply = await step.ask_crew_model(self.agent, messages, options, quiet)
        else:
            # The callbacks already hear of this call, so the inner one must not be reported to them too.
            reply = await with_options(self.direct_model(), options).ainvoke(messages, {"callbacks": []})
        return ChatResult(generations=[ChatGeneration(message=reply)])

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: Any = None,
        **kwargs: Any,
    ) -> ChatResult:
        step = _step_to_ask()
        work = self._agenerate(messages, stop, run_manager, **kwargs)
        result: ChatResult = step.from_thread(work) if step else asyncio.run(work)
        return result


def _profile_of(model: BaseChatModel) -> ModelProfile | None:
    if model.profile and getattr(model, "openai_api_base", None):
        # Many servers answer in OpenAI's format, and under its models' names, but take no JSON Schema.
        # `create_agent` has no second way to ask, so it is left with a tool call, which they all take.
        return {**model.profile, "structured_output": False}
    return model.profile


def with_options(model: BaseChatModel, options: Json) -> Runnable[Any, AIMessage]:
    """Bind the options of one request to `model`. They may include `tools`, and None means unset."""
    rest = {name: value for name, value in options.items() if value is not None}
    tools, structured = rest.pop("tools", None), rest.pop("structured_output", None)
    if tools:
        return model.bind_tools(tools, **rest)
    bound = structured.request_to(model) if structured else model
    return bound.bind(**rest) if rest else bound


def without_format(options: Json) -> Json:
    """The options for a server that has refused to hold its reply to a format."""
    rest = {name: value for name, value in options.items() if name not in FORMAT_OPTIONS}
    return rest | options["structured_output"].as_forced_call() if "structured_output" in options else rest
