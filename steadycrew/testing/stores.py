"""A session store for tests, and the contract that any store must keep."""

from __future__ import annotations

import secrets

from steadycrew.authoring.plugins import Commit, SessionKey, SessionStore, UserKey
from steadycrew.core.wire.data import Message, Slot, ToolCall
from steadycrew.crew.code.calling import call_user_code


class InMemorySessionStore(SessionStore):
    """Keeps everything in `commits` and `user_slots`, where a test can look at it."""

    def __init__(self) -> None:
        self.commits: dict[SessionKey, dict[int, Commit]] = {}
        self.user_slots: dict[UserKey, list[Slot]] = {}

    async def save(self, commit: Commit) -> None:
        self.commits.setdefault(commit.key, {})[commit.position] = commit

    async def load(self, key: SessionKey) -> list[Commit]:
        return [commit for _, commit in sorted(self.commits.get(key, {}).items())]

    async def delete(self, key: SessionKey) -> None:
        self.commits.pop(key, None)

    async def save_user_slots(self, key: UserKey, slots: list[Slot]) -> None:
        self.user_slots[key] = list(slots)
        if not slots:
            del self.user_slots[key]

    async def load_user_slots(self, key: UserKey) -> list[Slot]:
        return list(self.user_slots.get(key, []))


async def check_session_store(store: SessionStore) -> None:
    """Raise AssertionError if `store` breaks the contract. It writes under a crew name of its own."""
    crew = f"contract-{secrets.token_hex(4)}"
    await _check_sessions(store, SessionKey(crew=crew, session_id="s:1"))
    await _check_user_slots(store, UserKey(crew=crew, user_id="u:1"))


def _expect(found: object, wanted: object, rule: str) -> None:
    if found != wanted:
        raise AssertionError(f"{rule}\nwanted: {wanted!r}\nfound:  {found!r}")


def _commit(key: SessionKey, position: int, text: str) -> Commit:
    messages = [
        Message(role="user", content=[{"type": "text", "text": text}]),
        Message(role="assistant", agent="a", tool_calls=[ToolCall(id="1", name="look", args={"n": 1.5})]),
        Message(role="tool", content="naïve 你好 'quoted'", tool_call_id="1", tool="look"),
    ]
    return Commit(
        key=key,
        user_id="u",
        position=position,
        turn_id=f"turn-{position}",
        status="completed",
        messages=messages,
        slots=[Slot(key="k", value={"n": position})],
        summary=text,
    )


async def _check_sessions(store: SessionStore, key: SessionKey) -> None:
    others = [
        key.model_copy(update=change)
        for change in ({"tenant_id": "t"}, {"session_id": "s"}, {"crew": f"{key.crew}-2"})
    ]
    _expect(await call_user_code(store.load, key), [], "An unknown session must load as an empty list.")
    # With more than ten, a store that sorts positions as text gets the order wrong.
    commits = [_commit(key, position, "first") for position in range(12)]
    for commit in [*reversed(commits), commits[0]]:
        await call_user_code(store.save, commit)
    _expect(
        await call_user_code(store.load, key),
        commits,
        "Commits must load whole, by position, and once however often they were saved.",
    )
    commits[-1] = _commit(key, 11, "retried")
    await call_user_code(store.save, commits[-1])
    _expect(await call_user_code(store.load, key), commits, "A commit must replace the one at its position.")
    for other in others:
        _expect(
            await call_user_code(store.load, other),
            [],
            "Crew, tenant and session id must each keep sessions apart.",
        )
        await call_user_code(store.delete, other)
    _expect(await call_user_code(store.load, key), commits, "Deleting one session must leave the others.")
    await call_user_code(store.delete, key)
    _expect(await call_user_code(store.load, key), [], "A deleted session must load as an empty list.")


async def _check_user_slots(store: SessionStore, key: UserKey) -> None:
    slots = [
        Slot(key="diet", value=["vegan"], tier="long_term"),
        Slot(key="note", value=None, tier="long_term", agent="a"),
    ]
    for kept in (slots, slots, slots[:1], []):
        await call_user_code(store.save_user_slots, key, kept)
        found = sorted(await call_user_code(store.load_user_slots, key), key=lambda slot: slot.key)
        _expect(found, kept, "Saving a user's slots must replace them all.")
        _expect(
            await call_user_code(store.load_user_slots, key.model_copy(update={"tenant_id": "t"})),
            [],
            "A tenant must keep users apart.",
        )
