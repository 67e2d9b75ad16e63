"""`Wait`, which a tool or a custom agent returns to have its turn wait, and the tool `ask_user`."""

from __future__ import annotations

from typing import Annotated

from langchain_core.messages.tool import ToolOutputMixin
from langchain_core.tools import ToolException, tool
from pydantic import Field

from steadycrew.core import limits
from steadycrew.core.base import cut, valid_text
from steadycrew.core.errors import UsageError
from steadycrew.core.requests import check_id

_NOTE_CHARS = 500


class WaitTimeoutError(ToolException):
    """What code that invokes a tool gets if the tool's wait runs out. The call was made."""


# The mixin has LangChain hand the object on as it is, where it would turn any other result into text.
class Wait(ToolOutputMixin):
    """Return this to wait until `key` is delivered. The delivered value then becomes the result.

    With no key it is a sleep. `timeout_seconds` defaults to the policy's `approval_timeout_seconds`, and
    `note` tells people what the turn waits for.
    """

    def __init__(
        self, key: str | None = None, *, timeout_seconds: float | None = None, note: str = ""
    ) -> None:
        try:
            _check(key, timeout_seconds)
        except UsageError as error:
            raise UsageError(f"The code ran up to its Wait, which can't be used. {error.message}") from None
        self.key = key
        self.timeout_seconds = timeout_seconds
        self.note = cut(valid_text(str(note)), _NOTE_CHARS)

    def __repr__(self) -> str:
        return f"Wait({self.key!r}, timeout_seconds={self.timeout_seconds!r}, note={self.note!r})"


def _check(key: object, seconds: object) -> None:
    check_id("key", key)
    if key is None and seconds is None:
        raise UsageError("Give it a key to wait for, or timeout_seconds to sleep for.")
    is_number = isinstance(seconds, int | float) and not isinstance(seconds, bool)
    if seconds is not None and not (is_number and 0 <= seconds <= limits.WAIT_SECONDS):  # type: ignore[operator]
        raise UsageError(f"timeout_seconds must be a number, from 0 to ten years; got {seconds!r:.80}.")


class WaitForUser(Wait):
    def __init__(self, question: str, choices: list[str]) -> None:
        self.key, self.timeout_seconds, self.note = None, None, ""
        self.question = valid_text(question)
        self.choices = list(dict.fromkeys(valid_text(choice.strip()) for choice in choices if choice.strip()))


@tool
def ask_user(
    question: Annotated[str, Field(description="What to ask.", min_length=1, max_length=10_000)],
    choices: Annotated[list[str] | None, Field(description="The only answers that are allowed.")] = None,
) -> Wait:
    """Ask the user a question, and wait for the answer."""
    return WaitForUser(question, choices or [])
