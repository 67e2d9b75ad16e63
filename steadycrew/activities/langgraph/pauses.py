"""A graph's interrupts and static breakpoints as approvals, and their decisions as what resumes it."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from typing import Any

from langgraph.constants import START
from langgraph.pregel import Pregel
from langgraph.types import Command, Interrupt, StateSnapshot

from steadycrew.activities.context import StepContext
from steadycrew.activities.langgraph.agent_inbox import InboxRequest, answers_all, inbox_requests
from steadycrew.activities.langgraph.recording.step_calls import PAUSE, StepCalls
from steadycrew.activities.postponing import WaitForAny
from steadycrew.activities.waiting.approvals import (
    Occasion,
    Question,
    ask,
    id_of_approval,
    notify,
    refusal_text,
)
from steadycrew.core.base import Json, as_text, jsonable
from steadycrew.core.wire import facts
from steadycrew.core.wire.facts import Breakpoint
from steadycrew.core.wire.protocol import Decision
from steadycrew.core.wire.results import Awaited
from steadycrew.core.wire.steps import GraphStep
from steadycrew.crew.code.arguments import check_against
from steadycrew.turns.versions import newest_plan, with_current_approvers

# `HumanInTheLoopMiddleware`'s names for decisions, and ours.
_ANSWERS = {"approve": "approve", "edit": "edit", "reject": "reject", "respond": "value"}


class Stopped(Exception):
    """A person refused to let the graph go on. The message is the agent's reply."""


class Pauses:
    def __init__(self, context: StepContext[GraphStep], graph: Pregel[Any]) -> None:
        # After `resumption`: the approvals that are still open, and whether they leave nothing to run.
        self.approvals: list[Awaited] = []
        self.blocked = False
        # After `resumption`: whether the graph goes on from a pause of its own.
        self.resumes = False
        self._context = context
        self._graph = graph
        self._hidden_fact = facts.hidden_breakpoints(context.step.frame)

    async def note_hidden(self, snapshot: StateSnapshot, calls: StepCalls) -> bool:
        """Find and remember breakpoints that the snapshot doesn't show, and return whether there are any.

        LangGraph can't see into a subgraph that a node builds or picks at run time. A breakpoint in one shows
        only as a node that has neither finished nor interrupted, though its subgraph has saved a checkpoint.
        """
        hidden = []
        for namespace, name in _unreported_tasks(snapshot, calls.reported_tasks):
            inner = [
                at for place, at in calls.namespaces.saved.items() if f"{place}|".startswith(f"{namespace}|")
            ]
            if inner:
                hidden.append(Breakpoint(max(inner), "inside", [name]))
        if hidden:
            await self._context.journal.remember(self._hidden_fact, hidden)
        return bool(hidden)

    async def resumption(self, snapshot: StateSnapshot) -> Command[Any] | None:
        """Ask about each pause in `snapshot`, and return the input that resumes the decided ones."""
        hidden = await self._context.journal.recall(self._hidden_fact)
        found = [pause async for pause in self._breakpoints(self._graph, snapshot)]
        for checkpoint, when, nodes in [*found, *(hidden or [])]:
            payload = {"breakpoint": when, "nodes": nodes}
            decision = await self._decision(
                (checkpoint, when),
                f"The graph pauses {when} {', '.join(nodes)}.",
                ["approve", "reject"],
                payload=payload,
            )
            if decision and decision.decision != "approve":
                raise Stopped(f"The work was stopped {when} {', '.join(nodes)}. {refusal_text(decision)}")
        at_breakpoint, answers = bool(self.approvals), {}
        pending = list(_interrupts(snapshot))
        for interrupt in pending:
            if interrupt.value != PAUSE and (answer := await self._answer(interrupt)):
                answers[interrupt.id] = answer[0]
        unfinished = [task for task in snapshot.tasks if task.result is None and not task.interrupts]
        can_move = answers or unfinished or any(interrupt.value == PAUSE for interrupt in pending)
        self.blocked = at_breakpoint or (bool(self.approvals) and not can_move)
        self.resumes = bool(answers or found)
        return Command(resume=answers) if answers else None

    async def _breakpoints(self, graph: Pregel[Any], snapshot: StateSnapshot) -> AsyncIterator[Breakpoint]:
        checkpoint = snapshot.config["configurable"].get("checkpoint_id", "")
        if nodes := _matching(graph.interrupt_before_nodes, snapshot):
            yield Breakpoint(checkpoint, "before", nodes)
        if graph.interrupt_after_nodes and snapshot.parent_config:
            parent = await self._graph.aget_state(snapshot.parent_config)
            if nodes := _matching(graph.interrupt_after_nodes, parent):
                yield Breakpoint(checkpoint, "after", nodes)
        for task in snapshot.tasks:
            if isinstance(task.state, StateSnapshot):
                for _, inner in graph.get_subgraphs(namespace=task.name):
                    if isinstance(inner, Pregel):
                        async for pause in self._breakpoints(inner, task.state):
                            yield pause

    async def _decision(
        self, occasion: Occasion, reason: str, allowed: list[str], **fields: Any
    ) -> Decision | None:
        try:
            question = Question("interrupt", reason, allowed, **fields)
            _, decision = await ask(self._context, self._context.step.frame, occasion, question)
        except WaitForAny as wait:
            self.approvals += wait.awaited
            return None
        return decision

    async def _answer(self, interrupt: Interrupt) -> tuple[Any] | None:
        """What to resume the interrupt with, or None if it is undecided. In a tuple, as it may be false."""
        value = interrupt.value
        if isinstance(value, dict) and "action_requests" in value and "review_configs" in value:
            reviews = {review["action_name"]: review for review in value["review_configs"]}
            decisions = [
                await self._review((interrupt.id, index), action, reviews.get(action["name"], {}))
                for index, action in enumerate(value["action_requests"])
            ]
            return ({"decisions": decisions},) if all(decisions) else None
        if isinstance(value, dict) and value.get("type") == "tool_approval" and "name" in value:
            review = await self._review((interrupt.id,), value, value)
            return (review,) if review else None
        if interrupt.response_schema is None and (requests := inbox_requests(value)):
            responses = await self._inbox_responses(interrupt, requests)
            if responses is None:
                return None
            await self._context.journal.remember(facts.interrupt_answer(interrupt.id), responses)
            return (responses,)
        try:
            payload = jsonable(value)
        except ValueError:
            payload = repr(value)
        schema = interrupt.response_schema if isinstance(interrupt.response_schema, dict) else None
        allowed = ["approve", "value", "reject"]
        decision = await self._decision(
            (interrupt.id,), "The graph asks for an answer.", allowed, payload=payload, schema=schema
        )
        if decision is None:
            return None
        answer = decision.decision == "approve" and (True if decision.value is None else decision.value)
        try:
            check_against(schema or {}, answer)
        except ValueError:
            raise Stopped(f"The work was stopped at a question. {refusal_text(decision)}") from None
        await self._context.journal.remember(facts.interrupt_answer(interrupt.id), answer)
        return (answer,)

    async def _inbox_responses(self, interrupt: Interrupt, requests: list[InboxRequest]) -> Any:
        """What to resume an interrupt of the Agent Inbox's shape with, or None until all of it is decided."""
        context = self._context
        # Earlier releases asked one plain question about the whole interrupt, and a turn may still be waiting
        # on that. The first request has that question's id, and its decision then stands for all of them.
        occasions = [(interrupt.id, index) if index else (interrupt.id,) for index in range(len(requests))]
        ids = [id_of_approval(context, "interrupt", context.step.frame, occasion) for occasion in occasions]
        first, _ = await context.turn.approvals.find(ids[0])
        if first and first.approval.tool is None:
            decisions = [await self._ask_about(occasions[0], requests[0], interrupt)] * len(requests)
        else:
            pairs = zip(occasions, requests, strict=True)
            decisions = [await self._ask_about(occasion, request, interrupt) for occasion, request in pairs]
        for whole in [one for one in decisions if one and answers_all(one, requests)]:
            decisions = [
                one or await self._cover(name, whole) for name, one in zip(ids, decisions, strict=True)
            ]
        made = [one for one in decisions if one]
        if len(made) < len(requests):
            return None
        if all(answers_all(one, requests) and one.value == made[0].value for one in made):
            return made[0].value
        responses = []
        for index, (request, decision) in enumerate(zip(requests, made, strict=True)):
            if answers_all(decision, requests):
                response, why = next(iter(decision.value[index:]), None), "The list has no response for it."
            else:
                response, why = request.response(decision), refusal_text(decision)
            if response is None:
                raise Stopped(f"The work was stopped before {request.action}. {why}")
            responses.append(response)
        return responses if isinstance(interrupt.value, list | tuple) else responses[0]

    async def _ask_about(
        self, occasion: Occasion, request: InboxRequest, asked: Interrupt
    ) -> Decision | None:
        context = self._context
        return await self._decision(
            occasion,
            request.reason,
            request.allowed,
            tool=request.action,
            args=request.args,
            payload=jsonable(asked.value),
            approvers=context.plan.policy.rule(context.agent, request.action).approvers or [],
        )

    async def _cover(self, name: str, whole: Decision) -> Decision | None:
        """Close an open approval with an answer to the whole list, if its sender may decide this one too."""
        context = self._context
        pending, _ = await context.turn.approvals.find(name)
        assert pending is not None
        newest = await newest_plan(context.store, context.ticket.crew)
        approvers = with_current_approvers(pending.approval, newest).approvers
        if approvers and whole.by not in approvers:
            return None
        covered = Decision(
            approval_id=name,
            decision="withdraw",
            reason="another answer covered it",
            by=whole.by,
            value=whole.value,
        )
        decision = await context.turn.approvals.decide(context.lease, pending, covered)
        await context.store.crews.remove_from_inbox(context.ticket.crew, name)
        await notify(context, "approval_resolved", pending.approval, decision.decision)
        self.approvals = [one for one in self.approvals if one.id != name]
        return decision

    async def _review(self, occasion: Occasion, action: Json, review: Json) -> Json | None:
        """One tool call that LangChain's `HumanInTheLoopMiddleware` holds."""
        context, name = self._context, action["name"]
        decision = await self._decision(
            occasion,
            "The graph holds this call for review.",
            [_ANSWERS[kind] for kind in review.get("allowed_decisions", _ANSWERS) if kind in _ANSWERS],
            schema=review.get("args_schema"),
            tool=name,
            args=jsonable(action.get("args", {})),
            payload={"description": action.get("description")},
            approvers=context.plan.policy.rule(context.agent, name).approvers or [],
        )
        if decision is None:
            return None
        if decision.decision != "approve":
            if "reject" not in review.get("allowed_decisions", _ANSWERS):
                raise Stopped(f"The work was stopped before {name}. {refusal_text(decision)}")
            return {"type": "reject", "message": f"The call was not made. {refusal_text(decision)}"}
        if decision.value is not None:
            return {"type": "respond", "message": as_text(decision.value)}
        if decision.args is not None:
            return {"type": "edit", "edited_action": {"name": name, "args": decision.args}}
        return {"type": "approve"}


def _matching(wanted: Any, snapshot: StateSnapshot) -> list[str]:
    names = dict.fromkeys(task.name for task in snapshot.tasks if task.name != START)
    return [name for name in names if wanted == "*" or name in (wanted or ())]


def _unreported_tasks(snapshot: StateSnapshot, reported: set[str]) -> Iterator[tuple[str, str]]:
    """The namespace and name of each innermost task that has reported neither a result nor an interrupt."""
    outer = snapshot.config["configurable"].get("checkpoint_ns")
    for task in snapshot.tasks:
        if task.id in reported:
            continue
        if isinstance(task.state, StateSnapshot):
            yield from _unreported_tasks(task.state, reported)
        else:
            yield "|".join(filter(None, [outer, f"{task.name}:{task.id}"])), task.name


def _interrupts(snapshot: StateSnapshot) -> Iterator[Interrupt]:
    """The open interrupts, read from the innermost graph. After a crash an outer one may be out of date."""
    for task in snapshot.tasks:
        if task.result is not None:
            continue
        inner = task.state if isinstance(task.state, StateSnapshot) and task.state.tasks else None
        yield from _interrupts(inner) if inner else task.interrupts
