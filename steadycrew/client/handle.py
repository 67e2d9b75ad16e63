"""A handle on one turn: its events, its state and its result."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator
from datetime import timedelta

from temporalio.client import WorkflowFailureError, WorkflowQueryFailedError
from temporalio.service import RPCError, RPCStatusCode

from steadycrew.client.access import Viewer
from steadycrew.client.connections import TRANSIENT_STATUSES, Connections
from steadycrew.core.errors import (
    EncryptionError,
    NotFoundError,
    ServerError,
    StateLostError,
    SteadycrewError,
    TurnConflictError,
)
from steadycrew.core.wire.data import Event, Turn
from steadycrew.core.wire.protocol import WORKFLOW
from steadycrew.store.connection import on_few_connections
from steadycrew.store.turn.head import Head
from steadycrew.store.turn.journal import lost
from steadycrew.turns.codec import decoding
from steadycrew.turns.reading import read_turn
from steadycrew.turns.workflows import ui_url_of
from steadycrew.workflows.scheduling import error_of

# A turn whose workflow was terminated never says that it has ended. So whoever waits checks this often.
# Readers of events take turns at it, so each checks less often when many are idle.
_CHECK_SECONDS = 5.0
_CHECK_SECONDS_BEFORE_EVENTS = 1.0
_CATCH_UP_TIMEOUT = timedelta(seconds=10)


class _NotInRedis(SteadycrewError):
    """The turn's workflow is running, but Redis has nothing of the turn.

    Either it was started without our client and no worker has opened it yet, or Redis has lost it.
    """


class TurnHandle:
    """Made by `Client.send` and `Client.turn`. Waiting on it outlasts an outage of either server."""

    def __init__(self, connections: Connections, turn_id: str, viewer: Viewer) -> None:
        self.turn_id = turn_id
        self._connections = connections
        self._viewer = viewer

    def __repr__(self) -> str:
        return f"TurnHandle({self.turn_id!r})"

    @property
    def ui_url(self) -> str | None:
        """The turn's page in the Temporal UI, if the servers are local or TEMPORAL_UI_URL is set."""
        connections = self._connections
        return ui_url_of(connections.backends.ui_url, connections.temporal.namespace, self.turn_id)

    async def state(self) -> Turn:
        """The turn as it is now."""
        try:
            head = await self._current_head()
        except _NotInRedis:
            raise lost(self.turn_id, "its state") from None
        except NotFoundError as missing:
            return await self._from_history(missing)
        return await read_turn(self._connections.store, head, full=True)

    async def events(self, after: str | None = None, *, follow: bool = True) -> AsyncIterator[Event]:
        """Yield the turn's events, ending with `done`. With `after`, start after the event with that id.

        With `follow=False`, yield only the events stored so far, and don't wait for more.
        """
        stream = self._connections.store.turn(self.turn_id).events
        position = after or "0"
        head = None
        try:
            with contextlib.suppress(_NotInRedis), on_few_connections():
                head = await self._head()
        except NotFoundError as missing:
            await self._raise_if_lost(missing)
            raise
        if not follow:
            if head:  # Without a head, nothing says whose events these are.
                async for event in stream.stored(position):
                    yield event
            return
        with stream.follow(position) as read:
            has_ended = head is not None and head.ended
            patience = _CHECK_SECONDS_BEFORE_EVENTS
            while True:
                events = await read(0 if has_ended else patience)
                if not events:
                    if has_ended:  # There was no `done` to read: it has expired, or `after` was past it.
                        return
                    with on_few_connections():
                        has_ended = await self._has_ended()
                    continue
                if head is None:  # The turn was not in Redis above, so the caller's access is yet unchecked.
                    with on_few_connections():
                        head = await self._head()
                # A retry removes `done`, so a turn that had ended may be running again by the last page.
                has_ended, patience = False, _CHECK_SECONDS
                for event in events:
                    yield event
                    if event.type == "done":
                        return

    async def result(self) -> Turn:
        """Wait for the end. If the turn failed, raise its error, whose `turn` attribute is the turn."""
        if not self._viewer.is_operator:
            # Refuse somebody else's turn now, and not only when it ends.
            with contextlib.suppress(_NotInRedis, NotFoundError, ServerError):
                await self._head()
        turn = await self._wait_for_end()
        if turn.error:
            error = turn.error.exception()
            error.turn = turn
            raise error
        return turn

    async def cancel(self) -> None:
        """Ask the turn to stop. It does so once a worker has seen the request; `result` waits for that."""
        try:
            head = await self._current_head()
        except _NotInRedis:
            # Nothing says whose turn it is, so only an operator may cancel it.
            if not self._viewer.is_operator:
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

    async def _head(self) -> Head:
        """The head as it is stored. This also checks that the caller may see the turn."""
        try:
            return await self._connections.head(self.turn_id, self._viewer)
        except NotFoundError:
            if await self._connections.is_running_turn(self.turn_id):
                raise _NotInRedis from None
            raise

    async def _current_head(self) -> Head:
        """Like `_head`, but a turn whose workflow is gone is first committed, so that it shows as ended."""
        return await self._connections.session_queue.commit_if_abandoned(await self._head())

    async def _has_ended(self) -> bool:
        try:
            return (await self._current_head()).ended
        except (_NotInRedis, ServerError):
            return False
        except NotFoundError as missing:
            await self._from_history(missing)  # This raises unless the turn existed and is the caller's.
            return True

    async def _wait_for_end(self) -> Turn:
        # One long poll of Temporal lasts through many checks of Redis. A new one for each would load it.
        closing = asyncio.create_task(self._wait_for_workflow())
        try:
            await asyncio.wait([closing], timeout=_CHECK_SECONDS)
            if closing.done() and (turn := await self._read_if_ended()):
                return turn
            while True:
                may_be_closed = closing.done()
                try:
                    head = await self._current_head() if may_be_closed else await self._head()
                    if head.ended:
                        return await read_turn(self._connections.store, head, full=True)
                except (_NotInRedis, ServerError):
                    pass
                except NotFoundError as missing:
                    return await self._from_history(missing)
                if may_be_closed:
                    closing.result()
                    await asyncio.sleep(0.2)  # The next wait may return at once, and the loop mustn't spin.
                    closing = asyncio.create_task(self._wait_for_workflow())
                await asyncio.wait([closing], timeout=_CHECK_SECONDS)
        finally:
            closing.cancel()

    async def _read_if_ended(self) -> Turn | None:
        """In one request. It reads the journal even of a turn that goes on, so it is no way to poll."""
        with contextlib.suppress(NotFoundError, ServerError):
            head, contents = await self._connections.head_and_contents(self.turn_id, self._viewer)
            if head.ended:
                return await read_turn(self._connections.store, head, full=True, contents=contents)
        return None

    async def _wait_for_workflow(self) -> None:
        """Returns when it has closed, or Temporal can't say."""
        try:
            await self._connections.workflows.until_closed(self.turn_id)
        except RPCError as error:
            await asyncio.sleep(0.5 if error.status in TRANSIENT_STATUSES else 0)

    async def _raise_if_lost(self, missing: NotFoundError) -> None:
        """A turn that Redis has lost may have failed for that reason before anyone looked at it."""
        try:
            await self._from_history(missing)
        except SteadycrewError as error:
            if isinstance(error, StateLostError):
                raise

    async def _from_history(self, missing: NotFoundError) -> Turn:
        """The outcome of a turn that is gone from Redis, read from Temporal. Raises `missing` if none."""
        workflow = self._connections.workflow(self.turn_id)
        try:
            if (await workflow.describe()).workflow_type != WORKFLOW:
                raise missing
            with decoding(f'The history of turn "{self.turn_id}"'):
                turn = Turn.model_validate(await workflow.result())
        except WorkflowFailureError as failure:
            # A failure doesn't say whose turn it was, so only an operator may see it. The exception is that
            # Redis has lost the turn, which its sender needs to know, and which gives no content away.
            error = error_of(failure)
            if self._viewer.is_operator or error.type == "StateLostError":
                raise error.exception() from None
            raise missing from None
        except (RPCError, ValueError):
            raise missing from None
        self._viewer.check_access(turn, f'Turn "{self.turn_id}"')
        return turn

    async def _catch_up(self) -> None:
        """Wait until the workflow has handled the signals sent so far. With no worker, return at once.

        Temporal answers a query only after the signals that came before it, so any query serves. This one
        is built into every workflow.
        """
        head = await self._connections.store.turn(self.turn_id).find()
        if head and await self._connections.store.crews.workers(head.ticket.crew):
            # Only the time of the answer matters, so it needn't be one that we can decode.
            with contextlib.suppress(RPCError, WorkflowQueryFailedError, EncryptionError), decoding("It"):
                await self._connections.workflow(self.turn_id).query(
                    "__temporal_workflow_metadata", rpc_timeout=_CATCH_UP_TIMEOUT
                )
