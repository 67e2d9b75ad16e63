"""What every activity has around its work: heartbeats, typed failures, cancels and handing over."""

from __future__ import annotations

import asyncio
import contextlib
import json
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Iterator
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import structlog
from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from steadycrew.activities.attempts import Attempt, Work
from steadycrew.activities.postponing import Again
from steadycrew.activities.runtime import Runtime
from steadycrew.core import limits
from steadycrew.core.base import Json, cut, jsonable
from steadycrew.core.errors import InternalError, SteadycrewError, TurnCancelledError
from steadycrew.core.secrets import describe, redact
from steadycrew.core.wire.data import ErrorInfo
from steadycrew.core.wire.protocol import Result, Step
from steadycrew.store.turn.leases import LeaseLost

log = structlog.get_logger("steadycrew")
T = TypeVar("T")

_BEAT_SECONDS = 1.0
# Longer than a local activity waits in place to be retried, so the next attempt can go to another worker.
_HAND_OVER_SECONDS = 1.5
_FAILURE_KEPT_SECONDS = 60
_CUT_OFF = "its worker can't reach Redis"


@contextlib.contextmanager
def typed_failures(receipt: Callable[[], str] = str) -> Iterator[None]:
    """No cause is chained on: Temporal would copy its text, secrets and all, into the history."""
    try:
        yield
    except Again as again:
        raise _retry(again.reason, again.seconds) from None
    except LeaseLost:
        raise _retry("another attempt took the step over", 0.2) from None
    except Exception as error:
        info = error_info(error)
        raise ApplicationError(
            info.message,
            *filter(None, [info.wire(), receipt()]),
            type=info.type,
            non_retryable=True,
            category=ApplicationErrorCategory.BENIGN,
        ) from None


def _retry(reason: str, seconds: float) -> ApplicationError:
    return ApplicationError(
        reason,
        type="Retrying",
        next_retry_delay=timedelta(seconds=max(seconds, 0.001)),
        category=ApplicationErrorCategory.BENIGN,
    )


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
def heartbeats(receipt: Callable[[], str] = str) -> Iterator[None]:
    """Temporal hands the last beat's receipt to the next attempt, should this one fail or its worker die."""
    if activity.info().is_local:
        yield
        return

    def beat() -> None:
        activity.heartbeat(*filter(None, [receipt()]))

    async def keep_beating() -> None:
        while True:
            await asyncio.sleep(_BEAT_SECONDS)
            beat()

    beating = asyncio.create_task(keep_beating())
    try:
        yield
    except Again:
        if receipt():
            beat()
        raise
    finally:
        beating.cancel()


async def run_step(runtime: Runtime, step: Step, work: Work, *, has_effects: bool) -> Json:
    if not activity.info().is_local:
        return (await _run_step(runtime, step, work, has_effects)).wire()
    try:
        result = await _run_step(runtime, step, work, has_effects)
    except ApplicationError as failure:
        await runtime.pacer.admit(step.turn, len(json.dumps([failure.message, failure.details])))
        raise
    if runtime.pacer.delay(step.turn, len(json.dumps(result.wire()))) > 0:
        result = result.model_copy(update={"text": cut(result.text, limits.PREVIEW_CHARS)})
    await runtime.pacer.admit(step.turn, len(json.dumps(result.wire())))
    return result.wire()


async def _run_step(runtime: Runtime, step: Step, work: Work, has_effects: bool) -> Result:
    earlier = [str(receipt) for receipt in activity.info().heartbeat_details]
    fresh = Attempt(runtime, step, work, [*step.receipts, *earlier], has_effects=has_effects)
    attempt, task = _start_or_adopt(runtime, step, fresh)
    with (
        typed_failures(lambda: attempt.lease.receipt),
        heartbeats(lambda: attempt.lease.receipt or "".join(earlier)),
    ):
        try:
            await _wait_or_hand_over(runtime, task, lambda: attempt.is_working)
        except asyncio.CancelledError:
            if _must_stop(runtime, step, has_effects):
                task.cancel()
                await asyncio.wait([task])
            else:
                # If Temporal has only lost touch with us, the next attempt will find the work recorded.
                runtime.detach(asyncio.create_task(_stop_if_terminated(runtime, step.turn, task)))
            runtime.detach(task)
            raise
        if task.cancelled():
            raise TurnCancelledError("The turn has ended.") if attempt is fresh else LeaseLost()
        return task.result()


def _start_or_adopt(runtime: Runtime, step: Step, fresh: Attempt) -> tuple[Attempt, asyncio.Task[Result]]:
    """Temporal retries the steps of a worker that is too busy to send heartbeats, often on that same worker.

    The earlier attempt is then still at work, or has failed unheard. A second run would only add load.
    """
    info, attempts = activity.info(), runtime.attempts
    key = (info.workflow_run_id, info.activity_id, step.id)
    if key not in attempts or _is_stopping(*attempts[key]):
        attempts[key] = fresh, asyncio.create_task(fresh.run())
        attempts[key][1].add_done_callback(partial(_forget_attempt, runtime, key))
    found: tuple[Attempt, asyncio.Task[Result]] = attempts[key]
    return found


def _is_stopping(attempt: Attempt, task: asyncio.Task[Result]) -> bool:
    return not task.done() and bool(task.cancelling() or attempt.lease.failure)


def _forget_attempt(runtime: Runtime, key: Hashable, task: asyncio.Task[Result]) -> None:
    def forget() -> None:
        if key in runtime.attempts and runtime.attempts[key][1] is task:
            del runtime.attempts[key]

    error = None if task.cancelled() else task.exception()
    if isinstance(error, SteadycrewError) and not isinstance(error, LeaseLost):
        # A failure has no record for a later attempt to find.
        asyncio.get_running_loop().call_later(_FAILURE_KEPT_SECONDS, forget)
    else:
        forget()


async def unless_cut_off(runtime: Runtime, work: Coroutine[Any, Any, T]) -> T:
    """For work that holds no lease, and that another worker can simply do again."""
    task = asyncio.create_task(work)
    try:
        await _wait_or_hand_over(runtime, task, lambda: False)
        return task.result()
    finally:
        task.cancel()


async def _wait_or_hand_over(runtime: Runtime, task: asyncio.Task[Any], begun: Callable[[], bool]) -> None:
    """Return when the task is done. Raises `Again` if this worker gives it up first."""
    # Temporal cancels no local activity when its worker stops, so the worker would keep the turn.
    drained = [runtime.drained] if activity.info().is_local else []
    cut_off = runtime.cut_off
    await asyncio.wait([task, cut_off, *drained], return_when=asyncio.FIRST_COMPLETED)
    if task.done():
        return
    if cut_off.done():
        # Redis may be away for every worker. Work that has begun goes on, to be recorded when it is back.
        if not begun():
            task.cancel()
        runtime.detach(task)
        raise Again(_CUT_OFF, _HAND_OVER_SECONDS)
    task.cancel()
    await asyncio.wait([task])
    if task.cancelled():
        raise Again("its worker stopped", _HAND_OVER_SECONDS)


def _must_stop(runtime: Runtime, step: Step, has_effects: bool) -> bool:
    if has_effects and activity.info().is_local:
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


async def _stop_if_terminated(runtime: Runtime, turn_id: str, task: asyncio.Task[Result]) -> None:
    if await runtime.workflows.why_not_running(turn_id) is not None:
        task.cancel()
