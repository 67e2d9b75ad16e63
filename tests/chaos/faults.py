"""Which processes are killed, and when. Faults follow the turns' progress, so each meets a busy system."""

import asyncio
import random
import time
from dataclasses import dataclass

# A worker's death alone comes up most, since that is where the time to recover is measured.
KINDS = [
    ("worker",),
    ("redis",),
    ("temporal",),
    ("worker",),
    ("worker", "redis"),
    ("worker",),
    ("worker", "temporal"),
    ("redis", "temporal"),
    ("worker",),
    ("worker", "redis", "temporal"),
]
# Nothing else is killed for this long around a worker's death alone, or that would be measured too.
CALM_SECONDS = 12


@dataclass
class Fault:
    """Servers stay down for `seconds`. An `aimed` fault strikes while a gated call runs."""

    targets: tuple[str, ...]
    seconds: float
    aimed: bool
    struck_at: float = 0.0
    mended_at: float = 0.0
    worker: str | None = None

    @property
    def servers(self):
        return [target for target in self.targets if target != "worker"]


def plan(seed, count, outage):
    dice = random.Random(f"faults {seed}")
    faults = [
        Fault(KINDS[number % len(KINDS)], dice.uniform(0, 8), aimed=number == 0 or dice.random() < 0.6)
        for number in range(count)
    ]
    if outage:
        faults += [Fault((server,), outage, aimed=True) for server in ("redis", "temporal")]
    later = faults[1:]
    dice.shuffle(later)
    return faults[:1] + later


class Saboteur:
    def __init__(self, stage, users, script, ledger, seed, say):
        self._stage = stage
        self._users = users
        self._script = script
        self._ledger = ledger
        self._dice = random.Random(f"victims {seed}")
        self._say = say

    async def inflict(self, faults):
        """Each fault has an equal share of the turns, and strikes when half of those have been sent."""
        share = len(self._script.turns) / max(len(faults), 1)
        calm_from = 0.0
        for number, fault in enumerate(faults):
            if not fault.servers:
                await asyncio.sleep(calm_from - time.time())
            await self._users.allow(round(share * (number + 1)))
            await self._users.have_sent(int(share * (number + 0.5)))
            await self._strike(fault)
            if fault.servers:
                calm_from = fault.mended_at + CALM_SECONDS
            else:
                await asyncio.sleep(fault.struck_at + CALM_SECONDS - time.time())
        await self._users.allow(len(self._script.turns))

    async def _strike(self, fault):
        stage = self._stage
        victim = await self._worker_in_gated_call() if fault.aimed else None
        servers = [getattr(stage, name) for name in fault.servers]
        fault.struck_at = time.time()
        if "worker" in fault.targets:
            fault.worker = victim or self._dice.choice(sorted(stage.workers))
            await stage.kill_worker(fault.worker)
        await asyncio.gather(*(asyncio.to_thread(server.kill) for server in servers))
        down = f", down for {fault.seconds:.0f} s" if servers else ""
        self._say(f"{self._users.ended} turns done; kill -9 {' and '.join(fault.targets)}{down}")
        await asyncio.sleep(fault.seconds if servers else 0)
        await asyncio.gather(*(asyncio.to_thread(server.start) for server in servers))
        fault.mended_at = time.time()
        if fault.worker:
            await stage.add_worker()

    async def _worker_in_gated_call(self):
        """The next worker to start one, or None if the turns that were allowed end first."""
        seen = len(self._ledger.attempts())
        while self._users.busy:
            await asyncio.sleep(0.01)
            for attempt in self._ledger.attempts()[seen:]:
                seen += 1
                if attempt.kind == "tool" and self._script.calls[attempt.call].gated:
                    return attempt.worker
        return None
