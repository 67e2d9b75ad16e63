"""The people in a run: they send turns, follow their events, and decide approvals."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass, field

from steadycrew.errors import DecisionError, ServerError, SteadycrewError
from tests.chaos.ledger import Answer

APPROVER = "approver"
SUPPLIED = "supplied by the approver"


@dataclass
class Seen:
    """What one turn's user saw. `result` is the turn, or the error that it ended in."""

    events: list = field(default_factory=list)
    result: object = None


async def insist(request):
    """Make a request again for as long as it is told that a server is away, as the error advises."""
    while True:
        try:
            return await request()
        except ServerError:
            await asyncio.sleep(0.5)


class Users:
    def __init__(self, client, script, ledger, at_once):
        self.seen: dict[str, Seen] = {}
        self.ended = 0
        self.problems = []
        self._client = client
        self._script = script
        self._ledger = ledger
        self._seats = asyncio.Semaphore(at_once)
        self._allowed = 0
        self._changed = asyncio.Condition()

    @property
    def busy(self):
        return self.ended < self._allowed

    async def allow(self, turns):
        async with self._changed:
            self._allowed = turns
            self._changed.notify_all()

    async def have_sent(self, turns):
        async with self._changed:
            await self._changed.wait_for(lambda: len(self.seen) >= turns)

    async def talk(self):
        async with asyncio.TaskGroup() as sessions:
            for turns in self._script.sessions.values():
                sessions.create_task(self._session(turns))

    async def _session(self, turns):
        async with self._seats, asyncio.TaskGroup() as tasks:
            for turn in turns:
                following = tasks.create_task(self._follow(await self._send(turn), tasks))
                if not turn.hasty:
                    await following

    async def _send(self, turn):
        async with self._changed:
            await self._changed.wait_for(lambda: len(self.seen) < self._allowed)
            self.seen[turn.id] = Seen()
            self._changed.notify_all()
        ids = {"turn_id": turn.id, "session_id": turn.session, "user_id": f"user-of-{turn.session}"}
        return await insist(lambda: self._client.send("chaos", f"Please {turn.id}", **ids))

    async def _follow(self, handle, tasks):
        seen = self.seen[handle.turn_id]

        async def read_events():
            async for event in handle.events(after=seen.events[-1].id if seen.events else None):
                seen.events.append(event)
                if event.type == "approval":
                    tasks.create_task(self._decide(event.approval))

        await insist(read_events)
        try:
            seen.result = await handle.result()
        except SteadycrewError as error:
            seen.result = error
        self.ended += 1

    async def _decide(self, approval):
        call = self._script.calls[approval.args["call"]]
        choice = call.decision if approval.kind == "tool" else call.after_crash
        answer = Answer(call.id, approval.kind, choice, approval.created_at.timestamp(), time.time())
        self._ledger.answers.append(answer)
        decide = self._client.reject if choice in ("reject", "refuse") else self._client.approve
        extra = {
            "edit": {"args": approval.args | {"amount": call.approved_amount}},
            "supply": {"value": SUPPLIED},
        }.get(choice, {})
        try:
            await decide(approval.id, by=APPROVER, **extra)
        except DecisionError as error:
            self.problems.append(f"{call.id}: its only decision was refused: {error}")
        except ServerError:
            with suppress(DecisionError):  # The first one had arrived after all.
                await insist(lambda: decide(approval.id, by=APPROVER, **extra))
