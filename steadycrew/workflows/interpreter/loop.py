"""The model-and-tools loop. Supervisors, ReAct agents and the session manager are all this one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from steadycrew.core.wire.plan import agent_of
from steadycrew.core.wire.protocol import Assignment, CallStep, ModelStep, PipelineStep, PlannedCall, Result
from steadycrew.turns.transcript import call_step
from steadycrew.workflows.interpreter.frames import Call, Done, Frame
from steadycrew.workflows.interpreter.visit import with_reply

if TYPE_CHECKING:
    from steadycrew.workflows.interpreter.interpreter import Interpreter


class Loop(Frame):
    """`errors` counts the passes in a row that got nowhere, and `streak` those since the last transfer."""

    kind: Literal["loop"]
    number: int = 0
    errors: int = 0
    streak: int = 0
    open_calls: int = 0
    progressed: bool = False
    answers: dict[int, Done] = {}
    replies: list[str] = []
    loaded: list[str] = []

    @property
    def agent(self) -> str:
        return agent_of(self.assignment.node)

    @property
    def reply_id(self) -> str:
        return f"{self.path}{self.number}"

    def start(self, run: Interpreter) -> None:
        self._ask_model(run, {})

    def _ask_model(self, run: Interpreter, links: dict[str, str]) -> None:
        self.number += 1
        step = ModelStep(
            id=self.reply_id,
            assignment=self.assignment,
            frame=self.path,
            number=self.number,
            links=links,
            loaded=self.loaded,
            spend=self.spend,
            can_finish=bool(self.replies),
            errors=self.errors,
            streak=self.streak,
        )
        run.call(self, "call_model", step, f"{self.agent}: model", counts=True)

    def on_result(self, run: Interpreter, call: Call, result: Result) -> None:
        if call.activity == "collect_values":
            run.finish(self, Done(ref=call.id, direct=True))
        elif call.activity != "call_model":
            self._settle(run, progressed=not result.bad)
        elif result.end == "finish":
            run.finish(self, Done(ref=self.replies[-1]))
        elif result.end:
            run.finish(self, Done(ref=result.ref or call.id, next_agent=result.next_agent))
        else:
            # Read back from the call, where a retry resets them.
            self.errors, self.streak = call.input.get("errors", 0), call.input.get("streak", 0) + 1
            self._start_calls(run, result.calls)

    def _start_calls(self, run: Interpreter, calls: list[PlannedCall]) -> None:
        self.open_calls, self.progressed = 1 + sum(call.kind != "declined" for call in calls), False
        alone = sum(call.kind == "transfer" for call in calls) == 1
        assignment = Assignment(
            node=self.assignment.node, chain=self.assignment.chain, in_map=self.assignment.in_map
        )
        for index, call in enumerate(calls):
            step = CallStep(
                id=call_step(self.reply_id, index), assignment=assignment, reply=self.reply_id, index=index
            )
            label = f"{self.agent}: {call.summary}"
            if call.kind == "tool":
                run.call(self, "call_tool", step, label + (" – ask first" if call.gated else ""), counts=True)
            elif call.kind == "knowledge":
                run.call(self, "load_knowledge", step.model_copy(update={"loaded": self.loaded}), label, True)
                self.loaded = [*self.loaded, *(slot for slot in call.slots if slot not in self.loaded)]
            elif call.kind == "transfer":
                twice = sum(other.kind == "transfer" and other.name == call.name for other in calls) > 1
                self._transfer(run, step.id, index, call.name, alone=alone, twice=twice)
        self._settle(run, progressed=False)

    def _transfer(
        self, run: Interpreter, step: str, index: int, target: str, *, alone: bool, twice: bool
    ) -> None:
        earlier = self.assignment.earlier
        for reply in self.replies:
            earlier = with_reply(earlier, reply)
        assignment = Assignment(
            node=target,
            chain=[*self.assignment.chain, self.agent],
            caller=self.agent,
            source=f"{step}=task",
            message=self.assignment.message if self.assignment.chat else self.assignment.source,
            earlier=earlier,
            chat=self.assignment.chat,
            visible=self.assignment.visible and alone and run.outline.nodes[target].return_direct,
            muted=self.assignment.muted,
            scratch=self.assignment.scratch or self.assignment.crowded or twice,
            crowded=not alone,
            in_map=self.assignment.in_map,
        )
        self.streak = 0
        run.note("handoff", step, agent=self.agent, to_agent=target)
        run.spawn(self, "visit", path=f"{step}-{target}", assignment=assignment, tag=str(index))

    def on_child(self, run: Interpreter, tag: str, done: Done) -> None:
        self.answers[int(tag)] = done
        self._settle(run, progressed=True)

    def _settle(self, run: Interpreter, *, progressed: bool) -> None:
        self.open_calls -= 1
        self.progressed |= progressed
        if self.open_calls:
            return
        self.errors = 0 if self.progressed else self.errors + 1
        answers = [(index, done.ref, done.direct) for index, done in sorted(self.answers.items()) if done.ref]
        self.answers = {}
        for _, ref, _ in answers:
            self.replies = with_reply(self.replies, ref)
        direct = [ref for _, ref, is_direct in answers if is_direct]
        if len(direct) == 1:
            run.finish(self, Done(ref=direct[0], direct=True))
        elif direct:
            step = PipelineStep(id=f"{self.reply_id}=replies", assignment=self.assignment, refs=direct)
            run.call(self, "collect_values", step, f"{self.agent}: join the replies", True)
        else:
            self._ask_model(run, {call_step(self.reply_id, index): ref for index, ref, _ in answers})
