"""The users: they send turns and follow their events, which they pass on to the approvers and the bank."""

import asyncio
import time
from dataclasses import dataclass, field

from steadycrew.errors import SteadycrewError
from tests.chaos.people.approvers import Approvers
from tests.chaos.people.bank import Bank
from tests.chaos.people.patience import insist
from tests.chaos.script import call_of


@dataclass
class Seen:
    """What one turn's user saw. `result` is the turn, or the error that it ended in."""

    sent_at: float
    ended_at: float = float("inf")
    events: list = field(default_factory=list)
    stream_error: Exception | None = None
    result: object = None


async def outcome_of(handle):
    try:
        return await handle.result()
    except SteadycrewError as error:
        return error


class Users:
    def __init__(self, client, script, ledger, at_once, before_approval):
        self.seen: dict[str, Seen] = {}
        self.ended = 0
        self.approvers = Approvers(client, script, ledger, before_approval)
        self._client = client
        self._script = script
        self._sessions = list(script.sessions.values())
        self._bank = Bank(client, script, ledger)
        self._seats = asyncio.Semaphore(at_once)
        self._total = len(script.turns)
        self._allowed = self._sent = 0
        self._changed = asyncio.Condition()

    @property
    def busy(self):
        return self._sent < self._allowed or self.ended < len(self.seen)

    @property
    def finished(self):
        return self._sent == self._total and not self.busy

    async def allow(self, turns):
        async with self._changed:
            self._allowed = min(max(self._allowed, turns), self._total)
            self._changed.notify_all()

    async def keep_busy(self):
        """Until cancelled, allow a few more turns whenever those that were allowed have ended."""
        while True:
            if not self.busy:
                await self.allow(self._allowed + 3)
            await asyncio.sleep(0.05)

    async def have_sent(self, turns):
        async with self._changed:
            await self._changed.wait_for(lambda: self._sent >= turns)

    async def finish_those_under_way(self):
        under_way = [seen for seen in self.seen.values() if seen.result is None]
        while any(seen.result is None for seen in under_way):
            await asyncio.sleep(0.1)

    async def talk(self):
        async with asyncio.TaskGroup() as sessions:
            for turns in self._sessions:
                sessions.create_task(self._session(turns))

    async def run_alone(self, turn):
        """Send one more turn at once, outside the allowance, and wait for its end."""
        async with asyncio.TaskGroup() as tasks:
            if handle := await self._send(turn):
                await self._follow(handle, tasks)

    async def _session(self, turns):
        async with self._seats, asyncio.TaskGroup() as tasks:
            for turn in turns:
                await self._wait_until_allowed()
                if handle := await self._send(turn):
                    following = tasks.create_task(self._follow(handle, tasks))
                    if not turn.hasty:
                        await following

    async def _wait_until_allowed(self):
        async with self._changed:
            await self._changed.wait_for(lambda: self._sent < self._allowed)
            self._sent += 1
            self._changed.notify_all()

    async def _send(self, turn):
        seen = self.seen[turn.id] = Seen(time.time())
        ids = {"turn_id": turn.id, "session_id": turn.session, "user_id": turn.user, "tenant_id": turn.tenant}
        await self._bank.before_turn(turn)
        try:
            return await insist(lambda: self._client.send("chaos", f"Please {turn.id}", **ids))
        except SteadycrewError as error:
            self._end(seen, error)
            return None

    async def _follow(self, handle, tasks):
        seen = self.seen[handle.turn_id]

        async def read_events():
            async for event in handle.events(after=seen.events[-1].id if seen.events else None):
                seen.events.append(event)
                if event.type == "approval":
                    tasks.create_task(self.approvers.decide(event.approval))
                elif event.type == "tool_call" and event.tool == "remit":
                    tasks.create_task(self._bank.on_start(self._script.calls[call_of(event.args)]))
                elif event.type == "wait" and event.wait.key:
                    call = self._script.calls[event.wait.key.removeprefix("payment:")]
                    tasks.create_task(self._bank.on_wait(call))

        try:
            await insist(read_events)
        except SteadycrewError as error:
            seen.stream_error = error
        self._end(seen, await outcome_of(handle))

    def _end(self, seen, result):
        seen.result, seen.ended_at = result, time.time()
        self.ended += 1
