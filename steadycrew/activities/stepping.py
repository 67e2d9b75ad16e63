"""What every activity has around its work: heartbeats, the step's lease, and typed failures."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import traceback
from collections.abc import Awaitable, Callable, Iterator
from datetime import timedelta
from typing import Any

import structlog
from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from steadycrew.activities.budget import settle
from steadycrew.activities.context import StepContext
from steadycrew.activities.detours import Again, Asking, Detour, Waiting
from steadycrew.activities.runtime import Runtime
from steadycrew.core.base import Json, cut, digest, jsonable
from steadycrew.core.data import ErrorInfo
from steadycrew.core.display import preview
from steadycrew.core.errors import InternalError, SteadycrewError, TurnCancelledError
from steadycrew.core.protocol import Result, Step
from steadycrew.core.records import Record
from steadycrew.core.secrets import describe, redact
from steadycrew.store.connection import giving_way
from steadycrew.store.events import Emission
from steadycrew.store.journal import Journal
from steadycrew.store.turns import Head

log = structlog.get_logger("steadycrew")

Work = Callable[[StepContext[Any]], Awaitable[Record | Result]]

_BEAT_SECONDS = 1.0
# Shorter than the heartbeat timeout, so a dead worker's lease has run out when the next attempt starts.
_LEASE_SECONDS = 4
# Longer than a local activity waits in place to be retried, so the next attempt can go to another worker.
_HAND_OVER_SECONDS = 1.5


@contextlib.contextmanager
def typed_failures() -> Iterator[None]:
    """No cause is chained on: Temporal would copy its text, secrets and all, into the history."""
    try:
        yield
    except Again as again:
        raise ApplicationError(
            again.reason,
            type="Retrying",
            next_retry_delay=timedelta(seconds=max(again.seconds, 0.001)),
            category=ApplicationErrorCategory.BENIGN,
        ) from None
    except Exception as error:
        info = error_info(error)
        raise ApplicationError(
            info.message,
            info.wire(),
            type=info.type,
            non_retryable=True,
            category=ApplicationErrorCategory.BENIGN,
        ) from None


def error_info(error: Exception) -> ErrorInfo:
    if not isinstance(error, SteadycrewError):
        log.error("internal error", trace=redact("".join(traceback.format_exception(error))))
        error = InternalError(
            f"steadycrew itself failed with {describe(error)}. Please report this, with the worker's log."
        )
    try:
        details = jsonable(error.details)
    except ValueError:
        details = {}
    return ErrorInfo.of(error).model_copy(
        update={"message": cut(redact(str(error)), 30_000), "details": details}
    )


@contextlib.contextmanager
def heartbeats() -> Iterator[None]:
    async def beat() -> None:
        while True:
            await asyncio.sleep(_BEAT_SECONDS)
            activity.heartbeat()

    beating = None if activity.info().is_local else asyncio.create_task(beat())
    try:
        yield
    finally:
        if beating:
            beating.cancel()


async def run_step(runtime: Runtime, step: Step, work: Work, *, exclusive: bool) -> Json:
    """An `exclusive` step has effects outside Redis, so only one attempt may work on it at a time."""
    with typed_failures(), heartbeats():
        task = asyncio.create_task(_attempt(runtime, step, work, _LEASE_SECONDS if exclusive else 0))
        try:
            if activity.info().is_local:
                await _hand_over_after_drain(runtime, task)
            return (await asyncio.shield(task)).wire()
        except asyncio.CancelledError:
            if task.cancelled():
                raise TurnCancelledError("The turn has ended.") from None
            if _must_stop(runtime, step, exclusive):
                task.cancel()
                await asyncio.wait([task])
            else:
                # If Temporal has only lost touch with us, the next attempt will find the work recorded.
                runtime.detach(asyncio.create_task(_stop_if_terminated(runtime, step.turn, task)))
            runtime.detach(task)
            raise


def _must_stop(runtime: Runtime, step: Step, exclusive: bool) -> bool:
    if exclusive and activity.info().is_local:
        return runtime.cancel_was_announced(step.turn, step.id)
    details = activity.cancellation_details()
    return bool(details and (details.cancel_requested or details.worker_shutdown))


def cancel_announcer(runtime: Runtime) -> Callable[[Json], Awaitable[None]]:
    """A local activity is also cancelled when an outage evicts its workflow, and can't tell which it was.

    So a workflow that means it says so first, with this activity, which runs on the same worker.
    """

    @activity.defn
    async def announce_cancel(request: Json) -> None:
        runtime.announce_cancel(request["turn"], request["step"])

    return announce_cancel


async def _hand_over_after_drain(runtime: Runtime, task: asyncio.Task[Result]) -> None:
    """Temporal cancels no local activity when its worker stops, so the worker would keep the turn."""
    either: list[asyncio.Future[Any]] = [task, runtime.drained]
    await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
    if task.cancel():
        await asyncio.wait([task])
        if task.cancelled():
            raise Again("its worker stopped", _HAND_OVER_SECONDS)


async def _stop_if_terminated(runtime: Runtime, turn_id: str, task: asyncio.Task[Result]) -> None:
    if await runtime.admission.ending_in_temporal(turn_id) is not None:
        task.cancel()


async def _attempt(runtime: Runtime, step: Step, work: Work, lease_seconds: int) -> Result:
    turn, holder = runtime.store.turn(step.turn), secrets.token_hex(6)
    await turn.events.publish([Emission(note.key, note.event) for note in step.notes])
    fields, record = await _take_lease(turn.journal, step, holder, lease_seconds)
    head = Head.parse(fields)
    plan = await runtime.store.crews.plan(head.ticket.crew, head.plan or "")
    context = StepContext(runtime, step, head, plan, runtime.crew(head.ticket.crew))
    if record:
        await settle(context, step.id, record)
        return _result_of(record)
    if head.ended:
        raise TurnCancelledError("The turn has ended.")
    _bind_log_fields(context)
    renewing = asyncio.create_task(_renew(context, holder, asyncio.current_task())) if lease_seconds else None
    outcome: Record | Result | None = None
    try:
        outcome = await work(context)
    except Asking as asking:
        outcome = Result(asks=asking.asks)
    except Waiting as waiting:
        outcome = Result(wait=waiting.seconds)
    finally:
        if renewing:
            renewing.cancel()
            if not isinstance(outcome, Record):
                await _release(context, holder)
    return _result_of(outcome) if isinstance(outcome, Record) else outcome


async def _take_lease(
    journal: Journal, step: Step, holder: str, seconds: int
) -> tuple[dict[str, str], Record | None]:
    """Leases run out during an outage of Redis. An earlier attempt that still lives gets to renew first."""
    info = activity.info()
    may_follow_another = seconds and (info.attempt > 1 or info.is_local)
    with giving_way() if may_follow_another else contextlib.nullcontext():
        while True:
            fields, record, held = await journal.lease(step.id, holder, seconds)
            if held:
                return fields, record
            await asyncio.sleep(0.2)


async def _release(context: StepContext[Step], holder: str) -> None:
    # The lease runs out by itself, so an outage of Redis needn't hold a cancel up.
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(context.journal.release(context.step.id, holder), _LEASE_SECONDS)


async def _renew(context: StepContext[Step], holder: str, working: asyncio.Task[Any] | None) -> None:
    with contextlib.suppress(SteadycrewError, Detour):
        while True:
            await asyncio.sleep(_BEAT_SECONDS)
            fields, _, _ = await context.journal.lease(context.step.id, holder, _LEASE_SECONDS)
            if working and fields["status"] != "running":
                working.cancel()
                return


def _result_of(record: Record) -> Result:
    shown = record.result.text or ("" if record.extra.get("muted") else preview(record.text))
    return record.result.model_copy(update={"text": shown})


def _bind_log_fields(context: StepContext[Step]) -> None:
    fields = context.correlation() | {"step": context.step.id}
    if context.runtime.redact_pii:
        fields |= {
            name: digest(fields[name], length=12) for name in ("session_id", "user_id") if fields[name]
        }
    structlog.contextvars.bind_contextvars(**fields)
