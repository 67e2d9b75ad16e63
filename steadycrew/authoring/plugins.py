"""The interfaces of what users can plug in."""

from __future__ import annotations

from abc import ABC, abstractmethod

from steadycrew.core.base import Frozen
from steadycrew.core.wire.data import Message, Slot
from steadycrew.moved_modules import keep_stored_name


class TokenCounter(ABC):
    """Counts tokens for slots, knowledge and the context window."""

    @abstractmethod
    def count(self, text: str) -> int: ...


class CharacterCounter(TokenCounter):
    """The default counter, which takes four bytes of UTF-8 for a token.

    That is four characters of English. Other scripts need more tokens, and have more bytes to match.
    """

    def count(self, text: str) -> int:
        if not text:
            return 0
        size = len(text) if text.isascii() else len(text.encode(errors="replace"))
        return max(1, size // 4)


class KnowledgeLoader(ABC):
    """Reads knowledge from somewhere other than the crew's folder. It is called when the crew loads."""

    @abstractmethod
    def read(self, path: str) -> str:
        """The text at `path`, such as `billing/refunds.md`. Raise FileNotFoundError if there is none."""


class RateLimiter(ABC):
    """Called around every model request. `tool_context()` says whose request it is."""

    @abstractmethod
    async def acquire(self) -> None:
        """Return when the request may go. Waiting here uses up no attempt and none of its time limit."""

    async def release(self) -> None:  # noqa: B027
        """Called once for each `acquire`, however the request ended."""


class SessionKey(Frozen):
    crew: str
    tenant_id: str | None = None
    session_id: str


class UserKey(Frozen):
    crew: str
    tenant_id: str | None = None
    user_id: str


class Commit(Frozen):
    """What one finished turn adds to its session, as a `SessionStore` is given it."""

    key: SessionKey
    user_id: str | None = None
    # The turn's place among the session's turns.
    position: int
    turn_id: str
    status: str
    # This turn's messages alone.
    messages: list[Message]
    # The session's newest slots and summary, in full.
    slots: list[Slot] = []
    summary: str | None = None
    # The summary stands for the turns before this position.
    summary_through: int = 0


class SessionStore(ABC):
    """Your own copy of sessions and slots. To keep only slots, empty each commit's `messages`."""

    @abstractmethod
    async def save(self, commit: Commit) -> None:
        """Keep the commit, in place of any other with its key and position. It may come more than once."""

    @abstractmethod
    async def load(self, key: SessionKey) -> list[Commit]:
        """The session's commits by position, or an empty list."""

    @abstractmethod
    async def delete(self, key: SessionKey) -> None:
        """Forget the session. One that isn't there is no error."""

    @abstractmethod
    async def save_user_slots(self, key: UserKey, slots: list[Slot]) -> None:
        """Replace the user's long-term slots. An empty list means that nothing of the user need be kept."""

    @abstractmethod
    async def load_user_slots(self, key: UserKey) -> list[Slot]:
        """The user's long-term slots, or an empty list."""

    async def health_check(self) -> bool:
        """Whether the store can be reached. The worker's health endpoint asks."""
        return True


keep_stored_name(__name__)
