"""One attempt at one step: taking the step's lease, keeping it during the work, and giving it back."""

from __future__ import annotations

import asyncio
import contextlib
import random
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from typing import Any

import structlog
from temporalio import activity

from steadycrew.activities.agents.first_reads import first_reads
from steadycrew.activities.calls.budget import settle
from steadycrew.activities.context import StepContext
from steadycrew.activities.failures import giving_up_after
from steadycrew.activities.forked import as_forked
from steadycrew.activities.langgraph.recording.nested import governing_nested_calls
from steadycrew.activities.postponing import (
    RetryElsewhere,
    RetryLater,
    WorkflowWait,
)
from steadycrew.activities.runtime import Runtime
from steadycrew.activities.setbacks import setback_of, sharing_setbacks
from steadycrew.activities.worker_fit import belongs_elsewhere
from steadycrew.core import limits
from steadycrew.core.base import cut, digest
from steadycrew.core.display import preview
from steadycrew.core.errors import SteadycrewError, TurnCancelledError, WorkerLostError
from steadycrew.core.wire.records import Record
from steadycrew.core.wire.results import Postponed, StepResult
from steadycrew.core.wire.steps import CallStep, Step
from steadycrew.store.connection import low_priority_after_outage
from steadycrew.store.deputy.cover import BUSY_SECONDS, Cover
from steadycrew.store.turn.events import Emission
from steadycrew.store.turn.head import Head
from steadycrew.store.turn.journal import fact_field
from steadycrew.store.turn.leases import LEASE_SECONDS, STOPPED, Granted, Lease, LeaseLost
from steadycrew.store.turn.read_ahead import Wanted

# A step's own work. It saves and returns its record. A step that keeps no record returns its result.
Work = Callable[[StepContext[Any]], Awaitable[Record | StepResult]]

_RENEW_SECONDS = 1.0
# A step has a "loss" each time that its lease runs out, which means that its worker died or froze.
MOST_LOSSES = 5
# When a worker dies, all of its steps get a loss, though at most one of them killed it. To find that one
# without failing the others, the more losses a step has, the fewer like it may run on one worker at once.
# Before the loss that would fail it, it runs alone.
_AT_ONCE_BY_LOSSES = {2: 32, 3: 6, 4: 1}


class Attempt:
    """Runs a step's work under the step's lease, unless the step has a record already."""

    def __init__(
        self, runtime: Runtime, step: Step, work: Work, receipts: Sequence[str], *, has_effects: bool
    ) -> None:
        self.step = step
        self.lease = Lease(step.turn, step.id, step.epoch)
        self.is_working = False
        self.is_stopped = False
        self._runtime = runtime
        self._work = work
        self._receipts = receipts
        self._has_effects = has_effects

    def stop(self, task: asyncio.Task[Any]) -> None:
        """Cancel the attempt's task, once. A second cancel would cut short its wait for a tool's thread."""
        if not self.is_stopped:
            self.is_stopped = True
            task.cancel()

    async def run(self) -> StepResult | Postponed:
        try:
            result = await self._run()
        except (Exception, asyncio.CancelledError):
            if self.lease.failure is None:
                raise
        # A lost lease comes first. Any other error followed from it, and users' code may have caught it.
        if self.lease.failure:
            raise self.lease.failure
        return result.model_copy(update={"receipt": self.lease.receipt})

    async def _run(self) -> StepResult | Postponed:
        runtime, step = self._runtime, self.step
        granted = await self._take_lease()
        head = Head.parse(granted.head)
        if head.ended and not granted.record:
            raise TurnCancelledError("The turn has ended.")
        try:
            plan = await runtime.store.crews.plan(head.ticket.crew, head.plan or "")
            context = StepContext(runtime, step, head, plan, runtime.crew(head.ticket.crew), self.lease)
            if granted.record:  # An earlier attempt did the work, and may have died before it paid for it.
                await settle(context, step.id, granted.record)
                return _result_of(granted.record)
            if step.is_quick_start and head.is_being_cancelled:
                raise LeaseLost  # That ends the run of local activities, which is holding the cancel back.
            with self._renewing(granted.losses):
                async with sharing_setbacks(context) if self._has_effects else contextlib.nullcontext():
                    outcome = await self._outcome(context, granted.losses)
        except BaseException as error:
            if not granted.record:
                await self._let_go(forget_losses=isinstance(error, WorkerLostError))
            raise
        if isinstance(outcome, Record):
            return _result_of(outcome)
        has_run = not (isinstance(outcome, Postponed) and outcome.elsewhere)
        await self.lease.release(runtime.store.connection, forget_losses=has_run)
        return outcome

    async def _take_lease(self) -> Granted:
        """Wait until no other attempt holds the step.

        During an outage of Redis every lease runs out, even that of an attempt which is alive and in the
        middle of a call. So when Redis is back, an attempt that finds another's lease lets it renew first.
        """
        carried = [Emission(one.key, one.event) for one in self.step.carried_events]
        redis, (fields, slots) = self._runtime.store.connection, first_reads(self.step)
        wanted = Wanted([*fields, fact_field(setback_of(self.step))], slots)
        take = partial(self.lease.take, redis, self._receipts, carried, wanted)
        if granted := await take(takes_over=False):
            return granted
        with low_priority_after_outage() if self._has_effects else contextlib.nullcontext():
            while not (granted := await take()):
                if self.step.is_quick_start:  # The regular activity that follows will do the waiting.
                    raise LeaseLost
                await asyncio.sleep(0.2)
        return granted

    async def _let_go(self, *, forget_losses: bool) -> None:
        # If Redis is down, give up: the lease runs out by itself, and a cancel shouldn't wait for this.
        async with giving_up_after(LEASE_SECONDS):
            await self.lease.abandon(self._runtime.store.connection, forget_losses=forget_losses)

    async def _outcome(self, context: StepContext[Step], losses: int) -> Record | StepResult | Postponed:
        try:
            return await self._work_if_fit(context, losses)
        except WorkflowWait as wait:
            return wait.result
        except RetryElsewhere:
            if activity.info().is_local:  # Its retry would come back to this same worker.
                return Postponed(elsewhere=True)
            raise

    async def _work_if_fit(self, context: StepContext[Step], losses: int) -> Record | StepResult:
        pinned, own = context.plan, context.crew.plan
        may_lack_code = self._has_effects and pinned.version != own.version
        if may_lack_code and await belongs_elsewhere(context.store, context.step, pinned, own):
            raise RetryElsewhere(f"it needs a worker with version {pinned.version} of the crew")
        if losses >= MOST_LOSSES:
            raise await _lost_too_often(context, losses)
        running = self._runtime.steps_by_losses
        if losses in _AT_ONCE_BY_LOSSES and running[losses] >= _AT_ONCE_BY_LOSSES[losses]:
            raise RetryLater(f"it has lost {losses} workers, and waits to run apart", random.uniform(0.5, 2))
        if context.ticket.fork:
            context = await as_forked(context, context.ticket.fork)
        _bind_log_fields(context)
        self.is_working = True
        running[losses] += 1
        try:
            with governing_nested_calls(context):
                return await self._work(context)
        finally:
            running[losses] -= 1

    @contextlib.contextmanager
    def _renewing(self, losses: int) -> Iterator[None]:
        working = asyncio.current_task()
        assert working is not None
        # A step that keeps its worker busy for too long gets longer on the next one.
        cover = self.lease.cover(self._runtime.store.connection, (1 + losses) * BUSY_SECONDS)
        renewing = asyncio.create_task(self._renew_or_stop(working, cover))
        renewing.add_done_callback(lambda _: cover.end())
        try:
            yield
        finally:
            renewing.cancel()

    async def _renew_or_stop(self, working: asyncio.Task[Any], cover: Cover) -> None:
        """Renew the lease every second. Cancel the work once it is unwanted, or the lease is lost."""
        with contextlib.suppress(SteadycrewError):
            while self.lease.failure is None:
                await asyncio.sleep(_RENEW_SECONDS)
                cover.touch()
                status = await self.lease.renew(self._runtime.store.connection)
                if status == STOPPED:
                    self.stop(working)
                elif status != "running":
                    break
        working.cancel()


async def _lost_too_often(context: StepContext[Step], losses: int) -> WorkerLostError:
    step, subject = context.step, f'Step "{context.step.id}"'
    if isinstance(step, CallStep):
        subject = (
            f"The call of {(await context.journal.model_reply(step.reply)).result.calls[step.index].name}"
        )
    return WorkerLostError(
        f"{subject} lost its worker {losses} times, and is not tried again. Its code probably crashes the"
        " process, uses up its memory or blocks its event loop. The workers' logs and exit codes say which."
        " Mend that, then retry the turn.",
        step=step.id,
    )


def _result_of(record: Record) -> StepResult:
    shown = record.result.text or ("" if record.details.withheld else preview(record.text))
    # Many items of a map can end together, and their whole texts wouldn't fit in one request to Temporal.
    text = cut(shown, limits.PREVIEW_CHARS) if record.in_map else shown
    return record.result.model_copy(update={"text": text})


def _bind_log_fields(context: StepContext[Step]) -> None:
    fields = context.correlation() | {"step": context.step.id}
    if context.runtime.redact_pii:
        fields |= {
            name: digest(fields[name], length=12) for name in ("session_id", "user_id") if fields[name]
        }
    structlog.contextvars.bind_contextvars(**fields)
