"""Making the planned faults happen, one at a time. They follow the turns, so each meets a busy system."""

import asyncio
import random
import time
from contextlib import ExitStack, suppress

from tests.chaos.aiming import after
from tests.chaos.ledger import Deploy
from tests.chaos.rollback import writes_lost
from tests.chaos.script import AGENTS, turn_of

_AIM_SECONDS = 20
# A worker that was away can still hold a turn up for a moment after it is back or replaced.
_AFTERMATH_SECONDS = 2
_SETTLE_SECONDS = 30
_TAKE_OVER_SECONDS = 30
_RECORD_SECONDS = 1.5


class Saboteur:
    def __init__(self, stage, users, model, aim, script, ledger, seed, say):
        self._stage = stage
        self._workers = stage.workers
        self._users = users
        self._model = model
        self._aim = aim
        self._script = script
        self._ledger = ledger
        self._dice = random.Random(f"victims {seed}")
        self._say = say
        self._share = (0, 0)

    async def inflict(self, faults):
        """Each fault has a share of the turns, and strikes when a quarter of those have been sent."""
        turns = len(self._script.turns)
        shares = sum(fault.share for fault in faults)
        for fault in faults:
            self._share = (self._share[1], self._share[1] + turns * fault.share / shares)
            await self._let_in(0.25)
            if fault.kind != "deploy":
                await self._users.allow(round(self._share[1]))
            await self._method_for(fault.kind)(fault)
            fault.mended_at = fault.mended_at or time.time()
            await self._settle()
        await self._users.allow(turns)

    def _method_for(self, kind):
        return {
            "kill-worker": self._kill,
            "kill-server": self._kill,
            "freeze": self._freeze,
            "freeze-before-call": self._freeze_before_call,
            "freeze-in-call": self._freeze,
            "partition": self._cut_off,
            "black-hole": self._cut_off,
            "rollback": self._roll_back,
            "poison": self._poison,
            "deploy": self._deploy,
        }[kind]

    async def _kill(self, fault):
        victim = await self._victim(fault)
        servers = [getattr(self._stage, name) for name in fault.targets if name != "worker"]
        self._announce(fault)
        if "worker" in fault.targets:
            await self._workers.kill(victim)
        await asyncio.gather(*(asyncio.to_thread(server.kill) for server in servers))
        await asyncio.sleep(fault.seconds)
        await asyncio.gather(*(asyncio.to_thread(server.start) for server in servers))
        fault.mended_at = time.time()
        if "worker" in fault.targets:
            await self._workers.add()

    async def _freeze(self, fault):
        await self._freeze_worker(await self._victim(fault), fault)

    async def _freeze_worker(self, victim, fault):
        self._announce(fault)
        trapped = fault.aimed and fault.targets == ("after-start",)
        with self._users.approvers.hesitating(), self._workers.frozen(victim, by_itself=trapped):
            await asyncio.sleep(fault.seconds)

    async def _freeze_before_call(self, fault):
        """The worker wakes at the worst time: another has made its call, and the turn is still running."""
        victim, call = await self._victim(fault), self._aim.trapped_call
        if not fault.aimed:
            await self._freeze_worker(victim, fault)
            return
        self._announce(fault)
        with self._model.holding(turn_of(call)):
            with self._workers.frozen(victim, by_itself=True):
                too_late = after(_TAKE_OVER_SECONDS)
                while not (too_late() or any(one.call == call for one in self._ledger.attempts())):
                    await asyncio.sleep(0.1)
                await asyncio.sleep(max(fault.struck_at + fault.seconds - time.time(), _RECORD_SECONDS))
            fault.seconds = time.time() - fault.struck_at
            await asyncio.sleep(_AFTERMATH_SECONDS)

    async def _cut_off(self, fault):
        victim, silently = await self._victim(fault), fault.kind == "black-hole"
        self._announce(fault)
        with self._users.approvers.hesitating(), ExitStack() as cuts:
            for server in fault.targets:
                cuts.enter_context(self._workers.cut_off(victim, server, silently=silently))
            await asyncio.sleep(fault.seconds)

    async def _roll_back(self, fault):
        async with writes_lost(self._stage.redis, self._ledger):
            await asyncio.sleep(fault.seconds)
            fault.aimed = fault.aimed and bool(await self._aim.worker_in_gated_call(after(2)))
            self._announce(fault)

    async def _poison(self, fault):
        count = len(self._workers.names)
        self._announce(fault)
        await self._users.run_alone(self._script.add_poison_turn(*fault.targets))
        await self._workers.all_serving(count)

    async def _deploy(self, fault):
        """One at a time, a new worker starts, serves some turns beside the old ones, and replaces one."""
        old, launched = self._workers.names, time.time()
        self._announce(fault)
        self._workers.version += 1
        for number, name in enumerate(old):
            await self._workers.add()
            if number == 0:
                self._ledger.deploys.append(Deploy(self._workers.version, launched, time.time()))
            await self._let_in(0.25 + 0.75 * (number + 1) / len(old))
            await self._workers.drain(name)

    async def _victim(self, fault):
        found = None
        if fault.aimed:
            # In a short run, the fault's own share of the turns may have no call to aim at.
            more_turns = asyncio.create_task(self._users.keep_busy())
            try:
                found = await self._take_aim(fault)
            finally:
                more_turns.cancel()
        fault.aimed = bool(found)
        return found or self._dice.choice(self._workers.names)

    async def _take_aim(self, fault):
        too_late = after(_AIM_SECONDS)

        def give_up():
            return too_late() or self._users.finished

        if fault.kind == "freeze-before-call":
            return await self._aim.worker_frozen_at("before-start", fault.targets, give_up)
        if fault.targets == ("after-start",):
            return await self._aim.worker_frozen_at("after-start", AGENTS, give_up)
        return await self._aim.worker_in_gated_call(give_up)

    def _announce(self, fault):
        fault.struck_at = time.time()
        self._say(f"{self._users.ended} turns done; {fault}")

    async def _let_in(self, fraction):
        """Return when that much of this fault's share has been sent."""
        first, last = self._share
        turns = round(first + (last - first) * fraction)
        await self._users.allow(turns)
        await self._users.have_sent(turns)

    async def _settle(self):
        """Let the turns that met a fault end before the next, so that each check knows which fault it was."""
        await asyncio.sleep(_AFTERMATH_SECONDS)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._users.finish_those_under_way(), _SETTLE_SECONDS)
