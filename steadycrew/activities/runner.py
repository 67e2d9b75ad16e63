"""Running an attempt for an activity: waiting for it, cancelling it, and handing it over.

An attempt runs in a task of its own, so that it can outlive its activity. A later activity then takes it up.
"""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from functools import partial
from typing import Any, TypeVar

from temporalio import activity
from temporalio.exceptions import ApplicationError

from steadycrew.activities.attempts import Attempt, Work
from steadycrew.activities.failures import HAND_OVER_SECONDS, giving_up_after, typed_failures
from steadycrew.activities.liveness import Progress
from steadycrew.activities.postponing import RetryLater
from steadycrew.activities.runtime import Runtime
from steadycrew.core import limits
from steadycrew.core.base import Json, cut
from steadycrew.core.errors import TurnCancelledError, WrongKeyError
from steadycrew.core.wire.protocol import crew_of
from steadycrew.core.wire.results import Postponed, StepResult, Unfinished
from steadycrew.core.wire.steps import ModelStep, Step
from steadycrew.store.turn.leases import LeaseLost, request_stop

T = TypeVar("T")
_Task = asyncio.Task[StepResult | Postponed]

# A quick start lasts this long. Until it ends, the Temporal UI shows nothing and signals have to wait.
_QUICK_SECONDS = 0.5
_ANNOUNCE_SECONDS = 2.0
_WITHOUT_REDIS = "its worker can't reach Redis"


async def run_step(runtime: Runtime, step: Step, work: Work, *, has_effects: bool) -> Json:
    """`has_effects` means that the step may act outside Redis, through a model or users' code."""
    if not activity.info().is_local:
        return (await _run_to_end(runtime, step, work, has_effects)).wire()
    try:
        run = _start_quickly if step.is_quick_start else _run_to_end
        result = (await run(runtime, step, work, has_effects)).wire()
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


async def _start_quickly(
    runtime: Runtime, step: Step, work: Work, has_effects: bool
) -> StepResult | Postponed | Unfinished:
    """Give the step half a second in this local activity. Whatever is left falls to a regular one."""
    attempt = Attempt(runtime, step, work, step.receipts, has_effects=has_effects)
    capacity, crew = runtime.capacity, _crew()
    if capacity.is_draining or not capacity.take_place(crew, attempt):
        return Unfinished(goes_on="in the task queue, since this worker has no room")
    task = _start(runtime, attempt.lease.holder, attempt)
    task.add_done_callback(lambda _: capacity.free_place(crew, attempt))
    await asyncio.wait([task], timeout=_QUICK_SECONDS)
    with typed_failures(lambda: attempt.lease.receipt):
        if task.cancelled():
            raise _cancelled()
        if task.done() and not isinstance(task.exception(), RetryLater | LeaseLost | WrongKeyError):
            return task.result()
    attempt.lease.untold_tool_calls = 0
    return Unfinished(
        goes_on="as a regular activity", attempt=attempt.lease.holder, receipt=attempt.lease.receipt
    )


async def _run_to_end(runtime: Runtime, step: Step, work: Work, has_effects: bool) -> StepResult | Postponed:
    info = activity.info()
    earlier = [str(receipt) for receipt in info.heartbeat_details]
    key = (info.workflow_run_id, info.activity_id, step.id)
    if adopted := _under_way(runtime, step.follows) or _under_way(runtime, key):
        attempt, task = adopted
        runtime.capacity.free_place(_crew(), attempt)  # This activity has one.
    else:
        attempt = Attempt(runtime, step, work, [*step.receipts, *earlier], has_effects=has_effects)
        task = _start(runtime, key, attempt)
    lease = attempt.lease

    def progress() -> Progress:
        return Progress(lease.receipt or lease.awaited_receipt or "".join(earlier), lease.untold_tool_calls)

    with typed_failures(lambda: lease.receipt), runtime.liveness.watching_activity(progress):
        try:
            await _wait_or_hand_over(runtime, task, lambda: attempt.is_working)
        except asyncio.CancelledError:
            if attempt.is_stopped or _cancel_is_meant(has_effects):
                attempt.stop(task)
                await asyncio.wait([task])
            else:
                # If Temporal has only lost touch with us, the next attempt will find the work recorded.
                runtime.background.start(_stop_if_terminated(runtime, step, task))
            raise
        if task.cancelled() and adopted and not attempt.is_stopped:
            raise LeaseLost
        if task.cancelled():
            raise _cancelled()
        return task.result()


def _crew() -> str:
    return crew_of(activity.info().task_queue)


def _cancelled() -> TurnCancelledError:
    return TurnCancelledError("The step was cancelled.")


def _start(runtime: Runtime, key: Hashable, attempt: Attempt) -> _Task:
    task = runtime.background.start(attempt.run())
    runtime.attempts[key] = attempt, task
    task.add_done_callback(partial(_forget, runtime, key))
    if isinstance(attempt.step, ModelStep):
        task.add_done_callback(partial(_note_model_speed, runtime, _crew(), time.monotonic()))
    return task


def _forget(runtime: Runtime, key: Hashable, task: _Task) -> None:
    if key in runtime.attempts and runtime.attempts[key][1] is task:
        del runtime.attempts[key]


def _note_model_speed(runtime: Runtime, crew: str, began: float, _: _Task) -> None:
    runtime.has_slow_model[crew] = time.monotonic() - began > _QUICK_SECONDS


def _under_way(runtime: Runtime, key: Hashable) -> tuple[Attempt, _Task] | None:
    """An attempt that this worker still has: a quick start's, or one that Temporal has lost touch with."""
    if key not in runtime.attempts:
        return None
    attempt, task = runtime.attempts[key]
    # One that the workflow has stopped is still taken up, so that the turn waits for it to end.
    is_lost = attempt.lease.failure or (task.cancelling() and not attempt.is_stopped)
    return None if is_lost else (attempt, task)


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
        raise RetryLater(_WITHOUT_REDIS, HAND_OVER_SECONDS)
    task.cancel()
    await asyncio.wait([task])
    if task.cancelled():
        raise RetryLater("its worker stopped", HAND_OVER_SECONDS)


def _cancel_is_meant(has_effects: bool) -> bool:
    """Temporal also cancels an activity that it has lost touch with, and a local one in an eviction."""
    if has_effects and activity.info().is_local:
        return False
    details = activity.cancellation_details()
    return bool(details and (details.cancel_requested or details.worker_shutdown))


def cancel_announcer(runtime: Runtime) -> Callable[[Json], Awaitable[None]]:
    """The local activity with which a workflow stops a step.

    Temporal's own cancel would wait for the next heartbeat, and can't reach an attempt that has outlived its
    activity. This stops the attempt at once if it is here, and through Redis if it is on another worker.
    """

    @activity.defn
    async def announce_cancel(request: Json) -> None:
        step = Step.model_validate(request)
        for attempt, task in runtime.attempts.values():
            if (attempt.step.turn, attempt.step.id, attempt.step.epoch) == (step.turn, step.id, step.epoch):
                attempt.stop(task)
        await _request_stop(runtime, step)

    return announce_cancel


async def _stop_if_terminated(runtime: Runtime, step: Step, task: _Task) -> None:
    if await runtime.workflows.why_not_running(step.turn) is not None:
        task.cancel()
        await _request_stop(runtime, step)  # The task may only have been waiting for another worker's.


async def _request_stop(runtime: Runtime, step: Step) -> None:
    async with giving_up_after(_ANNOUNCE_SECONDS):
        await request_stop(runtime.store.connection, step.turn, step.id, step.epoch)
