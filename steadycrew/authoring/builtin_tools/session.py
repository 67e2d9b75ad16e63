"""The session manager's tools, which any agent can name too.

None has a parameter for a session or a user, so a model can reach only those of its own turn. The docstrings
are what a model is shown.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

from steadycrew.authoring.context import tool_context
from steadycrew.core.wire.data import Memory
from steadycrew.store.session.paging import check_limit


def _shown(memory: Memory) -> dict[str, Any]:
    return memory.model_dump(mode="json", include={"key", "value", "importance", "categories", "expires_at"})


async def get_messages(limit: int = 20, cursor: str | None = None) -> dict[str, Any]:
    """Read this session's newest messages. Pass next_cursor as cursor to read further back."""
    page = await tool_context().session.get_messages(limit, cursor)
    messages = [{"role": message.role, "content": message.text} for message in page.items if message.text]
    return {"messages": messages, "next_cursor": page.next_cursor}


async def get_summary() -> str:
    """Read the summary of this session."""
    return await tool_context().session.get_summary() or "There is no summary yet."


async def save_summary(summary: str) -> str:
    """Replace the summary of this session."""
    await tool_context().session.save_summary(summary)
    return "Saved."


async def store_memory(
    key: str,
    value: str,
    importance: float = 0.5,
    categories: list[str] | None = None,
    ttl_seconds: float | None = None,
) -> str:
    """Remember a fact about the user under a short key. Importance is from 0 to 1."""
    session = tool_context().session
    await session.store_memory(
        key, value, importance=importance, categories=categories or (), ttl_seconds=ttl_seconds
    )
    return "Stored."


async def recall_memory(key: str) -> dict[str, Any] | str:
    """Read the memory that has this key."""
    memory = await tool_context().session.recall_memory(key)
    return _shown(memory) if memory else "There is no such memory."


async def search_memories(query: str, limit: int = 10) -> list[dict[str, Any]]:
    """Search the memories that were stored in this session."""
    return [_shown(memory) for memory in await tool_context().session.search_memories(query, limit=limit)]


async def search_memories_by_user(query: str, limit: int = 10) -> list[dict[str, Any]]:
    """Search the memories from all of this user's sessions."""
    found = await tool_context().session.search_memories(query, all_sessions=True, limit=limit)
    return [_shown(memory) for memory in found]


async def list_memories(category: str | None = None, limit: int = 50) -> list[dict[str, Any]]:
    """List this user's memories, the most important first."""
    check_limit(limit)
    memories = await tool_context().session.list_memories(category=category)
    return [_shown(memory) for memory in memories[:limit]]


async def update_memory(
    key: str, value: str | None = None, importance: float | None = None, categories: list[str] | None = None
) -> dict[str, Any]:
    """Change a memory. What is left out stays as it is."""
    given = {"value": value, "importance": importance, "categories": categories}
    changes = {name: change for name, change in given.items() if change is not None}
    return _shown(await tool_context().session.update_memory(key, **changes))


async def delete_memory(key: str) -> str:
    """Forget the memory that has this key."""
    return "Deleted." if await tool_context().session.delete_memory(key) else "There is no such memory."


async def set_slot(key: str, value: Any, tier: Literal["turn", "session", "long_term"] = "session") -> str:
    """Keep a value for the other agents: for this turn, this session, or all of the user's sessions."""
    tool_context().slots.set(key, value, tier=tier)
    return "Saved."


SESSION_TOOLS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (
        get_messages,
        get_summary,
        save_summary,
        store_memory,
        recall_memory,
        search_memories,
        search_memories_by_user,
        list_memories,
        update_memory,
        delete_memory,
        set_slot,
    )
}
