"""The chat model that a crew lends to its custom agents and graph factories.

That code holds on to one model object, but each turn may be pinned to other model settings. So `CrewModel`
holds no settings. It hands each request to the step that is running, which makes and records the real call.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.runnables import Runnable
from langchain_core.utils.function_calling import convert_to_openai_tool
from langchain_core.utils.json import parse_json_markdown
from langgraph.constants import TAG_NOSTREAM

from steadycrew.core.base import Json, strict_json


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

    def bind_tools(self, tools: Sequence[Any], **kwargs: Any) -> Runnable[Any, AIMessage]:
        return self.bind(tools=[convert_to_openai_tool(tool) for tool in tools], **kwargs)

    def with_structured_output(
        self, schema: Any, *, include_raw: bool = False, **kwargs: Any
    ) -> Runnable[Any, Any]:
        """Use a forced tool call, which every provider supports, unless `method` is "json_mode"."""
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


def with_options(model: BaseChatModel, options: Json) -> Runnable[Any, AIMessage]:
    """Bind the options of one request to `model`. They may include `tools`, and None means unset."""
    rest = {name: value for name, value in options.items() if name != "tools" and value is not None}
    if options.get("tools"):
        return model.bind_tools(options["tools"], **rest)
    return model.bind(**rest) if rest else model
