"""Two attempts make one gated call, through the real pipeline on real Redis, in an order that a seed picks.

Each command that an attempt sends is held until the schedule lets it through. The schedule also runs leases
out, loses replies, delivers old commands again, replaces attempts and answers the approvals.
"""

import asyncio
import random
import secrets
import time
from collections import Counter
from types import SimpleNamespace

from langchain_core.tools import StructuredTool

from steadycrew import load_crew
from steadycrew.activities.calls.tool_call import make_tool_call
from steadycrew.activities.calls.tool_request import Outcome, ToolRequest
from steadycrew.activities.context import StepContext
from steadycrew.activities.postponing import Postponement
from steadycrew.core.requests import input_record, ticket_for
from steadycrew.core.wire.protocol import Decision, Request
from steadycrew.core.wire.step_ids import StepId
from steadycrew.core.wire.steps import Assignment, Step
from steadycrew.core.wire.stored import Pin
from steadycrew.store import Store
from steadycrew.store.connection import Connection
from steadycrew.store.turn.head import Head
from steadycrew.store.turn.leases import Lease, LeaseLost

CALL = StepId("1-a/1.0")
CREW = "agents: {a: {tools: [tools:pay]}}\npolicy: {tools: {pay: {approval: always}}}"
TOOL = 'def pay() -> str:\n    "Pay."'
MOVES = {"send": 70, "lose_reply": 8, "send_again": 4, "expire": 7, "crash": 3, "decide": 8}


class HeldConnection(Connection):
    """Hands each request to the schedule, in place of sending it."""

    def __init__(self, real, held):
        self._real, self._held, self.keyring = real, held, real.keyring

    def hold(self, request):
        self._held.append((request, answer := asyncio.get_running_loop().create_future()))
        return answer

    async def do(self, *command):
        return await self.hold(lambda: self._real.do(*command))

    async def many(self, commands):
        return await self.hold(lambda: self._real.many(commands))

    async def lua(self, script, keys, *args):
        return await self.hold(lambda: self._real.lua(script, keys, *args))


class World:
    def __init__(self, store, crew, seed):
        self.store, self.crew, self.dice = store, crew, random.Random(seed)
        self.turn = store.turn(f"turn-{secrets.token_hex(6)}")
        self.marks = f"sc1:{{turn:{self.turn.id}}}:marks"
        self.held, self.sent, self.attempts = [[], []], [], [None, None]
        self.permissions = self.runs = 0
        self.just_started_by = None
        self.seen = Counter()

    async def begin(self):
        request = Request(message="Pay")
        await self.turn.create(ticket_for(self.turn.id, self.crew.name, request), input_record(request))
        await self.turn.claim("run", self.crew.version, "default")
        await self.turn.admit(Pin(), [])

    async def attempt(self, held):
        connection, lease = HeldConnection(self.store.connection, held), Lease(self.turn.id, CALL)

        async def pay(_):
            self.runs += 1
            self.just_started_by = lease.holder
            await connection.hold(lambda: asyncio.sleep(0))
            return Outcome("paid")

        runtime = SimpleNamespace(
            store=Store(connection),
            resources=None,
            newest={},
            notifier=SimpleNamespace(announce=lambda *_: asyncio.sleep(0, True)),
            threads=SimpleNamespace(hung=Counter()),
            workflows=SimpleNamespace(ask_to_recheck=lambda *_: asyncio.sleep(0, True)),
            background=SimpleNamespace(keep=lambda _: None, start=asyncio.create_task),
        )
        taken = await lease.take(connection, [])
        if taken is None or taken.record:
            return
        step = Step(turn=self.turn.id, id=CALL, assignment=Assignment(node="a"))
        context = StepContext(runtime, step, Head.parse(taken.head), self.crew.plan, self.crew, lease)
        tool = StructuredTool.from_function(lambda: "", name="pay", description="Pay.")
        try:
            await make_tool_call(context, ToolRequest(CALL, tool, {}, "id", pay, False, None), None)
        except Postponement:
            await lease.release(connection, forget_losses=True)
        except LeaseLost:
            self.seen["fenced"] += 1

    async def play(self, moves):
        # An attempt keeps the floor for a while, so that the other is often frozen for a long time.
        who = 0
        for _ in range(moves):
            who = who if self.dice.random() < 0.85 else 1 - who
            if self.attempts[who] is None or self.attempts[who].done():
                await self.crash(who)
            await getattr(self, self.dice.choices(list(MOVES), list(MOVES.values()))[0])(who)
            for _ in range(30):
                await asyncio.sleep(0)
            assert self.runs <= self.permissions
            if self.just_started_by:
                assert (await self.holder(), await self.record()) == (self.just_started_by, None)
                self.just_started_by = None
            if self.attempts[who].done() and await self.record():
                break

    async def record(self):
        return (await self.turn.journal.find([CALL])).get(CALL)

    async def send(self, who, times=1):
        if self.held[who]:
            request, answer = self.held[who].pop(0)
            self.sent = [*self.sent[-30:], request]
            results = [await request() for _ in range(times)]
            if not answer.done():
                answer.set_result(results[-1])

    async def lose_reply(self, who):
        await self.send(who, times=2)

    async def send_again(self, _):
        if self.sent:
            await self.dice.choice(self.sent)()

    async def holder(self):
        lease = await self.store.connection.do("HGET", self.marks, f"lease:{CALL}")
        return lease and lease.split()[0]

    async def expire(self, _):
        if holder := await self.holder():
            await self.store.connection.do("HSET", self.marks, f"lease:{CALL}", f"{holder} 0")

    async def crash(self, who):
        """Its requests are never answered, and so it does nothing more."""
        if self.attempts[who] and self.attempts[who].done():
            self.attempts[who].result()
        self.held[who] = []
        self.attempts[who] = asyncio.create_task(self.attempt(self.held[who]))

    async def decide(self, _):
        for pending in await self.turn.approvals.undecided():
            choice = "approve" if self.dice.random() < 0.8 else "reject"
            lease = Lease(self.turn.id, f"decide-{time.monotonic_ns()}")
            await lease.take(self.store.connection, [])
            decision = Decision(approval_id=pending.approval.id, decision=choice)
            await self.turn.approvals.decide(lease, pending, decision)
            self.permissions += choice == "approve"
            self.seen[f"{pending.approval.kind} {choice}"] += 1


async def test_a_call_starts_at_most_once_for_each_permission_to_start_it(lab):
    crew = load_crew(lab.write(CREW, {"tools.py": TOOL}))
    store, seen, before = (
        await Store.connect(lab.addresses["redis"], outage_timeout=0),
        Counter(),
        asyncio.all_tasks(),
    )
    for seed in range(100):
        world = World(store, crew, seed)
        await world.begin()
        await world.play(250)
        if record := await world.record():
            assert (record.text == "paid") <= (world.runs > 0), seed
            assert ("The call was not made" in record.text) <= (world.runs == 0), seed
        seen += world.seen + Counter({f"{world.runs} runs": 1})
        while abandoned := asyncio.all_tasks() - before:
            for task in abandoned:
                task.cancel()
            await asyncio.sleep(0)
    await store.close()
    wanted = ["fenced", "0 runs", "1 runs", "2 runs", "unknown_outcome approve", "unknown_outcome reject"]
    assert all(seen[what] for what in wanted), seen
