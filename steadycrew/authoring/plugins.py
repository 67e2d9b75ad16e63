"""The interfaces of what users can plug in."""

from __future__ import annotations

from abc import ABC, abstractmethod

from steadycrew.core.base import Frozen
from steadycrew.core.wire.data import Message, Slot


class TokenCounter(ABC):
    """Counts tokens for slots, knowledge and the context window."""

    @abstractmethod
    def count(self, text: str) -> int: ...


class CharacterCounter(TokenCounter):
    """Four characters to a token. Other scripts take more tokens, so their bytes are counted."""

    def count(self, text: str) -> int:
        return (
            max(1, (len(text) if text.isascii() else len(text.encode(errors="replace"))) // 4) if text else 0
        )


class KnowledgeLoader(ABC):
    """Reads knowledge from somewhere other than the crew's folder. It is called when the crew loads."""

    @abstractmethod
    def read(self, path: str) -> str:
        """The text at `path`, such as `billing/slots/refunds.md`, or else FileNotFoundError."""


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
    """A session after its turn at `position`. `slots` and `summary` are the session's newest."""

    key: SessionKey
    user_id: str | None = None
    position: int
    turn_id: str
    status: str
    messages: list[Message]
    slots: list[Slot] = []
    summary: str | None = None
    summary_through: int = 0


class SessionStore(ABC):
    """Your own copy of sessions and slots. For slots alone, keep commits with their `messages` emptied."""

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
