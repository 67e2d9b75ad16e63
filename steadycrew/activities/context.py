"""One step of one turn, with all that its work needs."""

from __future__ import annotations

import asyncio
import copy
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from typing import Any, Generic, TypeVar

from temporalio.service import RPCError

from steadycrew.activities.guardrails.checks import WHOLE_TEXT_RULES, apply_guardrails, guardrails_between
from steadycrew.activities.runtime import Runtime
from steadycrew.authoring.attachments import AttachedFile, Attachments, Reader
from steadycrew.authoring.context import ToolContext
from steadycrew.authoring.session import SessionHandle
from steadycrew.authoring.slots import Slots
from steadycrew.core.base import Json, digest
from steadycrew.core.errors import RetryableToolError
from steadycrew.core.eviction import live_slots
from steadycrew.core.requests import check_request, unstored_request
from steadycrew.core.settings.guardrail import Guardrail
from steadycrew.core.wire.data import AuditEvent, Event, Message
from steadycrew.core.wire.money import Spend
from steadycrew.core.wire.plan import Node, Plan, agent_of
from steadycrew.core.wire.records import CommonFields, Record
from steadycrew.core.wire.step_ids import StepId
from steadycrew.core.wire.steps import Assignment, CallStep, GraphStep, ModelStep, Step
from steadycrew.core.wire.stored import AttachmentInfo, Exchange, Marks, Ticket
from steadycrew.crew.crew import Crew
from steadycrew.store import Store
from steadycrew.store.turn.events import Emission
from steadycrew.store.turn.head import Head, TurnData
from steadycrew.store.turn.journal import Entry, R
from steadycrew.store.turn.leases import Lease
from steadycrew.store.turn.step_journal import StepJournal

S = TypeVar("S", bound=Step, covariant=True)


@dataclass(frozen=True)
class StepContext(Generic[S]):
    runtime: Runtime
    step: S
    head: Head
    # The version of the crew that the turn is pinned to.
    plan: Plan
    # This worker's own version of the crew, which has the Python objects.
    crew: Crew
    lease: Lease
    # True for a call that users' code makes outside any graph: in an `llm` agent's tool, in middleware or on
    # an edge. A graph's node can stop and run again later, but such code must not, so it can't ask anyone.
    is_nested: bool = False
    # By call, the idempotency keys that a live fork has taken over from its original.
    inherited_keys: dict[StepId, str] = field(default_factory=dict)
    # The session's last exchanges before the turn, oldest first, as far back as the step has read them.
    exchanges_read: list[Exchange] = field(default_factory=list)

    @property
    def store(self) -> Store:
        return self.runtime.store

    @property
    def turn(self) -> TurnData:
        return self.store.turn(self.step.turn)

    @property
    def journal(self) -> StepJournal:
        return self.turn.step_journal(self.lease)

    @property
    def ticket(self) -> Ticket:
        return self.head.ticket

    @property
    def assignment(self) -> Assignment:
        return self.step.assignment

    @property
    def node(self) -> Node:
        return self.plan.nodes[self.assignment.node]

    @property
    def agent(self) -> str:
        return agent_of(self.assignment.node)

    @property
    def position(self) -> int:
        """How many earlier turns of the session this one can see."""
        return self.head.pin.position if self.head.pin else 0

    @property
    def chain(self) -> list[str]:
        return [*self.assignment.chain, self.agent]

    def count_tokens(self, text: str) -> int:
        return self.crew.plugins.counter.count(text)

    async def slots(self) -> Slots:
        kept = live_slots(await self.journal.slots(), self.plan, self.crew.plugins.eviction)
        return Slots(kept, self.agent, self.plan.slots, self.crew.plugins.counter)

    def idempotency_key(self, call: StepId) -> str:
        return self.inherited_keys.get(call) or self.ticket.idempotency_key(call)

    def tool_context(
        self, call: StepId, slots: Slots, approver: str | None = None, *, in_tool: bool = False
    ) -> ToolContext:
        ticket = self.ticket
        # Code that isn't a tool runs again in a fork, and must not start its turns again.
        may_send = ticket.is_live and (in_tool or not ticket.fork)
        return ToolContext(
            crew=ticket.crew,
            turn_id=ticket.turn_id,
            session_id=ticket.session_id,
            user_id=ticket.user_id,
            tenant_id=ticket.tenant_id,
            agent=self.agent,
            chain=tuple(self.chain),
            context=copy.deepcopy(ticket.context),
            slots=slots,
            session=SessionHandle(
                self.store, ticket.long_term_owner, self.agent, self.crew.plugins.embeddings
            ),
            resources=self.runtime.resources,
            idempotency_key=self.idempotency_key(call),
            approver=approver,
            _start_turn=partial(self._start_turn, set()) if may_send else self._withhold_turn,
            attachments=self._attachments(call),
        )

    def _attachments(self, call: StepId) -> Attachments:
        files = [*(self.head.pin.attachments if self.head.pin else ()), *self.ticket.attachments]
        if not files:
            return Attachments()
        rules = guardrails_between(self.plan, self.assignment.node, "input")
        rules = [rule for rule in rules if rule.type not in WHOLE_TEXT_RULES]
        reader = Reader(
            read=self._read_attachment,
            run_blocking=self.runtime.loops.run_blocking,
            result_chars=self.plan.limits.max_tool_result_chars,
            guard=partial(self._guard_attachment, call, rules) if rules else None,
        )
        return Attachments(AttachedFile(info, reader) for info in files)

    async def _read_attachment(self, info: AttachmentInfo) -> bytes:
        return await self.store.session(self.ticket).attachments.read(info)

    async def _guard_attachment(self, call: StepId, rules: list[Guardrail], text: str) -> str:
        text, warnings = await asyncio.to_thread(
            apply_guardrails,
            rules,
            text,
            "the attachment",
            self.crew.code.resolve,
            remedy="It can't be read.",
        )
        for warning in warnings:
            await self.warn(call, warning, digest(warning))
        return text

    async def _start_turn(
        self, sent: set[str], call_key: str, message: str, session_id: str | None, given: Any
    ) -> str:
        """`sent` holds the turns that this run of the code has asked for."""
        fields = self.ticket.model_dump(include={"user_id", "tenant_id", "context"})
        fields |= {"message": message, "session_id": session_id, "input": given}
        turn_id = f"turn-{digest(call_key, fields)}"
        # A trial's version is never given to a turn that doesn't name it.
        request = unstored_request({**fields, "crew_version": self.head.plan if self.plan.trial else None})
        check_request(turn_id, request, takes_input=self.plan.is_verified_task)
        await self.journal.confirm_lease()
        if turn_id in sent:
            text = f"send() got the same arguments twice, and started only {turn_id}. Vary `input` for more."
            await self.warn(self.step.id, text, turn_id)
        sent.add(turn_id)
        try:
            await self.runtime.workflows.start(turn_id, self.ticket.crew, request)
        except RPCError as error:
            raise RetryableToolError(f"Temporal didn't take the new turn: {error.message}") from None
        await self.journal.publish([self.emission("turn_sent", self.step.id, turn_id, name=turn_id)])
        return turn_id

    async def _withhold_turn(self, call_key: str, message: str, session_id: str | None, given: Any) -> str:
        turn_id = f"turn-{digest(call_key, message, session_id, given)}"
        await self.warn(self.step.id, "send() started no turn, since this is a fork.", turn_id)
        return turn_id

    def correlation(self) -> Json:
        """The fields that tie logs, messages and callbacks to this step."""
        match self.step:
            case CallStep():
                number = self.step.reply.number
            case ModelStep() | GraphStep():
                number = self.step.number
            case _:
                number = 0
        return {
            "request_id": self.ticket.turn_id,
            "session_id": self.ticket.session_id,
            "user_id": self.ticket.user_id,
            "langgraph_step": number,
            "langgraph_node": self.agent,
        }

    def reply(self, text: str, spend: Spend) -> Message:
        metadata = self.correlation() | {"token_usage": spend.token_usage()}
        return Message(role="assistant", content=text, agent=self.agent, response_metadata=metadata)

    @property
    def reply_is_draft(self) -> bool:
        """Whether the agent's reply has yet to pass middleware or a guardrail."""
        return self.assignment.withheld or self.assignment.entry_record is not None

    def record_fields(self) -> CommonFields:
        """For making a record: `ValueRecord(**context.record_fields(), ...)`."""
        return CommonFields(agent=self.agent or None, in_map=self.assignment.in_map, at=time.time())

    async def save(self, entry: Entry[R], slots: Slots | None = None, *, under: StepId | None = None) -> R:
        """Record the step, or the call `under`, with its changes to `slots`. The first record wins."""
        return await self.journal.record(under or self.step.id, with_slot_changes(entry, slots))

    async def look_up(self, call: StepId) -> tuple[Record | None, Marks]:
        """The call's record and its marks. Failures from before a retry of the step no longer count."""
        record, marks = await self.journal.look_up(call)
        if marks.epoch != self.step.epoch:
            marks = marks.model_copy(update={"epoch": self.step.epoch, "failures": 0, "refused_by": []})
        return record, marks

    def emission(self, event_type: str, call: StepId, key: str = "", **fields: Any) -> Emission:
        """An event, to be published once. `key` tells apart the call's events of one type."""
        return Emission(event_type + key, Event(type=event_type, agent=self.agent, step=call, **fields))

    async def warn(self, call: StepId, text: str, key: str = "") -> None:
        await self.journal.publish([self.emission("warning", call, key, text=text)])

    def audit_event(self, decision: str, call: StepId, **fields: Any) -> AuditEvent:
        target = fields.get("tool") or fields.get("model")
        defaults = {"agent": self.agent, "chain": [*self.chain, *([target] if target else [])]}
        owner = self.ticket.model_dump(include={"crew", "turn_id", "session_id", "user_id", "tenant_id"})
        event = {"time": datetime.now(UTC), "decision": decision, "step": call, **owner, **defaults, **fields}
        return AuditEvent.model_validate(event)

    async def note_status(self) -> None:
        """Call this once a wait has begun or ended, so that the turn is listed under its new status."""
        await self.store.lists(self.ticket.crew).turns.note_changed(self.ticket.turn_id)

    async def audit(self, decision: str, call: StepId, key: str = "", **fields: Any) -> None:
        """Add to the audit log, once for each decision, call and `key`."""
        if not self.ticket.is_live:
            return
        event = self.audit_event(decision, call, **fields)
        await self.journal.confirm_lease()
        await self.store.audit(self.ticket.crew).add(f"{decision}:{call}{key}", event)


def with_slot_changes(entry: Entry[R], slots: Slots | None) -> Entry[R]:
    if slots is not None:
        entry.slots, entry.slots_used_at = slots._take_changes()
    return entry
