"""`with_structured_output` for the crew's model. The model that gets the request chooses how to ask.

Which model that is becomes known only for each request, and it may be a fallback. So one parser reads the
replies of all the methods.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from langchain_core.exceptions import OutputParserException
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.runnables import Runnable, RunnableBinding, RunnableSequence
from langchain_core.utils.function_calling import convert_to_openai_tool
from langchain_core.utils.json import parse_json_markdown

from steadycrew import compat
from steadycrew.core.base import Json, cut, strict_json
from steadycrew.providers.think_tags import without_thinking


@dataclass(frozen=True)
class StructuredOutput:
    schema: Any
    # The other arguments of `with_structured_output`, such as `method`.
    arguments: Json

    def request_to(self, model: BaseChatModel) -> Runnable[Any, AIMessage]:
        """The model as its own `with_structured_output` binds it, without the parser."""
        chain = model.with_structured_output(self.schema, **self.arguments)
        bound: Runnable[Any, Any] = chain.first if isinstance(chain, RunnableSequence) else chain
        if isinstance(bound, RunnableBinding) and isinstance(bound.kwargs.get("response_format"), type):
            # Given a class, OpenAI's SDK raises if the reply doesn't fit, and that reply would go unrecorded.
            return bound.bind(response_format=compat.response_format_of(self.schema))
        return bound

    def as_forced_call(self) -> Json:
        """The options of a request that works wherever tools do."""
        return {"tools": [convert_to_openai_tool(self.schema)], "tool_choice": "any"}

    def parse(self, reply: AIMessage) -> Any:
        """None if the model answered in words, as LangChain gives for a tool that wasn't called."""
        text = without_thinking(reply.text)
        try:
            value = (
                reply.tool_calls[0]["args"]
                if reply.tool_calls
                else parse_json_markdown(text, parser=strict_json)
            )
        except ValueError as error:
            if "{" not in text and self.arguments.get("method") != "json_mode":
                return None
            raise OutputParserException(f"The reply is not JSON ({error}): {cut(text, 300)}") from None
        return self.schema.model_validate(value) if hasattr(self.schema, "model_validate") else value

    def parse_with_raw(self, reply: AIMessage) -> Json:
        try:
            return {"raw": reply, "parsed": self.parse(reply), "parsing_error": None}
        except ValueError as error:
            return {"raw": reply, "parsed": None, "parsing_error": error}
