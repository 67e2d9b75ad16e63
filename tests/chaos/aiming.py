"""Finding the worker that is at a gated call, which is where a fault can do the most harm."""

import asyncio
import time

from tests.chaos.script import turn_of

_POLL_SECONDS = 0.01


class Aim:
    """Each search returns a worker's name, or None if `give_up()` comes true first."""

    def __init__(self, script, ledger, traps):
        self._script = script
        self._ledger = ledger
        self._traps = traps
        self._wanted = None
        self.trapped_call = None
        traps.mkdir()

    async def worker_in_gated_call(self, give_up):
        seen = len(self._ledger.attempts())
        while not give_up():
            await asyncio.sleep(_POLL_SECONDS)
            for attempt in self._ledger.attempts()[seen:]:
                seen += 1
                if attempt.approver:
                    return attempt.worker
        return None

    async def worker_frozen_at(self, place, agents, give_up):
        """Set a trap for the next call of one of `agents` that is approved.

        No signal from outside could hit so short a moment. So the trap is a file, and the worker that finds
        it freezes itself: see crew/tools.py.
        """
        self._wanted = (place, agents)
        while not give_up() and not self._sprung():
            await asyncio.sleep(_POLL_SECONDS)
        self._wanted = None
        for unused in self._traps.glob(f"{place} *"):
            unused.unlink(missing_ok=True)
        if sprung := self._sprung():
            sprung.unlink()
        return sprung and sprung.name.removeprefix("sprung by ")

    def before_approval(self, call):
        """The approver calls this just before a plain approval."""
        if self._wanted:
            place, agents = self._wanted
            # Each vote makes a step validate its arguments again, which would spring this trap too early.
            too_early = place == "before-start" and self._script.calls[call].is_ruled
            if self._script.turns[turn_of(call)].agent in agents and not too_early:
                self._wanted, self.trapped_call = None, call
                (self._traps / f"{place} {call.replace('/', ' ')}").touch()

    def _sprung(self):
        return next(self._traps.glob("sprung by *"), None)


def after(seconds):
    """A condition that comes true in that many seconds."""
    deadline = time.monotonic() + seconds
    return lambda: time.monotonic() > deadline
