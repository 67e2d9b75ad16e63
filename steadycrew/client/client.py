"""The Python client."""

from __future__ import annotations

import asyncio
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack
from datetime import datetime
from typing import Any, Self, get_args
from zoneinfo import ZoneInfo

import temporalio.client

from steadycrew.client import deciding, deletion, listing, sending, sessions
from steadycrew.client.connections import PATIENCE_SECONDS, Connections, check_reader
from steadycrew.client.doctor import Check, examine
from steadycrew.client.handle import TurnHandle
from steadycrew.core.base import Json
from steadycrew.core.errors import ServerError, UsageError
from steadycrew.core.requests import check_id
from steadycrew.core.wire.data import (
    Approval,
    AuditEvent,
    BudgetReport,
    Deletion,
    Memory,
    Page,
    Receipt,
    Session,
    Status,
    Turn,
)
from steadycrew.core.wire.records import Owner
from steadycrew.store.session.paging import search_by_words
from steadycrew.worker.connecting import connect

_DECISIONS = ("allow", "deny", "approve", "edit", "expire")


class Client:
    """Starts turns, follows them and decides approvals.

    Reads take `user_id` and `tenant_id`, and refuse what belongs to others.
    Leaving both out is operator access.
    """

    def __init__(self, connections: Connections, stack: AsyncExitStack) -> None:
        self._connections = connections
        self._stack = stack

    @classmethod
    async def connect(
        cls, temporal: str | temporalio.client.Client | None = None, redis: str | None = None
    ) -> Self:
        """By default to TEMPORAL_ADDRESS and REDIS_URL, or with neither set to the local servers."""
        async with AsyncExitStack() as stack:
            backends = await connect(stack, temporal, redis, patience=PATIENCE_SECONDS)
            return cls(Connections(backends), stack.pop_all())

    async def close(self) -> None:
        await self._stack.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def send(
        self,
        crew: str,
        message: str | Sequence[Any] = "",
        *,
        session_id: str | None = None,
        user_id: str | None = None,
        tenant_id: str | None = None,
        turn_id: str | None = None,
        input: Any = None,
        context: Json | None = None,
        max_steps: int | None = None,
        crew_version: str | None = None,
    ) -> TurnHandle:
        """Start a turn. `message` is text, content blocks, or a transcript that ends with the user's.

        Sending a `turn_id` again gives the same turn. Tools and policy can read `context`; no model sees it.
        `max_steps` lowers the crew's limit. `crew_version` pins a version that some worker has served.
        """
        owner = {"session_id": session_id, "user_id": user_id, "tenant_id": tenant_id}
        request = sending.build_request(
            message,
            input=input,
            context=context or {},
            max_steps=max_steps,
            crew_version=crew_version,
            **owner,
        )
        ticket = await sending.send(
            self._connections, crew, sending.new_turn_id() if turn_id is None else turn_id, request
        )
        return TurnHandle(self._connections, ticket.turn_id)

    def turn(self, turn_id: str, *, user_id: str | None = None, tenant_id: str | None = None) -> TurnHandle:
        check_id("turn id", turn_id)
        return TurnHandle(self._connections, turn_id, user_id, tenant_id)

    async def retry(
        self, turn_id: str, *, user_id: str | None = None, tenant_id: str | None = None
    ) -> TurnHandle:
        """Finish a failed turn, with the results, decisions and idempotency keys that it had."""
        head = await self._connections.head(turn_id, user_id, tenant_id)
        await sending.retry(
            self._connections, await self._connections.session_queue.commit_if_abandoned(head)
        )
        return TurnHandle(self._connections, turn_id)

    async def turns(
        self,
        crew: str | None = None,
        *,
        status: str | None = None,
        error: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        session_id: str | None = None,
        user_id: str | None = None,
        tenant_id: str | None = None,
        limit: int = 50,
        cursor: str | None = None,
    ) -> Page[Turn]:
        """Newest first. `error` is an error's class name; `since` and `until` bound the start."""
        _check_choice("status", status, get_args(Status))
        wanted = {"status": status, "error": error, "session_id": session_id}
        return await listing.turns(
            self._connections, crew, (user_id, tenant_id), wanted, (since, until), limit, cursor
        )

    async def approvals(
        self,
        crew: str | None = None,
        *,
        turn_id: str | None = None,
        session_id: str | None = None,
        tool: str | None = None,
        kind: str | None = None,
        user_id: str | None = None,
        tenant_id: str | None = None,
        limit: int = 50,
        cursor: str | None = None,
    ) -> Page[Approval]:
        """The inbox, oldest first."""
        wanted = {"turn_id": turn_id, "session_id": session_id, "tool": tool, "kind": kind}
        return await listing.approvals(self._connections, crew, (user_id, tenant_id), wanted, limit, cursor)

    async def watch_approvals(
        self,
        crew: str | None = None,
        *,
        user_id: str | None = None,
        tenant_id: str | None = None,
        poll_seconds: float = 0.5,
    ) -> AsyncIterator[Approval]:
        """Each approval that waits now, then each new one, once, for as long as you go on reading."""
        seen: set[str] = set()
        listed: set[str] = set()

        def already_seen(approval_id: str) -> bool:
            listed.add(approval_id)
            return approval_id in seen

        while True:
            listed.clear()
            try:
                page = await listing.approvals(
                    self._connections, crew, (user_id, tenant_id), {}, 10**6, None, already_seen
                )
            except ServerError:
                continue
            seen.intersection_update(listed)
            for approval in page.items:
                seen.add(approval.id)
                yield approval
            await asyncio.sleep(poll_seconds)

    async def approve(
        self,
        approval_id: str,
        *,
        by: str | None = None,
        reason: str | None = None,
        args: Json | None = None,
        value: Any = None,
        user_id: str | None = None,
        tenant_id: str | None = None,
    ) -> Receipt:
        """`args` replaces the call's arguments, and `value` answers a question or supplies a result.

        Raises `DecisionError` if the decision is invalid, or another came first.
        """
        fields = {"approval_id": approval_id, "by": by, "reason": reason, "args": args, "value": value}
        return await deciding.decide(self._connections, user_id, tenant_id, decision="approve", **fields)

    async def reject(
        self,
        approval_id: str,
        *,
        by: str | None = None,
        reason: str | None = None,
        user_id: str | None = None,
        tenant_id: str | None = None,
    ) -> Receipt:
        """The model sees `reason`."""
        fields = {"approval_id": approval_id, "by": by, "reason": reason}
        return await deciding.decide(self._connections, user_id, tenant_id, decision="reject", **fields)

    async def session(
        self,
        crew: str,
        session_id: str,
        *,
        user_id: str | None = None,
        tenant_id: str | None = None,
        limit: int = 100,
        cursor: str | None = None,
    ) -> Session:
        owner = await sessions.find_owner(self._connections, crew, session_id, user_id, tenant_id)
        return await sessions.read_session(self._connections, owner, limit, cursor)

    async def memories(
        self, crew: str, user_id: str, *, tenant_id: str | None = None, query: str | None = None
    ) -> list[Memory]:
        """A user's memories from all of their sessions, or those that hold the words of `query`."""
        check_reader(user_id, tenant_id)
        owner = Owner(
            crew=(await self._connections.crew(crew)).name,
            session_id="",
            user_id=user_id,
            tenant_id=tenant_id,
        )
        memories = await self._connections.store.memories(owner).all()
        return memories if query is None else search_by_words(memories, query)

    async def delete_session(
        self, crew: str, session_id: str, *, user_id: str | None = None, tenant_id: str | None = None
    ) -> Deletion:
        """Cancel its live turns, and remove its data, its histories and its personal audit fields."""
        return await deletion.delete_session(
            self._connections,
            await sessions.find_owner(self._connections, crew, session_id, user_id, tenant_id),
        )

    async def delete_user(self, user_id: str, *, tenant_id: str | None = None) -> Deletion:
        """Delete the user's sessions, long-term slots and memories, in every crew."""
        check_reader(user_id, tenant_id)
        return await deletion.delete_user(self._connections, user_id, tenant_id)

    async def audit(
        self,
        crew: str,
        *,
        turn_id: str | None = None,
        agent: str | None = None,
        tool: str | None = None,
        decision: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        session_id: str | None = None,
        user_id: str | None = None,
        tenant_id: str | None = None,
        limit: int = 1000,
        cursor: str | None = None,
    ) -> Page[AuditEvent]:
        """Oldest first."""
        _check_choice("decision", decision, _DECISIONS)
        wanted = {
            "turn_id": turn_id,
            "agent": agent,
            "tool": tool,
            "decision": decision,
            "session_id": session_id,
        }
        return await listing.audit(
            self._connections, crew, (user_id, tenant_id), wanted, (since, until), limit, cursor
        )

    async def budget(self, crew: str, period: str | None = None) -> BudgetReport:
        """Spend in a day, as 2030-01-31, or a month, as 2030-01. By default, the budget's today."""
        settings = (await self._connections.crew(crew)).budget
        if period and not re.fullmatch(r"\d{4}-(0[1-9]|1[0-2])(-(0[1-9]|[12]\d|3[01]))?", period):
            raise UsageError(
                f'"{period:.40}" is no period. Give a day, as 2030-01-31, or a month, as 2030-01.'
            )
        today = f"{datetime.now(ZoneInfo(settings.timezone)):%Y-%m-%d}"
        return await self._connections.store.ledger(crew).report(settings, period or today)

    async def workers(self, crew: str) -> int:
        """How many workers serve the crew now. One that was killed is counted for up to six seconds more."""
        return await self._connections.store.crews.workers((await self._connections.crew(crew)).name)

    async def doctor(self) -> list[Check]:
        """Check the servers, Redis's persistence and eviction, and each crew's workers and keys."""
        return await examine(self._connections)


def _check_choice(name: str, value: str | None, choices: Sequence[str]) -> None:
    if value is not None and value not in choices:
        raise UsageError(f'There is no {name} "{value:.40}". Choose from: {", ".join(choices)}.')
