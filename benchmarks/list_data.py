"""Made-up turns, sessions, approvals and audit events, stored as a release with no indexes stores them.

Each value of a field is common, and some of their combinations never occur: no turn of `acme` fails, none of
`globex` waits, `billing` never calls `lookup`, and no `refund` is denied. Only the five oldest turns and
events have `RARE_ERROR` and `RARE_TOOL`.
"""

import random
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any

from steadycrew import Approval, AuditEvent, Message
from steadycrew.core.wire.data import ENDED, ErrorInfo
from steadycrew.core.wire.stored import CrewInfo, Exchange, Pending, Ticket
from steadycrew.store import Store, keys
from steadycrew.store.crew.audit import audit_arguments

RARE_ERROR, RARE_TOOL = "TurnTimeoutError", "wire"
_STATUSES = {
    "acme": ["completed", "completed", "cancelled", "waiting", "queued"],
    "globex": ["completed", "completed", "failed", "running"],
    None: ["completed", "failed", "waiting", "queued"],
}
_CALLS = [
    ("billing", "refund", "allow"),
    ("billing", "refund", "approve"),
    ("support", "refund", "allow"),
    ("support", "lookup", "allow"),
    ("support", "lookup", "deny"),
]
_OWNER = {"crew", "turn_id", "session_id", "user_id", "tenant_id"}
_SECONDS_APART = 0.25

Command = tuple[Any, ...]


@dataclass(frozen=True)
class MadeTurn:
    ticket: Ticket
    status: str
    error: str | None


@dataclass
class Made:
    """What a crew has been given, oldest first."""

    crew: str
    # Turns that have no workflow count as abandoned once they are old, so these lie in the future.
    start: float = field(default_factory=lambda: float(int(time.time()) + 7200))
    turns: list[MadeTurn] = field(default_factory=list)
    approvals: list[Approval] = field(default_factory=list)
    events: list[AuditEvent] = field(default_factory=list)

    def time_of(self, number: float) -> datetime:
        return datetime.fromtimestamp(self.start + number * _SECONDS_APART, UTC)

    async def add(self, store: Store, count: int) -> None:
        """Add that many turns, each with an audit event. Half of them start a session."""
        await store.crews.announce(CrewInfo(name=self.crew, version="made-up"))
        commands: list[Command] = []
        for number in range(len(self.turns), len(self.turns) + count):
            chance = random.Random(number % 1000)  # So that pages of any two crews hold the same mix.
            turn = self._make_turn(number, chance)
            commands += [*_turn_commands(turn), *self._log(turn.ticket, number, chance)]
            if turn.status == "waiting":
                commands += self._ask(turn.ticket, number, chance)
            if len(commands) > 5000:
                await store.connection.many(commands)
                commands = []
        await store.connection.many(commands)

    def _make_turn(self, number: int, chance: random.Random) -> MadeTurn:
        tenant = chance.choice(["acme", "acme", "globex", "globex", None])
        user = chance.choice(["ann", "ann", "bob", f"user-{number}", None])
        ticket = Ticket(
            crew=self.crew,
            turn_id=f"turn-{self.crew[-8:]}{number:08x}",
            session_id=f"of-{user}" if chance.random() < 0.5 else f"session-{number:016x}",
            user_id=user,
            tenant_id=tenant if number >= 5 else "globex",
            fingerprint="0" * 32,
            created_at=self.time_of(number - number % 2).timestamp(),  # Each two were sent at the same time.
        )
        status = chance.choice(_STATUSES[tenant]) if number >= 5 else "failed"
        error = {"failed": "ModelError", "cancelled": "TurnCancelledError"}.get(status)
        self.turns.append(turn := MadeTurn(ticket, status, error if number >= 5 else RARE_ERROR))
        return turn

    def _log(self, ticket: Ticket, number: int, chance: random.Random) -> list[Command]:
        agent, tool, decision = chance.choice(_CALLS)
        logged_at = self.time_of(number)
        # Some events reach Redis late, and some come from a worker whose clock is ahead.
        lag = {7: 1, 17: -3, 27: 90}.get(number, 0)
        event = AuditEvent(
            id=f"{round(logged_at.timestamp() * 1000)}-{number % 12}",
            time=logged_at - timedelta(seconds=lag),
            step="1",
            agent=agent,
            tool=tool if number >= 5 else RARE_TOOL,
            decision=decision,
            **ticket.model_dump(include=_OWNER),
        )
        self.events.append(event)
        _, lasting, personal = audit_arguments("once", event.model_copy(update={"id": ""}))
        log = keys.crew(self.crew) + "audit"
        return [
            ("XADD", log, event.id, "event", lasting),
            ("HSET", f"{log}:{ticket.turn_id}", event.id, personal),
        ]

    def _ask(self, ticket: Ticket, number: int, chance: random.Random) -> list[Command]:
        approval = Approval(
            id=f"{ticket.turn_id}.1",
            kind="tool",
            tool=chance.choice(["refund", "lookup"]),
            created_at=self.time_of(number),
            expires_at=self.time_of(number) + timedelta(days=1),
            **ticket.model_dump(include=_OWNER),
        )
        self.approvals.append(approval)
        pending = Pending(approval=approval, step="1")
        return [
            ("HSET", keys.turn(ticket.turn_id) + "approvals", f"asked:{approval.id}", pending.dumps()),
            ("ZADD", keys.crew(self.crew) + "inbox", approval.created_at.timestamp(), approval.id),
        ]


def _turn_commands(turn: MadeTurn) -> list[Command]:
    ticket, crew, session = turn.ticket, keys.crew(turn.ticket.crew), keys.session(turn.ticket)
    head = ["ticket", ticket.dumps(), "status", "running" if turn.status == "waiting" else turn.status]
    if turn.error:
        head += ["error", ErrorInfo(type=turn.error, message="Made up.").dumps()]
    exchange = Exchange(
        turn_id=ticket.turn_id, status=turn.status, messages=[Message(role="user", content="Hi")]
    )
    commands: list[Command] = [
        ("HSET", keys.turn(ticket.turn_id) + "head", *head),
        ("ZADD", crew + "turns", ticket.created_at, ticket.turn_id),
        ("HSET", session + "meta", "user", ticket.user_id or "", "last", ticket.turn_id),
        ("RPUSH", session + "exchanges", exchange.dumps()),
    ]
    if turn.status in ENDED:
        commands.append(("ZADD", crew + "expiring", ticket.created_at + 86400, ticket.turn_id))
    return commands
