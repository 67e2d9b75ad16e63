"""One run of an agent or a team: its hooks, its time limit, its retries, and the agent that it names next."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from steadycrew.core import limits
from steadycrew.core.base import cut
from steadycrew.core.wire.data import ErrorInfo
from steadycrew.core.wire.plan import END_OF_TURN, agent_of
from steadycrew.core.wire.protocol import GraphStep, LeaveStep, Result, Step
from steadycrew.workflows.interpreter.frames import Call, Done, Frame, extended

if TYPE_CHECKING:
    from steadycrew.workflows.interpreter.interpreter import Interpreter

# No second try of a step, and no other item of a map, gets past these.
FATAL = frozenset(
    {"StateLostError", "WorkerLostError", "BudgetExceededError", "TurnCancelledError", "InternalError"}
)
_REPLIES_KEPT = 8


class Visit(Frame):
    kind: Literal["visit"]
    name: str = ""
    timeout: float | None = None
    deadline: float | None = None
    retries: int = 0
    retry_delay: float = 0.0
    hops: int = 0
    entered: bool = False
    direct: bool = False

    @property
    def agent(self) -> str:
        return agent_of(self.assignment.node)

    def start(self, run: Interpreter) -> None:
        self.start_clock(run.now)
        run.note("step_started", self.path, agent=self.agent, name=self.name or self.agent)
        if run.outline.nodes[self.assignment.node].has_entry_and_exit_steps or (
            self.assignment.root and run.outline.has_guardrails
        ):
            step = Step(id=f"{self.path}/0", assignment=self.assignment)
            run.call(self, "enter_agent", step, f"{self.agent}: enter")
        else:
            self._start_body(run)

    def start_clock(self, now: float) -> None:
        self.deadline = now + self.timeout if self.timeout else None

    def _start_body(self, run: Interpreter) -> None:
        node = run.outline.nodes[self.assignment.node]
        muted = self.assignment.muted or node.guards_output
        assignment = self.seeing(muted=muted, visible=self.assignment.visible and not muted)
        run.spawn(self, node.kind, path=f"{self.path}/", assignment=assignment)

    def on_result(self, run: Interpreter, call: Call, result: Result) -> None:
        if call.activity == "leave_agent":
            self._leave(
                run, Done(ref=result.ref or call.id, direct=self.direct, next_agent=result.next_agent)
            )
            return
        self.entered = True
        source = result.ref or self.assignment.source
        # What a guardrail took out of the user's message, the agents further down don't see either.
        message = source if self.assignment.source == self.assignment.message else self.assignment.message
        self.assignment = self.seeing(entered=call.id, source=source, message=message)
        self._start_body(run)

    def on_child(self, run: Interpreter, tag: str, done: Done) -> None:
        if not self.entered:
            self._leave(run, done)
            return
        self.entered, self.direct = False, done.direct
        step = LeaveStep(
            id=f"{self.path}/leave",
            assignment=self.assignment,
            reply=done.ref,
            next_agent=done.next_agent,
            spend=self.spend,
        )
        run.call(self, "leave_agent", step, f"{self.agent}: leave")

    def _leave(self, run: Interpreter, done: Done) -> None:
        run.note("step_finished", self.path, agent=self.agent, name=self.name or self.agent)
        direct = done.direct or run.outline.nodes[self.assignment.node].return_direct
        if done.next_agent in (None, END_OF_TURN) or done.ref is None:
            run.finish(self, Done(ref=done.ref, direct=direct or done.next_agent == END_OF_TURN))
        else:
            self._hop(run, str(done.next_agent), done.ref)

    def _hop(self, run: Interpreter, target: str, reply: str) -> None:
        """Become a visit to `target`. Paths stay short, however long two agents pass the work about."""
        origin = self.path.rpartition("~")[0] if self.hops else self.path
        assignment = self.seeing(
            node=target,
            chain=extended(self.assignment.chain, self.agent),
            source=reply,
            earlier=with_reply(self.assignment.earlier, reply),
            entered=None,
            scratch=self.assignment.scratch or self.assignment.crowded,
        )
        path = f"{origin}~{self.hops + 1}-{target}"
        run.note("handoff", path, agent=self.agent, to_agent=target)
        changes = {"path": path, "assignment": assignment, "hops": self.hops + 1, "name": "", "direct": False}
        run.replace(self, self.model_copy(update=changes))

    def rescue(self, run: Interpreter, below: Frame | None, failed: list[Call], error: ErrorInfo) -> bool:
        if not self.retries or error.type in FATAL | {"StepLimitError"}:
            return False
        self.retries -= 1
        self.start_clock(run.now + self.retry_delay)
        fields = {"agent": self.agent, "reason": _brief(error).message, "delay_seconds": self.retry_delay}
        run.note("retry", self.path, suffix=f"{self.retries}/{run.state.epoch}", **fields)
        for call in failed:
            run.reissue(call, self.retry_delay)
        return True

    def abandon(self, run: Interpreter, error: ErrorInfo) -> None:
        """Let the middleware that saw the agent start see it fail."""
        if self.entered:
            step = LeaveStep(
                id=f"{self.path}/error.{run.state.epoch}",
                assignment=self.assignment,
                spend=self.spend,
                error=error if run.culprit == self.path or not self.assignment.in_map else _brief(error),
                bystander=run.culprit != self.path,
            )
            run.call(None, "leave_agent", step, f"{self.agent}: on_error")


class GraphRun(Frame):
    """Steps a LangGraph graph, or a custom agent, until it ends."""

    kind: Literal["graph"]
    number: int = 0

    def start(self, run: Interpreter) -> None:
        self._step(run, run.outline.nodes[self.assignment.node].first_nodes)

    def _step(self, run: Interpreter, nodes: str) -> None:
        self.number += 1
        step = GraphStep(
            id=f"{self.path}{self.number}",
            assignment=self.assignment,
            frame=self.path,
            number=self.number,
            spend=self.spend,
        )
        run.call(self, "step_graph", step, f"{agent_of(self.assignment.node)}: {nodes}", counts=True)

    def on_result(self, run: Interpreter, call: Call, result: Result) -> None:
        if result.end:
            run.finish(self, Done(ref=result.ref, next_agent=result.next_agent))
        else:
            self._step(run, result.next_nodes)


def _brief(error: ErrorInfo) -> ErrorInfo:
    """For what each item of a wide map may send at once, all of which has to fit in one request."""
    return error.model_copy(update={"message": cut(error.message, limits.PREVIEW_CHARS), "details": {}})


def with_reply(earlier: list[str], reply: str) -> list[str]:
    return [*earlier, reply][-_REPLIES_KEPT:]
