"""A turn's own session, as its tools and agents reach it."""

from __future__ import annotations

import asyncio
import math
import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

from langchain_core.embeddings import Embeddings
from pydantic import ValidationError

from steadycrew.core import limits
from steadycrew.core.base import as_text, jsonable
from steadycrew.core.errors import LimitError, NotFoundError, UsageError
from steadycrew.core.suggestions import nearest
from steadycrew.core.wire.data import Memory, Message, Page
from steadycrew.core.wire.stored import Owner, Summary
from steadycrew.store import Store
from steadycrew.store.session.memories import Memories, matching_memories
from steadycrew.store.session.paging import check_limit, message_page
from steadycrew.store.session.sessions import SessionData

# `update_memory` changes the first of these sets of fields, and ignores the second.
_CONTENT_FIELDS = {"value", "importance", "categories", "metadata", "expires_at"}
_IDENTITY_FIELDS = {"id", "key", "session_id", "user_id", "source_agent", "created_at", "timestamp"}
_KEY = re.compile(rf".{{1,{limits.ID_CHARS}}}")
_LONGEST_TTL = 100 * 366 * 86400


class SessionHandle:
    """The session's messages and summary, and its user's memories. It can reach no one else's."""

    def __init__(self, store: Store, owner: Owner, agent: str, embeddings: Embeddings | None) -> None:
        self.id = owner.session_id
        self._store = store
        self._owner = owner
        self._agent = agent
        self._embeddings = embeddings

    @property
    def _session(self) -> SessionData:
        return self._store.session(self._owner)

    @property
    def _memories(self) -> Memories:
        return self._store.memories(self._owner)

    async def get_messages(self, limit: int = 20, cursor: str | None = None) -> Page[Message]:
        """The newest messages of earlier turns, oldest first. `next_cursor` leads further back."""
        return await message_page(self._session, limit, cursor)

    async def get_summary(self) -> str | None:
        meta = await self._session.meta()
        return meta.summary.text if meta and meta.summary else None

    async def save_summary(self, text: str) -> None:
        meta = await self._session.meta()
        through = meta.summary.through if meta and meta.summary else 0
        await self._session.save_summary(Summary(text=jsonable(text), through=through))

    async def store_memory(
        self,
        key: str,
        value: Any,
        *,
        importance: float = 0.5,
        categories: Sequence[str] = (),
        metadata: dict[str, Any] | None = None,
        expires_at: datetime | None = None,
        ttl_seconds: float | None = None,
    ) -> Memory:
        """Remember `value` for this user, in place of any memory with the same key."""
        now = datetime.now(UTC)
        if ttl_seconds is not None and not 0 < ttl_seconds <= _LONGEST_TTL:
            raise UsageError(
                f"ttl_seconds must be above 0 and at most a century; got {ttl_seconds}. Leave it out to keep"
                " the memory for good."
            )
        return await self._put(
            {
                "key": key,
                "value": value,
                "importance": importance,
                "categories": [categories] if isinstance(categories, str) else list(categories),
                "metadata": metadata or {},
                "source_agent": self._agent,
                "session_id": self.id,
                "created_at": now,
                "expires_at": expires_at if ttl_seconds is None else now + timedelta(seconds=ttl_seconds),
            }
        )

    async def recall_memory(self, key: str) -> Memory | None:
        return await self._memories.get(key)

    async def list_memories(self, *, all_sessions: bool = True, category: str | None = None) -> list[Memory]:
        """The user's memories, with the most important first."""
        return [
            memory
            for memory in await self._memories.all()
            if (all_sessions or memory.session_id == self.id) and category in (None, *memory.categories)
        ]

    async def search_memories(
        self, query: str, *, all_sessions: bool = False, limit: int = 10
    ) -> list[Memory]:
        """Search by meaning if the crew has `session.embeddings`, or else by words. The best comes first."""
        check_limit(limit)
        memories = await self.list_memories(all_sessions=all_sessions)
        if self._embeddings is None or not memories:
            return (await asyncio.to_thread(matching_memories, memories, query))[:limit]
        wanted = await self._embeddings.aembed_query(query)
        vectors = await self._memories.vectors()
        # A memory that was stored before the embeddings were set up, or changed, gets its vector now.
        if stale := [memory for memory in memories if len(vectors.get(memory.key, ())) != len(wanted)]:
            made = await self._embeddings.aembed_documents([_text(memory) for memory in stale])
            for memory, vector in zip(stale, made, strict=True):
                vectors[memory.key] = [float(number) for number in vector]
                await self._memories.add_vector(memory, vectors[memory.key])
        # Comparing thousands of vectors takes seconds, which on the event loop would delay heartbeats.
        await asyncio.to_thread(memories.sort, key=lambda memory: -_cosine(wanted, vectors[memory.key]))
        return memories[:limit]

    async def update_memory(self, key: str, /, **changes: Any) -> Memory:
        """Change a memory's content. Fields that say which memory it is, or whose, are ignored."""
        memory = await self._memories.get(key)
        if memory is None:
            raise NotFoundError(f'There is no memory "{key}". Store it first.')
        content = {name: value for name, value in changes.items() if name not in _IDENTITY_FIELDS}
        if unknown := sorted(content.keys() - _CONTENT_FIELDS):
            raise UsageError(f'A memory has no field "{unknown[0]}".' + nearest(unknown[0], _CONTENT_FIELDS))
        return await self._put(memory.model_dump() | content)

    async def delete_memory(self, key: str) -> bool:
        memory = await self._memories.get(key)
        await self._memories.delete([memory] if memory else [])
        return memory is not None

    async def _put(self, fields: dict[str, Any]) -> Memory:
        try:
            memory = Memory.model_validate(jsonable(fields))
        except ValidationError as error:
            fault = error.errors()[0]
            raise UsageError(f"A memory's {fault['loc'][0]} can't be used: {fault['msg']}.") from None
        except ValueError as error:
            raise UsageError(f"The memory can't be stored: {error}. Use JSON values.") from None
        if not _KEY.fullmatch(memory.key) or not 0 <= memory.importance <= 1:
            raise UsageError(
                f"A memory needs a key of up to {limits.ID_CHARS} characters, and an importance of 0 to 1."
            )
        if len(memory.dumps()) > limits.SLOT_BYTES:
            raise LimitError(
                f'Memory "{memory.key}" is over {limits.SLOT_BYTES // limits.MB} MB. Store less.'
            )
        if memory.expires_at and memory.expires_at.tzinfo is None:
            memory = memory.model_copy(update={"expires_at": memory.expires_at.replace(tzinfo=UTC)})
        vectors = await self._embeddings.aembed_documents([_text(memory)]) if self._embeddings else [[]]
        await self._memories.put(memory, [float(number) for number in vectors[0]])
        return memory


def _text(memory: Memory) -> str:
    return f"{memory.key}: {as_text(memory.value)}"


def _cosine(left: Sequence[float], right: Sequence[float]) -> float:
    size = math.hypot(*left) * math.hypot(*right)
    return sum(a * b for a, b in zip(left, right, strict=True)) / size if size else 0.0
