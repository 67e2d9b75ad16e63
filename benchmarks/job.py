"""The job that every contestant does: route, model, tool, model. The model answers at once, with 1 kB."""

from collections.abc import Sequence
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool

from steadycrew import Wait, tool_context

KILOBYTE = "word " * 200


@tool
async def fetch(rounds_left: int) -> str:
    """Fetch a page."""
    return f"{rounds_left} {KILOBYTE}"


@tool
async def order(rounds_left: int) -> Wait:
    """Order a page, and wait for it."""
    return Wait(tool_context().turn_id)


def request(rounds: int = 1) -> str:
    """A message that takes `rounds` tool calls to answer: 2 × rounds + 2 steps."""
    return f"{rounds} {KILOBYTE}"


class InstantModel(BaseChatModel):
    @property
    def _llm_type(self) -> str:
        return "instant"

    def bind_tools(self, tools: Sequence[Any], **kwargs: Any) -> Any:
        return self

    def _generate(self, messages: list[BaseMessage], *args: Any, **kwargs: Any) -> ChatResult:
        left = int(messages[-1].text.split(maxsplit=1)[0])
        if messages[0].text.startswith("Route"):
            calls = [{"id": "route", "name": "transfer_to_worker", "args": {"task": "Do it"}}]
        else:
            calls = [{"id": f"call_{left}", "name": "fetch", "args": {"rounds_left": left - 1}}] * bool(left)
        usage = {"input_tokens": 250, "output_tokens": 250, "total_tokens": 500}
        reply = AIMessage(KILOBYTE, tool_calls=calls, usage_metadata=usage)
        return ChatResult(generations=[ChatGeneration(message=reply)])

    async def _agenerate(self, messages: list[BaseMessage], *args: Any, **kwargs: Any) -> ChatResult:
        return self._generate(messages)
