"""`Client`, the public way to send turns, decide approvals and read what is stored."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import AsyncExitStack
from typing import Any, Self

import temporalio.client

from steadycrew.client import attachments as files
from steadycrew.client import (
    deciding,
    deletion,
    delivering,
    forking,
    looking_back,
    retrying,
    sending,
    sessions,
)
from steadycrew.client.access import Viewer
from steadycrew.client.admin.budgets import BudgetMethods
from steadycrew.client.admin.keys import KeyMethods
from steadycrew.client.admin.tokens import TokenMethods
from steadycrew.client.catalog import CatalogMethods
from steadycrew.client.connections import OUTAGE_TIMEOUT_SECONDS, Connections
from steadycrew.client.doctor import Check, examine
from steadycrew.client.handle import TurnHandle
from steadycrew.client.lists.methods import ListMethods
from steadycrew.client.requests import build_request
from steadycrew.client.schedules import ScheduleMethods
from steadycrew.core.attachments.stored import Attachable, Attachment
from steadycrew.core.base import Json
from steadycrew.core.requests import check_id
from steadycrew.core.wire.data import (
    Deletion,
    Memory,
    Receipt,
    Session,
)
from steadycrew.core.wire.stored import AttachmentInfo, Owner
from steadycrew.core.wire.views import ModelRequest
from steadycrew.core.wire.waits import Delivery
from steadycrew.store.sealing.replies import passing_over_damage
from steadycrew.store.session.memories import matching_memories
from steadycrew.worker.connecting import connect


class Client(BudgetMethods, CatalogMethods, KeyMethods, ListMethods, ScheduleMethods, TokenMethods):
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
        """The addresses default to TEMPORAL_ADDRESS and REDIS_URL. With neither, the local servers run."""
        async with AsyncExitStack() as stack:
            backends = await connect(stack, temporal, redis, outage_timeout=OUTAGE_TIMEOUT_SECONDS)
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
        attachments: Iterable[Attachable] | None = None,
    ) -> TurnHandle:
        """Start a turn. `message` is text, content blocks, or a transcript that ends with the user's.

        Sending a `turn_id` again gives the same turn. Tools and policy can read `context`; no model sees it.
        `max_steps` lowers the crew's limit. `crew_version` pins a version that some worker has served.
        `attachments` are paths, (name, bytes) pairs or `Attachment`s. Tools read them. Models get the names.
        """
        request = build_request(
            message,
            session_id=session_id,
            user_id=user_id,
            tenant_id=tenant_id,
            input=input,
            context=context,
            max_steps=max_steps,
            crew_version=crew_version,
        )
        if turn_id is None:
            turn_id = sending.new_turn_id()
        ticket = await sending.send(self._connections, crew, turn_id, request, attachments or ())
        return TurnHandle(self._connections, ticket.turn_id, Viewer())

    def turn(
        self, turn_id: str, *, user_id: str | None = None, tenant_id: str | None = None, forks: bool = True
    ) -> TurnHandle:
        """A handle on a turn that was sent earlier. The turn is looked up only when the handle is used.

        With `forks=False`, a fork is refused as somebody else's turn is.
        """
        check_id("turn id", turn_id)
        return TurnHandle(self._connections, turn_id, Viewer(user_id, tenant_id, forks=forks))

    async def retry(
        self, turn_id: str, *, user_id: str | None = None, tenant_id: str | None = None
    ) -> TurnHandle:
        """Finish a failed turn, with the results, decisions and idempotency keys that it had."""
        head = await self._connections.head(turn_id, Viewer(user_id, tenant_id))
        head = await self._connections.session_queue.commit_if_abandoned(head)
        await retrying.retry(self._connections, head)
        return TurnHandle(self._connections, turn_id, Viewer())

    async def request(
        self, turn_id: str, step: str | int, *, user_id: str | None = None, tenant_id: str | None = None
    ) -> ModelRequest:
        """What a model call was sent. `step` is its id in `Turn.steps`, its number from 1, or "last"."""
        head = await self._connections.head(turn_id, Viewer(user_id, tenant_id))
        return await looking_back.request(self._connections, head, step)

    async def fork(
        self,
        turn_id: str,
        *,
        at: str | int | None = None,
        model: str | None = None,
        message: str | Sequence[Any] | None = None,
        live: bool = False,
        fork_id: str | None = None,
        user_id: str | None = None,
        tenant_id: str | None = None,
    ) -> TurnHandle:
        """Run a turn again on the crew's newest version, in a new session, from its start or the step `at`.

        Tool calls get their recorded results, and others are withheld unless the fork is `live`. Code that
        isn't a tool does run, and models are charged. The same `fork_id` again gives the same fork.
        """
        head = await self._connections.head(turn_id, Viewer(user_id, tenant_id))
        head = await self._connections.session_queue.commit_if_abandoned(head)
        fork_id = sending.new_turn_id() if fork_id is None else fork_id
        await forking.fork(self._connections, head, fork_id, at=at, model=model, message=message, live=live)
        return TurnHandle(self._connections, fork_id, Viewer())

    async def record(
        self,
        turn_id: str,
        *,
        name: str | None = None,
        user_id: str | None = None,
        tenant_id: str | None = None,
    ) -> str:
        """A turn that has ended, as the YAML of a case for `steadycrew eval`. Append it to a file."""
        from steadycrew.cases.from_turn import record_case  # It is slow to import, and seldom needed.

        check_id("case's name", name)
        head = await self._connections.head(turn_id, Viewer(user_id, tenant_id))
        head = await self._connections.session_queue.commit_if_abandoned(head)
        return await record_case(self._connections.store, head, name)

    async def approve(
        self,
        approval_id: str,
        *,
        by: str | None = None,
        reason: str | None = None,
        args: Json | None = None,
        value: Any = None,
        roles: Sequence[str] = (),
        revision: int | None = None,
        user_id: str | None = None,
        tenant_id: str | None = None,
    ) -> Receipt:
        """`args` replaces the call's arguments, and `value` answers a question or supplies a result.

        Under rules, `roles` are those of `by`, and `revision` is that of the approval as they read it.
        Raises `DecisionError` if the decision is invalid, or another came first.
        """
        fields = {"approval_id": approval_id, "by": by, "reason": reason, "args": args, "value": value}
        fields |= {"roles": roles, "revision": revision}
        return await deciding.decide(self._connections, Viewer(user_id, tenant_id), "approve", fields)

    async def reject(
        self,
        approval_id: str,
        *,
        by: str | None = None,
        reason: str | None = None,
        roles: Sequence[str] = (),
        user_id: str | None = None,
        tenant_id: str | None = None,
    ) -> Receipt:
        """Refuse what was asked. The turn goes on, and the model is told the `reason`."""
        fields = {"approval_id": approval_id, "by": by, "reason": reason, "roles": roles}
        return await deciding.decide(self._connections, Viewer(user_id, tenant_id), "reject", fields)

    async def answer(
        self,
        approval_id: str,
        value: Any,
        *,
        by: str | None = None,
        user_id: str | None = None,
        tenant_id: str | None = None,
    ) -> Receipt:
        """Answer a question from `ask_user`. Raises `DecisionError` if the answer is refused."""
        fields = {"approval_id": approval_id, "by": by, "value": value}
        return await deciding.decide(self._connections, Viewer(user_id, tenant_id), "answer", fields)

    async def deliver(
        self, crew: str, key: str, value: Any = None, *, tenant_id: str | None = None
    ) -> Delivery:
        """End every `Wait` on `key` with `value`, in exactly that crew and tenant, now or when it begins.

        The same value again is harmless. Another value for the same key raises `TurnConflictError`.
        """
        return await delivering.deliver(self._connections, crew, key, value, tenant_id)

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
        """Read a session: its newest `limit` messages, its open turns, summary, slots and memories."""
        owner = await sessions.find_owner(self._connections, crew, session_id, Viewer(user_id, tenant_id))
        return await sessions.read_session(self._connections, owner, limit, cursor)

    async def attachments(
        self, crew: str, session_id: str, *, user_id: str | None = None, tenant_id: str | None = None
    ) -> list[AttachmentInfo]:
        """List the files that were sent to a session, oldest first."""
        owner = await sessions.find_owner(self._connections, crew, session_id, Viewer(user_id, tenant_id))
        return await files.of_session(self._connections.store, owner)

    async def attachment(
        self,
        crew: str,
        session_id: str,
        name: str,
        *,
        user_id: str | None = None,
        tenant_id: str | None = None,
    ) -> Attachment:
        """Read one of a session's files, by its id, or else the newest with that name."""
        owner = await sessions.find_owner(self._connections, crew, session_id, Viewer(user_id, tenant_id))
        return await files.read(self._connections, owner, name)

    async def memories(
        self, crew: str, user_id: str, *, tenant_id: str | None = None, query: str | None = None
    ) -> list[Memory]:
        """A user's memories from all of their sessions, or those that hold the words of `query`."""
        viewer = Viewer(user_id, tenant_id)
        info = await self._connections.crew(crew)
        owner = Owner(crew=info.name, session_id="", user_id=viewer.user_id, tenant_id=viewer.tenant_id)
        memories = await self._connections.store.memories(owner).all()
        return memories if query is None else matching_memories(memories, query)

    async def delete_session(
        self, crew: str, session_id: str, *, user_id: str | None = None, tenant_id: str | None = None
    ) -> Deletion:
        """Cancel its live turns, and remove its data, its histories and its personal audit fields."""
        with passing_over_damage():
            owner = await sessions.find_owner(self._connections, crew, session_id, Viewer(user_id, tenant_id))
            return await deletion.delete_session(self._connections, owner)

    async def delete_user(self, user_id: str, *, tenant_id: str | None = None) -> Deletion:
        """Delete the user's schedules, sessions, long-term slots and memories, in every crew."""
        check_id("user id", user_id)
        check_id("tenant id", tenant_id)
        with passing_over_damage():
            return await deletion.delete_user(self._connections, user_id, tenant_id)

    async def workers(self, crew: str) -> int:
        """How many workers serve the crew now. One that was killed is counted for up to six seconds more."""
        return await self._connections.store.crews.workers((await self._connections.crew(crew)).name)

    async def doctor(self) -> list[Check]:
        """Check the servers, Redis's settings, the keys of encryption, and each crew's workers and keys."""
        return await examine(self._connections)
