"""What the parts of the client share: its connections, and finding a turn or a crew."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from difflib import get_close_matches
from typing import TypeVar

from temporalio.client import WorkflowExecutionStatus, WorkflowHandle
from temporalio.service import RPCError, RPCStatusCode

from steadycrew.client.access import Viewer
from steadycrew.core.errors import EncryptionError, NotFoundError, ServerError, UnknownCrewError
from steadycrew.core.keyring import CLEAR
from steadycrew.core.requests import check_id
from steadycrew.core.secrets import describe
from steadycrew.core.wire.protocol import WORKFLOW
from steadycrew.core.wire.stored import CrewInfo
from steadycrew.store.batches import one_request
from steadycrew.store.turn.head import Head
from steadycrew.store.turn.journal import Contents
from steadycrew.turns import features
from steadycrew.turns.codec import check_has_codec
from steadycrew.turns.namespaces import NamespaceGuard
from steadycrew.turns.notifications import Notifier
from steadycrew.turns.queue import SessionQueue
from steadycrew.turns.schedules import Schedules
from steadycrew.turns.workflows import TurnWorkflows
from steadycrew.worker.connecting import Backends

T = TypeVar("T")

# A request to Temporal that fails with one of these is worth retrying.
TRANSIENT_STATUSES = (
    RPCStatusCode.UNAVAILABLE,
    RPCStatusCode.DEADLINE_EXCEEDED,
    RPCStatusCode.CANCELLED,
    RPCStatusCode.UNKNOWN,
    RPCStatusCode.RESOURCE_EXHAUSTED,
    RPCStatusCode.INTERNAL,
    RPCStatusCode.ABORTED,
)
# How long a client retries a request during an outage of either server, before it raises `ServerError`.
OUTAGE_TIMEOUT_SECONDS = 15.0


class Connections:
    def __init__(self, backends: Backends) -> None:
        self.backends = backends
        self.store = backends.store
        self.temporal = backends.temporal
        self.workflows = TurnWorkflows(self.temporal)
        self.namespaces = NamespaceGuard(self.store, self.temporal)
        self.session_queue = SessionQueue(
            self.store, self.workflows, self.namespaces, Notifier(self.temporal)
        )
        self.schedules = Schedules(self.store, self.temporal)

    def workflow(self, turn_id: str) -> WorkflowHandle[object, object]:
        return self.temporal.get_workflow_handle(turn_id)

    async def rpc(self, request: Callable[[], Awaitable[T]]) -> T:
        """Make a request to Temporal, retrying transient failures. The request must be safe to repeat.

        NOT_FOUND is raised as the `RPCError` that it is, for the caller to handle. Every other `RPCError`
        becomes a `ServerError`.
        """
        began = time.monotonic()
        while True:
            try:
                return await request()
            except RPCError as error:
                if error.status == RPCStatusCode.NOT_FOUND:
                    raise
                timed_out = time.monotonic() - began > OUTAGE_TIMEOUT_SECONDS
                if timed_out or error.status not in TRANSIENT_STATUSES:
                    address = self.temporal.service_client.config.target_host
                    raise ServerError(
                        f"Temporal at {address} failed ({describe(error):.300}). Check it, then try again."
                    ) from None
            await asyncio.sleep(0.5)

    async def is_running_turn(self, turn_id: str) -> bool:
        """Whether a running workflow has that id and is a turn. We must never touch other workflows."""
        try:
            described = await self.rpc(self.workflow(turn_id).describe)
        except RPCError:
            return False
        return described.workflow_type == WORKFLOW and described.status == WorkflowExecutionStatus.RUNNING

    async def crew(self, name: str) -> CrewInfo:
        """Look a crew up. Raises if it was never served, runs in another namespace, or we lack a key."""
        check_id("crew name", name)
        with one_request():
            info, _ = await asyncio.gather(self.store.crews.find(name), self.store.key_use.check())
        if info:
            await self.namespaces.check_crew(name)
            return info
        hint = _crew_hint(name, list(await self.store.crews.all()))
        raise UnknownCrewError(
            f'No worker has ever served a crew "{name}".{hint} `steadycrew worker CREW` starts one.'
        )

    async def crew_to_send_to(self, name: str) -> CrewInfo:
        """Like `crew`, for a caller who is about to put content into Temporal."""
        info = await self.crew(name)
        check_has_codec(self.temporal, info)
        if self.store.connection.keyring.current != CLEAR:
            await features.check_workers_know(self.store, name, features.ENCRYPTION, "try again")
        return info

    async def crews(self) -> dict[str, CrewInfo]:
        """The crews that run in our Temporal namespace.

        If there are crews and all of them run elsewhere, this client is probably set to the wrong namespace.
        That is raised as an error, since an empty list would hide it.
        """
        await self.store.key_use.before_reading()
        known = await self.store.crews.all()
        others = await asyncio.gather(*map(self.namespaces.other_namespace_of, known))
        if known and all(others):
            await self.namespaces.check_crew(next(iter(known)))
        return {name: info for (name, info), other in zip(known.items(), others, strict=True) if not other}

    async def crew_names(self, crew: str | None) -> list[str]:
        """The one crew, once it has been looked up, or else all of them."""
        return list(await self.crews()) if crew is None else [(await self.crew(crew)).name]

    async def head(self, turn_id: str, viewer: Viewer) -> Head:
        """Look a turn up. Raises if it is unknown, is not the caller's, or runs in another namespace."""
        await self.store.key_use.before_reading()
        return await self._checked(turn_id, await self.store.turn(turn_id).find(), viewer)

    async def head_and_contents(self, turn_id: str, viewer: Viewer) -> tuple[Head, Contents]:
        """Like `head`, with the turn's journal, which is no older than the head."""
        turn = self.store.turn(turn_id)
        await self.store.key_use.before_reading()
        try:
            with one_request():
                head, contents = await asyncio.gather(turn.find(), turn.journal.everything())
        except (EncryptionError, ValueError):
            await self.head(turn_id, viewer)  # Only those who may see the turn learn that it is damaged.
            raise
        return await self._checked(turn_id, head, viewer), contents

    async def _checked(self, turn_id: str, head: Head | None, viewer: Viewer) -> Head:
        if head is None:
            raise NotFoundError(
                f'There is no turn "{turn_id}", or its data has expired. `steadycrew turns` lists them.'
            )
        viewer.check_access(head.ticket, f'Turn "{turn_id}"')
        if not head.ended:
            await self.namespaces.check_turn(head)
        return head


def _crew_hint(name: str, known: list[str]) -> str:
    # A common slip is to give the crew's folder, such as configs/support, in place of its name.
    last_part = name.rstrip("/").rpartition("/")[2]
    if close := get_close_matches(last_part, known, n=1):
        return f' Did you mean "{close[0]}"?'
    return f" Known crews: {', '.join(known)}." if known else ""
