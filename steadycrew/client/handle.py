"""A handle on one turn: its events, its state and its result."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from datetime import timedelta
from urllib.parse import quote

from temporalio.client import WorkflowFailureError, WorkflowQueryFailedError
from temporalio.service import RPCError, RPCStatusCode

from steadycrew.client.connections import PASSING, Connections, check_access, check_reader
from steadycrew.core.errors import NotFoundError, ServerError, SteadycrewError, TurnConflictError
from steadycrew.core.wire.data import Event, Turn
from steadycrew.core.wire.protocol import WORKFLOW
from steadycrew.store.turn.head import Head
from steadycrew.store.turn.journal import lost
from steadycrew.turns.reading import read_turn
from steadycrew.workflows.scheduling import error_of

_READ_SECONDS = 1.0
_CHECK_SECONDS = 5.0
_CATCH_UP = timedelta(seconds=10)


class TurnHandle:
    """Made by `Client.send` and `Client.turn`. Waiting on it outlasts an outage of either server."""

    def __init__(
        self, connections: Connections, turn_id: str, user_id: str | None = None, tenant_id: str | None = None
    ) -> None:
        check_reader(user_id, tenant_id)
        self.turn_id = turn_id
        self._connections = connections
        self._reader = (user_id, tenant_id)

    def __repr__(self) -> str:
        return f"TurnHandle({self.turn_id!r})"

    @property
    def ui_url(self) -> str | None:
        """The turn's page in the Temporal UI, if the servers are local or TEMPORAL_UI_URL is set."""
        base, namespace = self._connections.backends.ui_url, self._connections.temporal.namespace
        return (
            base
            and f"{base.rstrip('/')}/namespaces/{quote(namespace)}/workflows/{quote(self.turn_id, safe='')}"
        )

    async def _head(self) -> Head:
        try:
            return await self._connections.head(self.turn_id, *self._reader)
        except NotFoundError:
            # Started without our client, and not opened yet; or lost from Redis.
            if await self._connections.is_running_turn(self.turn_id):
                raise _Unopened from None
            raise

    async def state(self) -> Turn:
        """The turn as it is now."""
        try:
            head = await self._head()
        except _Unopened:
            raise lost(self.turn_id, "its state") from None
        except NotFoundError as missing:
            return await self._from_history(missing)
        return await read_turn(
            self._connections.store,
            await self._connections.session_queue.commit_if_abandoned(head),
            full=True,
        )

    async def _waits_for(self, approval_id: str) -> bool:
        turn = self._connections.store.turn(self.turn_id)
        (pending, decision), head = await turn.approvals.find(approval_id), await turn.find()
        return bool(pending and head and not (decision or head.ended))

    async def _turn_ahead(self) -> str | None:
        line = await self._connections.store.session((await self._head()).ticket).queue()
        return line[0] if line and line[0] != self.turn_id else None

    async def _catch_up(self) -> None:
        """Return once a worker has dealt with the signals sent so far, or soon if there is no worker."""
        head = await self._connections.store.turn(self.turn_id).find()
        if head and await self._connections.store.crews.workers(head.ticket.crew):
            with contextlib.suppress(RPCError, WorkflowQueryFailedError):
                await self._connections.workflow(self.turn_id).query(
                    "__temporal_workflow_metadata", rpc_timeout=_CATCH_UP
                )

    async def events(self, after: str | None = None) -> AsyncIterator[Event]:
        """Every event from the start, or from past the one whose id is `after`, up to and with `done`."""
        stream, position, checked = self._connections.store.turn(self.turn_id).events, after or "0", 0.0
        with contextlib.suppress(_Unopened):
            await self._head()
        async with self._connections.store.connection.reading():
            ended = False
            while True:
                events = await stream.read(position, 0 if ended else _READ_SECONDS)
                if events and not checked:
                    await self._head()
                for event in events:
                    position, checked = event.id, time.monotonic()
                    yield event
                    if event.type == "done":
                        return
                if ended and not events:
                    return
                if not events and time.monotonic() - checked > _CHECK_SECONDS:
                    ended, checked = await self._has_ended(), checked and time.monotonic()

    async def _has_ended(self) -> bool:
        try:
            return (await self._connections.session_queue.commit_if_abandoned(await self._head())).ended
        except (_Unopened, ServerError):
            return False
        except NotFoundError as missing:
            await self._from_history(missing)
            return True

    async def result(self) -> Turn:
        """Wait for the end. Raises the typed error that failed the turn, with the turn as its `turn`."""
        if any(self._reader):  # Refuse another's turn now, and not at its end.
            with contextlib.suppress(_Unopened, NotFoundError, ServerError):
                await self._head()
        while True:
            closed = await self._closes_within(_CHECK_SECONDS)
            try:
                head = await self._head()
                head = await self._connections.session_queue.commit_if_abandoned(head) if closed else head
                if head.ended:
                    turn = await read_turn(self._connections.store, head, full=True)
                    break
            except (_Unopened, ServerError):
                pass
            except NotFoundError as missing:
                turn = await self._from_history(missing)
                break
            await asyncio.sleep(0.2 if closed else 0)
        if turn.error:
            error = turn.error.exception()
            error.turn = turn
            raise error
        return turn

    async def _closes_within(self, seconds: float) -> bool:
        try:
            await asyncio.wait_for(self._connections.workflow(self.turn_id).result(), seconds)
        except TimeoutError:
            return False
        except RPCError as error:
            await asyncio.sleep(0.5 if error.status in PASSING else 0)
        except WorkflowFailureError:
            pass
        return True

    async def _from_history(self, missing: NotFoundError) -> Turn:
        """With its data gone from Redis, a turn's outcome is still in Temporal for a time."""
        try:
            if (await self._connections.workflow(self.turn_id).describe()).workflow_type != WORKFLOW:
                raise missing
            turn = Turn.model_validate(await self._connections.workflow(self.turn_id).result())
        except WorkflowFailureError as failure:
            raise (
                missing
                if any(self._reader) and error_of(failure).type != "StateLostError"
                else error_of(failure).exception()
            ) from None
        except (RPCError, ValueError):
            raise missing from None
        check_access(turn, *self._reader, f'Turn "{self.turn_id}"')
        return turn

    async def cancel(self) -> None:
        """Ask the turn to stop. It does so once a worker has seen the request; `result` waits for that."""
        try:
            head = await self._connections.session_queue.commit_if_abandoned(await self._head())
        except _Unopened:
            if any(self._reader):
                raise lost(self.turn_id, "its state") from None
        else:
            if head.status == "cancelled":
                return
            if head.ended:
                raise TurnConflictError(
                    f'Turn "{self.turn_id}" has already {head.status}, so there is nothing to cancel.'
                )
        try:
            await self._connections.rpc(self._connections.workflow(self.turn_id).cancel)
            await self._connections.store.turn(self.turn_id).mark_stopping()
        except RPCError as error:
            assert error.status == RPCStatusCode.NOT_FOUND
            raise TurnConflictError(
                f'Turn "{self.turn_id}" is not running, so there is nothing to cancel.'
            ) from None


class _Unopened(SteadycrewError):
    """Its workflow runs, and Redis has nothing of it."""
