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
from steadycrew.activities.postponing import RetryLater
from steadycrew.activities.runtime import Runtime
from steadycrew.core import limits
from steadycrew.core.base import Json, cut, jsonable
from steadycrew.core.errors import InternalError, SteadycrewError, TurnCancelledError, WrongKeyError
from steadycrew.core.secrets import describe, redact
from steadycrew.core.wire.data import ErrorInfo
from steadycrew.core.wire.results import Postponed, StepResult
from steadycrew.core.wire.steps import Step
from steadycrew.store.turn.leases import LeaseLost

log = structlog.get_logger("steadycrew")
T = TypeVar("T")
_Task = asyncio.Task[StepResult | Postponed]

_BEAT_SECONDS = 1.0
# Longer than a local activity waits in place to be retried, so the next attempt can go to another worker.
_HAND_OVER_SECONDS = 1.5
_FAILURE_KEPT_SECONDS = 60
_WITHOUT_REDIS = "its worker can't reach Redis"


def _no_receipt() -> str:
    return ""


@contextlib.contextmanager
def typed_failures(receipt: Callable[[], str] = _no_receipt) -> Iterator[None]:
    """Turn any exception into a Temporal failure: one to retry, or a final one that holds an `ErrorInfo`.

    `receipt` gives the attempt's receipt so far, which goes along with a final failure.
    No cause is chained on, since Temporal would copy its text, secrets and all, into the history.
    """
    try:
        yield
    except RetryLater as again:
        raise _retry(again.reason, again.seconds) from None
    except LeaseLost:
        raise _retry("another attempt took the step over", 0.2) from None
    except WrongKeyError as error:  # The fault is this worker's, and another may have the key.
        raise _retry(error.message, _HAND_OVER_SECONDS) from None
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
def heartbeats(receipt: Callable[[], str] = _no_receipt) -> Iterator[None]:
    """Send heartbeats, each with the attempt's receipt so far.

    If this attempt fails or its worker dies, Temporal hands the last heartbeat to the next attempt. That one
    can then tell whether Redis has lost what this one wrote, such as the mark that a call was started.
    """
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
    except RetryLater:
        if receipt():
            beat()
        raise
    finally:
        beating.cancel()


async def run_step(runtime: Runtime, step: Step, work: Work, *, has_effects: bool) -> Json:
    """`has_effects` means that the step may act outside Redis, through a model or users' code."""
    if not activity.info().is_local:
        return (await _run_step(runtime, step, work, has_effects)).wire()
    try:
        result = (await _run_step(runtime, step, work, has_effects)).wire()
    except ApplicationError as failure:
        await runtime.pacer.admit(step.turn, len(json.dumps([failure.message, failure.details])))
        raise
    size = len(json.dumps(result))
    if "text" in result and runtime.pacer.delay(step.turn, size) > 0:
        # The text is only for show, so it is cut rather than waited for.
        result["text"] = cut(result["text"], limits.PREVIEW_CHARS)
        size = len(json.dumps(result))
    await runtime.pacer.admit(step.turn, size)
    return result


async def _run_step(runtime: Runtime, step: Step, work: Work, has_effects: bool) -> StepResult | Postponed:
    # The attempt runs in a task of its own, so that it can outlive this activity.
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
                runtime.background.start(_stop_if_terminated(runtime, step.turn, task))
            runtime.background.keep(task)
            raise
        if task.cancelled():
            raise TurnCancelledError("The turn has ended.") if attempt is fresh else LeaseLost()
        return task.result()


def _start_or_adopt(runtime: Runtime, step: Step, fresh: Attempt) -> tuple[Attempt, _Task]:
    """Start the `fresh` attempt, unless this worker still has an earlier one of the same activity.

    When a worker is too busy to send heartbeats, Temporal retries its steps, often on that same worker. The
    earlier attempt is then still running, or has failed without Temporal hearing of it. Its outcome is used.
    """
    info, attempts = activity.info(), runtime.attempts
    key = (info.workflow_run_id, info.activity_id, step.id)
    if key not in attempts or _is_stopping(*attempts[key]):
        attempts[key] = fresh, asyncio.create_task(fresh.run())
        attempts[key][1].add_done_callback(partial(_forget_attempt, runtime, key))
    found: tuple[Attempt, _Task] = attempts[key]
    return found


def _is_stopping(attempt: Attempt, task: _Task) -> bool:
    return not task.done() and bool(task.cancelling() or attempt.lease.failure)


def _forget_attempt(runtime: Runtime, key: Hashable, task: _Task) -> None:
    def forget() -> None:
        if key in runtime.attempts and runtime.attempts[key][1] is task:
            del runtime.attempts[key]

    error = None if task.cancelled() else task.exception()
    if isinstance(error, SteadycrewError) and not isinstance(error, LeaseLost):
        # A failure leaves no record, so it is kept a while for a later attempt to adopt.
        asyncio.get_running_loop().call_later(_FAILURE_KEPT_SECONDS, forget)
    else:
        forget()


async def run_or_hand_over(runtime: Runtime, work: Coroutine[Any, Any, T]) -> T:
    """Run work that holds no lease. If this worker loses Redis or stops, another does it again."""
    task = asyncio.create_task(work)
    try:
        await _wait_or_hand_over(runtime, task, lambda: False)
        return task.result()
    finally:
        task.cancel()


async def _wait_or_hand_over(runtime: Runtime, task: asyncio.Task[Any], begun: Callable[[], bool]) -> None:
    """Return when the task is done. Raises `RetryLater` if this worker gives it up first."""
    # Temporal cancels no local activity when its worker stops, so the worker would keep the turn.
    drained = [runtime.drained] if activity.info().is_local else []
    without_redis = runtime.without_redis
    await asyncio.wait([task, without_redis, *drained], return_when=asyncio.FIRST_COMPLETED)
    if task.done():
        return
    if without_redis.done():
        # Redis may be away for every worker. Work that has begun goes on, to be recorded when it is back.
        if not begun():
            task.cancel()
        runtime.background.keep(task)
        raise RetryLater(_WITHOUT_REDIS, _HAND_OVER_SECONDS)
    task.cancel()
    await asyncio.wait([task])
    if task.cancelled():
        raise RetryLater("its worker stopped", _HAND_OVER_SECONDS)


def _must_stop(runtime: Runtime, step: Step, has_effects: bool) -> bool:
    """Whether a cancel of the activity is meant. Temporal also cancels one that it has lost touch with."""
    if has_effects and activity.info().is_local:
        return runtime.cancel_was_announced(step.turn, step.id)
    details = activity.cancellation_details()
    return bool(details and (details.cancel_requested or details.worker_shutdown))


def cancel_announcer(runtime: Runtime) -> Callable[[Json], Awaitable[None]]:
    """The activity with which a workflow says that it is about to cancel a local activity on purpose.

    A local activity is also cancelled when an outage evicts its workflow, and it can't tell the two apart.
    This one is local too, so it runs on the same worker.
    """

    @activity.defn
    async def announce_cancel(request: Json) -> None:
        runtime.announce_cancel(request["turn"], request["step"])

    return announce_cancel


async def _stop_if_terminated(runtime: Runtime, turn_id: str, task: _Task) -> None:
    if await runtime.workflows.why_not_running(turn_id) is not None:
        task.cancel()
