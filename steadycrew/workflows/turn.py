"""The turn workflow: queue for the session, run the plan, commit."""

from __future__ import annotations

import asyncio
import contextlib
from typing import Any

from pydantic import ValidationError
from temporalio import workflow
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError, FailureError

with workflow.unsafe.imports_passed_through():
    from steadycrew.core.base import Json, changed, jsonable
    from steadycrew.core.errors import UsageError
    from steadycrew.core.wire import protocol
    from steadycrew.core.wire.data import ErrorInfo
    from steadycrew.core.wire.plan import Outline
    from steadycrew.core.wire.protocol import (
        CommitRequest,
        CommitResult,
        Decision,
        Delivered,
        LookAgain,
        OpenRequest,
        OpenResult,
        Request,
    )
    from steadycrew.workflows import scheduling
    from steadycrew.workflows.driver import Driver, Mailbox
    from steadycrew.workflows.interpreter.interpreter import Interpreter
    from steadycrew.workflows.interpreter.state import State

_LONGEST_POLL_SECONDS = 30.0
_CANCEL_SECONDS = 2.0


@workflow.defn(name=protocol.WORKFLOW)
class TurnWorkflow:
    def __init__(self) -> None:
        self._mail = Mailbox()

    @workflow.run
    async def run(self, request: Any = None, carried: Any = None) -> Any:
        if workflow.info().parent is None:
            return await self._run(request, carried)
        try:
            return _for_parent(await self._run(request, carried))
        except ApplicationError as error:
            details = map(_for_parent, error.details)
            raise ApplicationError(error.message, *details, type=error.type, non_retryable=True) from None

    async def _run(self, request: Any, carried: Any) -> Json:
        # A cancel only sets a flag, so that no step of the turn is ever cut off halfway.
        turn = asyncio.create_task(self._turn(_parse_request(request), carried))
        while not turn.done():
            try:
                await workflow.wait_condition(turn.done)
            except asyncio.CancelledError:
                self._mail.cancelled = True
        return turn.result()

    async def _turn(self, request: Request, carried: Json | None) -> Json:
        """`carried` is what an earlier run of this workflow handed on through continue-as-new."""
        epoch = carried.get("epoch") if carried else request.epoch
        try:
            run = _carried_on(carried) if carried else await self._open(request)
        except FailureError as failure:
            return await self._commit(_unopened("failed", scheduling.error_of(failure)), epoch)
        if run is None:
            return await self._commit(_unopened("cancelled", scheduling.CANCELLED), epoch)
        await Driver(run, self._mail).drive()
        if not run.finished:
            carried = {"outline": run.outline.wire(), "state": run.state.packed(), "epoch": epoch}
            workflow.continue_as_new(args=[{}, carried])
        return await self._commit(run.commit_request(), epoch, is_quick=run.outline.quick_starts)

    async def _open(self, request: Request) -> Interpreter | None:
        """Wait for the session. Returns None if the turn is cancelled first."""
        info = workflow.info()
        crew = protocol.crew_of(info.task_queue)
        opening = OpenRequest(turn=info.workflow_id, crew=crew, request=request, run_id=info.run_id)
        poll_seconds = 1.0
        while True:
            self._mail.woken = False
            answer = await scheduling.start_local("open_turn", opening.wire(), "open the turn")
            opened = OpenResult.model_validate(answer)
            if opened.outline and opened.snapshot:
                return Interpreter.resume(opened.outline, opened.snapshot, workflow.time())
            if opened.outline:
                settings: Json = {"max_steps": request.max_steps, "summarize": opened.summarize}
                return Interpreter.begin(opened.outline, info.workflow_id, workflow.time(), **settings)
            workflow.set_current_details("**Queued** behind an earlier turn of the same session.")
            with contextlib.suppress(TimeoutError):
                await workflow.wait_condition(
                    lambda: self._mail.woken or self._mail.cancelled, timeout=poll_seconds
                )
            if self._mail.cancelled:
                return None
            if info.is_continue_as_new_suggested():
                workflow.continue_as_new(request.wire())
            poll_seconds = min(2 * poll_seconds, _LONGEST_POLL_SECONDS)

    async def _commit(self, commit: CommitRequest, epoch: int | None, *, is_quick: bool = False) -> Json:
        """A turn that `is_quick` may have run for seconds without a chance to hear of a cancel."""
        commit = changed(commit, epoch=epoch)
        try:
            committed = await _run_commit(
                changed(commit, yields_to_cancel=is_quick and not self._mail.cancelled)
            )
            if committed.has_yielded:
                with contextlib.suppress(TimeoutError):
                    await workflow.wait_condition(lambda: self._mail.cancelled, timeout=_CANCEL_SECONDS)
                if self._mail.cancelled:
                    commit = changed(
                        commit, status="cancelled", error=scheduling.CANCELLED, output=None, snapshot=None
                    )
                committed = await _run_commit(commit)
            if committed.unexported:
                await scheduling.start_regular("export_session", {"turn": commit.turn}, "save to your store")
        except FailureError as failure:
            error = commit.error or scheduling.error_of(failure)
            raise scheduling.failure_of(error, protocol.UNCOMMITTED) from None
        if committed.turn and committed.turn.error and committed.turn.error.details.get("rolled_back"):
            raise scheduling.failure_of(committed.turn.error)
        if is_quick and committed.turn and committed.turn.ended_at:
            # After a late cancel or signal, Temporal drops the task that committed, and Redis knows best.
            commit = changed(commit, status=committed.turn.status, error=committed.turn.error)
        if commit.status == "cancelled":
            raise asyncio.CancelledError
        if commit.error:
            raise scheduling.failure_of(commit.error)
        return committed.turn.wire() if committed.turn else {}

    # Untyped and variadic: a typed handler would wedge the workflow on a signal of the wrong shape.
    @workflow.signal(name=protocol.DECIDE)
    def decide(self, *args: Any) -> None:
        if len(args) == 1 and (decision := Decision.parsed(args[0])):
            self._mail.decisions.append(decision)
        else:
            workflow.logger.warning("Ignored a decide signal that is no {approval_id, decision} object")

    @workflow.signal(name=protocol.DELIVERED)
    def delivered(self, *args: Any) -> None:
        for argument in args[:1]:
            with contextlib.suppress(ValueError):
                sent = Delivered.model_validate(jsonable(argument))
                event = protocol.event_id(workflow.info().workflow_id, sent.key)
                self._mail.decisions.append(Decision(approval_id=event, decision="deliver"))

    @workflow.signal(name=protocol.WAKE)
    def wake(self, *args: Any) -> None:
        self._mail.woken = True
        for argument in args[:1]:
            with contextlib.suppress(ValidationError):
                self._mail.rechecks.append(LookAgain.model_validate(argument))


async def _run_commit(commit: CommitRequest) -> CommitResult:
    answer = await scheduling.start_local("commit_turn", commit.wire(), "commit the turn")
    return CommitResult.model_validate(answer)


def _for_parent(value: Any) -> RawValue:
    """The parent is the user's workflow, whose worker has none of our keys."""
    payload = workflow.payload_converter().to_payload(value)
    payload.metadata[protocol.FOR_PARENT] = b"1"
    return RawValue(payload)


def _carried_on(carried: Json) -> Interpreter:
    outline, state = Outline.model_validate(carried["outline"]), State.unpacked(carried["state"])
    return Interpreter(outline, state, workflow.time())


def _unopened(status: str, error: ErrorInfo) -> CommitRequest:
    return CommitRequest.model_validate(
        {"turn": workflow.info().workflow_id, "status": status, "error": error}
    )


def _parse_request(request: Any) -> Request:
    try:
        return Request.model_validate(jsonable({"message": request} if isinstance(request, str) else request))
    except ValueError as error:
        cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
        message = f'The input must be text, or an object such as {{"message": "Hello"}}: {cause}.'
        raise scheduling.failure_of(ErrorInfo.of(UsageError(message))) from None
