"""The model-and-tools loop. `llm` agents, supervisors and the session manager all run as this one.

Each pass calls the model, then makes all the calls in its reply at once: tools, knowledge loads, and
transfers to other agents. When they have all ended, the next pass begins.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Literal

from steadycrew.core.base import stored_as
from steadycrew.core.wire.activities import CALL_MODEL, CALL_TOOL, COLLECT_VALUES, LOAD_KNOWLEDGE
from steadycrew.core.wire.plan import agent_of
from steadycrew.core.wire.results import (
    CollectResult,
    KnowledgeResult,
    ModelResult,
    PlannedCall,
    StepResult,
    ToolResult,
)
from steadycrew.core.wire.step_ids import StepId
from steadycrew.core.wire.steps import Assignment, CallStep, ModelStep, PipelineStep
from steadycrew.workflows.interpreter.frames import ASKS_FIRST, Call, Done, Frame, with_reply

if TYPE_CHECKING:
    from steadycrew.workflows.interpreter.interpreter import Interpreter


class Loop(Frame):
    kind: Literal["loop"]
    # The number of the current pass.
    number: int = 0
    failed_passes: Annotated[int, stored_as("errors")] = 0
    passes_since_transfer: Annotated[int, stored_as("streak")] = 0
    # Of the current pass: how many calls are still under way, whether any has got somewhere, and how the
    # transfers that have ended did, by the index of their call.
    open_calls: int = 0
    progressed: bool = False
    answers: dict[int, Done] = {}
    # The latest replies of the agents that it handed work to.
    replies: list[StepId] = []
    # The knowledge modules that it has asked for.
    loaded: list[str] = []

    @property
    def agent(self) -> str:
        return agent_of(self.assignment.node)

    @property
    def model_step(self) -> StepId:
        return self.path.child(self.number)

    def start(self, run: Interpreter) -> None:
        self._next_pass(run, {})

    def _next_pass(self, run: Interpreter, transfer_replies: dict[StepId, StepId]) -> None:
        self.number += 1
        step = ModelStep(
            id=self.model_step,
            assignment=self.assignment,
            frame=self.path,
            number=self.number,
            transfer_replies=transfer_replies,
            loaded=self.loaded,
            spend=self.spend,
            can_finish=bool(self.replies),
            failed_passes=self.failed_passes,
            passes_since_transfer=self.passes_since_transfer,
        )
        run.call(self, CALL_MODEL, step, f"{self.agent}: model", uses_a_step=True)

    def on_result(self, run: Interpreter, call: Call, result: StepResult) -> None:
        match result:
            case ModelResult(end="finish"):
                run.finish(self, Done(ref=self.replies[-1]))
            case ModelResult(end="reply"):
                run.finish(self, Done(ref=call.id, next_agent=result.next_agent))
            case ModelResult():
                # The counts are read back from the call, since a retry of the turn resets them there.
                step = ModelStep.model_validate(call.input)
                self.failed_passes = step.failed_passes
                self.passes_since_transfer = step.passes_since_transfer + 1
                self._start_calls(run, result.calls)
            case ToolResult():
                self._call_ended(run, progressed=not result.unusable)
            case KnowledgeResult():
                self._call_ended(run, progressed=True)
            case CollectResult():
                run.finish(self, Done(ref=call.id, direct=True))

    def _start_calls(self, run: Interpreter, calls: list[PlannedCall]) -> None:
        # This method counts as one more open call, so that the pass can't end before all have been started.
        self.open_calls = 1 + sum(call.kind != "declined" for call in calls)
        self.progressed = False
        own = self.assignment
        assignment = Assignment(node=own.node, chain=own.chain, in_map=own.in_map)
        targets = [call.name for call in calls if call.kind == "transfer"]
        for index, call in enumerate(calls):
            step = CallStep(
                id=self.model_step.call(index), assignment=assignment, reply=self.model_step, index=index
            )
            label = f"{self.agent}: {call.summary}"
            if call.kind == "tool":
                run.call(self, CALL_TOOL, step, label + (ASKS_FIRST if call.gated else ""), uses_a_step=True)
            elif call.kind == "knowledge":
                step = step.model_copy(update={"loaded": self.loaded})
                run.call(self, LOAD_KNOWLEDGE, step, label, local=True)
                self.loaded = [*self.loaded, *(name for name in call.modules if name not in self.loaded)]
            elif call.kind == "transfer":
                self._transfer(run, index, call.name, targets)
        self._call_ended(run, progressed=False)

    def _transfer(self, run: Interpreter, index: int, target: str, all_targets: list[str]) -> None:
        own, call, alone = self.assignment, self.model_step.call(index), len(all_targets) == 1
        earlier = own.earlier
        for reply in self.replies:
            earlier = with_reply(earlier, reply)
        assignment = Assignment(
            node=target,
            chain=[*own.chain, self.agent],
            caller=self.agent,
            source=call.task,
            message=own.message if own.sees_conversation else own.source,
            earlier=earlier,
            sees_conversation=own.sees_conversation,
            visible=own.visible and alone and run.outline.nodes[target].return_direct,
            withheld=own.withheld,
            may_run_concurrently=(
                own.may_run_concurrently or own.has_parallel_siblings or all_targets.count(target) > 1
            ),
            has_parallel_siblings=not alone,
            in_map=own.in_map,
        )
        self.passes_since_transfer = 0
        run.publish("handoff", call, agent=self.agent, to_agent=target)
        run.spawn(self, "visit", path=call.visit_to(target), assignment=assignment, tag=str(index))

    def on_child(self, run: Interpreter, tag: str, done: Done) -> None:
        self.answers[int(tag)] = done
        self._call_ended(run, progressed=True)

    def _call_ended(self, run: Interpreter, *, progressed: bool) -> None:
        self.open_calls -= 1
        self.progressed |= progressed
        if not self.open_calls:
            self._end_pass(run)

    def _end_pass(self, run: Interpreter) -> None:
        self.failed_passes = 0 if self.progressed else self.failed_passes + 1
        replies: dict[StepId, StepId] = {}
        for_the_user: list[StepId] = []
        for index, done in sorted(self.answers.items()):
            if done.ref:
                replies[self.model_step.call(index)] = done.ref
                self.replies = with_reply(self.replies, done.ref)
                if done.direct:
                    for_the_user.append(done.ref)
        self.answers = {}
        if not for_the_user:
            self._next_pass(run, replies)
        elif len(for_the_user) == 1:
            run.finish(self, Done(ref=for_the_user[0], direct=True))
        else:
            step = PipelineStep(
                id=self.model_step.beside("replies"), assignment=self.assignment, refs=for_the_user
            )
            run.call(self, COLLECT_VALUES, step, f"{self.agent}: join the replies", local=True)
