"""The scripted model: replies from rules, for `--scripted` and for tests."""

from __future__ import annotations

import asyncio
import json
import re
from collections.abc import AsyncIterator, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Annotated, Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, ToolMessage
from langchain_core.messages.tool import tool_call_chunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables import Runnable
from pydantic import AfterValidator, BeforeValidator, RootModel, model_validator

from steadycrew.core.base import Json, as_text, cut, digest
from steadycrew.core.errors import ScriptError
from steadycrew.core.settings.sections import Setting

# A reference to a group of the rule's `when`: \1 or \g<name>.
_GROUP = re.compile(r"\\(?:([1-9])|g<(\w+)>)")
_PACED_WORDS = 60


def _pattern(value: str) -> str:
    try:
        re.compile(value)
    except re.error as error:
        raise ValueError(f"this is no regular expression: {error}") from None
    return value


class Rule(Setting):
    """One scripted reply, and the conditions under which it is given."""

    # A regular expression that must be found in the last message, or in the latest tools' results.
    when: Annotated[str, AfterValidator(_pattern)] = ""
    # The name or pattern of a tool whose result must have just come. Without it, none may have.
    after: str | None = None
    # A regular expression that must be found in the user's last message.
    asked: Annotated[str, AfterValidator(_pattern)] = ""
    # The reply's text. Any other value is said as JSON.
    say: Any = ""
    # The reply's tool calls, each written as {tool: arguments}.
    call: Annotated[
        list[dict[str, Json | None]],
        BeforeValidator(lambda value: [value] if isinstance(value, dict) else value),
    ] = []

    @model_validator(mode="after")
    def _replies(self) -> Rule:
        if self.say in ("", None) and not self.call:
            raise ValueError("a rule needs `say`, `call` or both")
        return self


class Script(RootModel[dict[str, list[Rule]]]):
    """Each agent's rules. The first that applies gives the reply."""


class ScriptedModel(BaseChatModel):
    """Replies by rule, so it holds no state and gives the same reply on any worker.

    A request that no rule covers raises `ScriptError`.
    """

    rules: list[Rule]
    agent: str = "the model"
    # The pause between words, for a person who watches a reply stream.
    word_seconds: float = 0.0

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, tools: Sequence[Any], **kwargs: Any) -> Runnable[Any, AIMessage]:
        return self

    def _reply(self, messages: list[BaseMessage]) -> AIMessage:
        results = _latest_results(messages)
        names = {
            call["id"]: call["name"]
            for one in messages
            if isinstance(one, AIMessage)
            for call in one.tool_calls
        }
        tools = [names.get(result.tool_call_id, "") for result in results]
        last = "\n".join(message.text for message in results or messages[-1:])
        asked = next((message.text for message in reversed(messages) if message.type == "human"), "")
        for rule in self.rules:
            fits = any(fnmatchcase(tool, rule.after) for tool in tools) if rule.after else not tools
            if fits and re.search(rule.asked, asked) and (found := re.search(rule.when, last)):
                return _reply_of(rule, found, len(messages))
        after = f" after {', '.join(tools)}" if tools else ""
        raise ScriptError(
            f"The script has no reply for {self.agent}{after} to: {cut(last, 300)!r}. Add a rule to"
            " script.yaml, or run without --scripted."
        )

    def _generate(self, messages: list[BaseMessage], *args: Any, **kwargs: Any) -> ChatResult:
        return ChatResult(generations=[ChatGeneration(message=self._reply(messages))])

    def _stream(
        self, messages: list[BaseMessage], *args: Any, **kwargs: Any
    ) -> Iterator[ChatGenerationChunk]:
        reply = self._reply(messages)
        for word in re.findall(r"\S+\s*|\s+", reply.text):
            yield ChatGenerationChunk(message=AIMessageChunk(content=word))
        calls = [
            tool_call_chunk(name=call["name"], args=json.dumps(call["args"]), id=call["id"], index=index)
            for index, call in enumerate(reply.tool_calls)
        ]
        yield ChatGenerationChunk(
            message=AIMessageChunk(
                content="", tool_call_chunks=calls, response_metadata=reply.response_metadata
            )
        )

    async def _astream(
        self, messages: list[BaseMessage], *args: Any, **kwargs: Any
    ) -> AsyncIterator[ChatGenerationChunk]:
        for count, chunk in enumerate(self._stream(messages)):
            yield chunk
            if self.word_seconds and chunk.text and count < _PACED_WORDS:
                await asyncio.sleep(self.word_seconds)


def _latest_results(messages: list[BaseMessage]) -> list[ToolMessage]:
    """The tool results with which the conversation ends, if it ends with any."""
    results: list[ToolMessage] = []
    for message in reversed(messages):
        if not isinstance(message, ToolMessage):
            break
        results.insert(0, message)
    return results


def _reply_of(rule: Rule, found: re.Match[str], message_count: int) -> AIMessage:
    """`found` is the match of the rule's `when`."""
    named = [pair for call in rule.call for pair in call.items()]
    calls = [
        # The id comes from the request, so that a repeat of the request gives the same one.
        {
            "id": f"call_{digest(message_count, found.string, index)}",
            "name": name,
            "args": _filled(args or {}, found),
        }
        for index, (name, args) in enumerate(named)
    ]
    said = _filled("" if rule.say is None else rule.say, found, numbers=not isinstance(rule.say, str))
    return AIMessage(as_text(said), tool_calls=calls, response_metadata={"finish_reason": "stop"})


def _filled(value: Any, found: re.Match[str], *, numbers: bool = True) -> Any:
    """Replace the references to groups in `value`, at any depth.

    If `numbers`, a text that is nothing but one reference becomes a number when the group spells one.
    """
    if isinstance(value, dict):
        return {key: _filled(item, found) for key, item in value.items()}
    if isinstance(value, list):
        return [_filled(item, found) for item in value]
    if not isinstance(value, str):
        return value

    def group(reference: re.Match[str]) -> str:
        name = reference[1] or reference[2]
        try:
            return found[int(name) if name.isdecimal() else name] or ""
        except IndexError:
            raise ScriptError(
                f"The script uses the group {reference[0]}, which its `when` doesn't have."
            ) from None

    text = _GROUP.sub(group, value)
    is_number = numbers and _GROUP.fullmatch(value) and re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?", text)
    return json.loads(text) if is_number else text
