"""One step of one turn, with all that its work needs."""

from __future__ import annotations

import copy
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Generic, TypeVar

from steadycrew.activities.runtime import Runtime
from steadycrew.authoring.context import ToolContext
from steadycrew.authoring.session import SessionHandle
from steadycrew.authoring.slots import Slots
from steadycrew.core.base import Json, digest
from steadycrew.core.wire.data import AuditEvent, Event, Message
from steadycrew.core.wire.money import Spend
from steadycrew.core.wire.plan import Node, Plan, agent_of
from steadycrew.core.wire.protocol import Assignment, CallStep, Step
from steadycrew.core.wire.records import Marks, Record, Ticket
from steadycrew.crew.crew import Crew
from steadycrew.store import Store
from steadycrew.store.turn.events import Emission
from steadycrew.store.turn.head import Head, TurnData
from steadycrew.store.turn.journal import Entry
from steadycrew.store.turn.leases import Lease
from steadycrew.store.turn.step_journal import StepJournal
from steadycrew.turns.commit import live_slots

S = TypeVar("S", bound=Step, covariant=True)


@dataclass(frozen=True)
class StepContext(Generic[S]):
    """Without `can_wait`, the code that makes a call can't be run again later, so nobody can be asked."""

    runtime: Runtime
    step: S
    head: Head
    plan: Plan
    crew: Crew
    lease: Lease
    can_wait: bool = True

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
    def chain(self) -> list[str]:
        return [*self.assignment.chain, self.agent]

    def tokens(self, text: str) -> int:
        return self.crew.plugins.counter.count(text)

    async def slots(self) -> Slots:
        kept = live_slots(await self.journal.slots(), self.plan, self.crew.plugins.eviction)
        return Slots(kept, self.agent, self.plan.slots, self.crew.plugins.counter)

    def idempotency_key(self, call: str) -> str:
        return digest(self.ticket.turn_id, self.ticket.created_at, call, length=32)

    def tool_context(self, call: str, slots: Slots, approver: str | None = None) -> ToolContext:
        ticket = self.ticket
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
            session=SessionHandle(self.store, ticket, self.agent, self.crew.plugins.embeddings),
            resources=self.runtime.resources,
            idempotency_key=self.idempotency_key(call),
            approver=approver,
        )

    def correlation(self) -> Json:
        """The fields that tie logs, messages and callbacks to this step."""
        step = self.step
        number = (
            int(step.reply.rpartition("/")[2]) if isinstance(step, CallStep) else getattr(step, "number", 0)
        )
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
    def drafts(self) -> bool:
        """Whether the agent's words have yet to pass middleware or a guardrail."""
        return self.assignment.muted or self.assignment.entered is not None

    def new_record(self, kind: str, **fields: Any) -> Record:
        defaults = {
            "kind": kind,
            "agent": self.agent or None,
            "in_map": self.assignment.in_map,
            "at": time.time(),
        }
        return Record.model_validate(defaults | fields)

    async def save(self, entry: Entry, slots: Slots | None = None, call: str | None = None) -> Record:
        if slots is not None:
            entry.slots, entry.used = slots._take_changes()
        return await self.journal.record(call or self.step.id, entry)

    async def look_up(self, call: str) -> tuple[Record | None, Marks]:
        record, marks = await self.journal.look_up(call)
        if marks.epoch != self.step.epoch:
            marks = marks.model_copy(update={"epoch": self.step.epoch, "failures": 0, "refused_by": []})
        return record, marks

    def emission(self, event_type: str, call: str, key: str = "", **fields: Any) -> Emission:
        return Emission(event_type + key, Event(type=event_type, agent=self.agent, step=call, **fields))

    def audit_event(self, decision: str, call: str, **fields: Any) -> AuditEvent:
        target = fields.get("tool") or fields.get("model")
        defaults = {"agent": self.agent, "chain": [*self.chain, *([target] if target else [])]}
        owner = self.ticket.model_dump(include={"crew", "turn_id", "session_id", "user_id", "tenant_id"})
        event = {"time": datetime.now(UTC), "decision": decision, "step": call, **owner, **defaults, **fields}
        return AuditEvent.model_validate(event)

    async def audit(self, decision: str, call: str, key: str = "", **fields: Any) -> None:
        event = self.audit_event(decision, call, **fields)
        await self.journal.confirm_lease()
        await self.store.audit(self.ticket.crew).add(f"{decision}:{call}{key}", event)
