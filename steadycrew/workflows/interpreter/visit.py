"""A visit: one run of an agent or a team, with its time limit, its retries and the agent that it names next.

A visit runs `enter_agent`, then a child frame for the agent's own work, then `leave_agent`. The first and the
last are skipped for an agent with no middleware and no guardrails.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Literal

from steadycrew.core import limits
from steadycrew.core.base import changed, cut, stored_as
from steadycrew.core.errors import TurnTimeoutError
from steadycrew.core.wire.activities import ENTER_AGENT, LEAVE_AGENT
from steadycrew.core.wire.data import ErrorInfo
from steadycrew.core.wire.plan import END_OF_TURN, agent_of
from steadycrew.core.wire.results import EnterResult, LeaveResult, StepResult
from steadycrew.core.wire.step_ids import StepId
from steadycrew.core.wire.steps import LeaveStep, Step
from steadycrew.workflows.interpreter.frames import Call, Done, Frame, chain_through, with_reply

if TYPE_CHECKING:
    from steadycrew.workflows.interpreter.interpreter import Interpreter

# These end the turn, even where a stage has retries or a map collects errors.
FATAL = frozenset(
    {
        "StateLostError",
        "WorkerLostError",
        "BudgetExceededError",
        "TurnCancelledError",
        "InternalError",
        "OldWorkerError",
    }
)


class Visit(Frame):
    kind: Literal["visit"]
    # In a pipeline: the stage's name and settings. `retries` counts down.
    name: str = ""
    timeout: float | None = None
    deadline: float | None = None
    retries: int = 0
    retry_delay: float = 0.0
    # How often the work has been passed on through `next_agent`.
    hops: int = 0
    # `enter_agent` has run and `leave_agent` hasn't, so middleware must be told if the visit fails.
    must_leave: Annotated[bool, stored_as("entered")] = False
    # Keeps `Done.direct` while `leave_agent` runs.
    direct: bool = False

    @property
    def agent(self) -> str:
        return agent_of(self.assignment.node)

    def start(self, run: Interpreter) -> None:
        self.start_clock(run.now)
        run.publish("step_started", self.path, agent=self.agent, name=self.name or self.agent)
        has_crew_guardrails = self.assignment.root and run.outline.has_guardrails
        if has_crew_guardrails or run.outline.nodes[self.assignment.node].has_entry_and_exit_steps:
            step = Step(id=self.path.entry_step, assignment=self.assignment)
            run.call(self, ENTER_AGENT, step, f"{self.agent}: enter")
        else:
            self._start_body(run)

    def start_clock(self, now: float) -> None:
        self.deadline = now + self.timeout if self.timeout else None

    def timeout_error(self) -> ErrorInfo:
        message = (
            f'Step "{self.name or self.agent}" took over {self.timeout:g} s. Raise its'
            " member_timeout, which counts waits too."
        )
        return ErrorInfo.of(TurnTimeoutError(message))

    def _start_body(self, run: Interpreter) -> None:
        node = run.outline.nodes[self.assignment.node]
        withheld = self.assignment.withheld or node.guards_output
        assignment = self.assignment_with(withheld=withheld, visible=self.assignment.visible and not withheld)
        run.spawn(self, node.kind, path=self.path.body, assignment=assignment)

    def on_result(self, run: Interpreter, call: Call, result: StepResult) -> None:
        match result:
            case EnterResult():
                self._entered(run, call.id, source=result.ref or self.assignment.source)
            case LeaveResult():
                reply = result.ref or call.id
                self._end(run, Done(ref=reply, direct=self.direct, next_agent=result.next_agent))

    def _entered(self, run: Interpreter, entry_record: StepId, source: StepId) -> None:
        self.must_leave = True
        # What a guardrail took out of the user's message, the agents further down don't see either.
        message = source if self.assignment.source == self.assignment.message else self.assignment.message
        self.assignment = self.assignment_with(entry_record=entry_record, source=source, message=message)
        self._start_body(run)

    def on_child(self, run: Interpreter, tag: str, done: Done) -> None:
        if not self.must_leave:
            self._end(run, done)
            return
        self.must_leave, self.direct = False, done.direct
        step = LeaveStep(
            id=self.path.exit_step,
            assignment=self.assignment,
            reply=done.ref,
            next_agent=done.next_agent,
            spend=self.spend,
        )
        run.call(self, LEAVE_AGENT, step, f"{self.agent}: leave")

    def _end(self, run: Interpreter, done: Done) -> None:
        run.publish("step_finished", self.path, agent=self.agent, name=self.name or self.agent)
        direct = done.direct or run.outline.nodes[self.assignment.node].return_direct
        if done.next_agent is None or done.next_agent == END_OF_TURN or done.ref is None:
            run.finish(self, Done(ref=done.ref, direct=direct or done.next_agent == END_OF_TURN))
        else:
            self._hand_on(run, done.next_agent, done.ref)

    def _hand_on(self, run: Interpreter, target: str, reply: StepId) -> None:
        """Replace this visit with one to `target`, which takes this agent's reply as its input."""
        own = self.assignment
        assignment = self.assignment_with(
            node=target,
            chain=chain_through(own.chain, self.agent),
            source=reply,
            earlier=with_reply(own.earlier, reply),
            entry_record=None,
            may_run_concurrently=own.may_run_concurrently or own.has_parallel_siblings,
        )
        path = self.path.handed_on(self.hops, target)
        run.publish("handoff", path, agent=self.agent, to_agent=target)
        run.replace(
            self, changed(self, path=path, assignment=assignment, hops=self.hops + 1, name="", direct=False)
        )

    def rescue(self, run: Interpreter, below: Frame | None, failed: list[Call], error: ErrorInfo) -> bool:
        if not self.retries or error.type in FATAL | {"StepLimitError"}:
            return False
        self.retries -= 1
        self.start_clock(run.now + self.retry_delay)
        run.publish(
            "retry",
            self.path,
            key=f"{self.retries}/{run.state.epoch}",
            agent=self.agent,
            reason=_brief(error).message,
            delay_seconds=self.retry_delay,
        )
        for call in failed:
            run.reissue(call, self.retry_delay)
        return True

    def abandon(self, run: Interpreter, error: ErrorInfo) -> None:
        """Let the middleware that saw the agent start see it fail."""
        if not self.must_leave:
            return
        bystander = run.failed_visit != self.path
        step = LeaveStep(
            id=self.path.error_step(run.state.epoch),
            assignment=self.assignment,
            spend=self.spend,
            error=_brief(error) if bystander and self.assignment.in_map else error,
            bystander=bystander,
        )
        run.call(None, LEAVE_AGENT, step, f"{self.agent}: on_error")


def _brief(error: ErrorInfo) -> ErrorInfo:
    """Every item of a wide map may send an error at once, and all of them must fit in one request."""
    return error.model_copy(update={"message": cut(error.message, limits.PREVIEW_CHARS), "details": {}})
