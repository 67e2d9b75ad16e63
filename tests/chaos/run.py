"""One chaos run, from starting the servers to the report."""

import asyncio
import statistics
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

import temporalio.client

from steadycrew import Client
from steadycrew.errors import NotFoundError
from tests.chaos import faults, recovery
from tests.chaos.ledger import Ledger
from tests.chaos.model import Model
from tests.chaos.script import Script
from tests.chaos.stage import staged
from tests.chaos.users import Users
from tests.chaos.verdict import CHECKS, Evidence
from tests.support.provider import Provider

RECOVERY_TARGET_SECONDS = 10
# With no turn ending for this long, on top of any outage, those that are left count as stuck.
_STUCK_SECONDS = 90
_PROBLEMS_SHOWN = 10


@dataclass(frozen=True)
class Options:
    turns: int = 1000
    seed: int = 1
    workers: int = 3
    sessions: int = 12
    faults: int = 20
    outage: float = 0
    local_steps: bool = False


@dataclass
class Report:
    run: Evidence
    faults: list[faults.Fault]
    problems: dict[str, list[str]]
    seconds: float

    @property
    def recoveries(self):
        """For each death of a worker alone, the seconds until the last of the turns had gone on."""
        deaths = [fault.struck_at for fault in self.faults if fault.worker and not fault.servers]
        return list(filter(None, (recovery.delay_after(self.run, death) for death in deaths)))

    @property
    def passed(self):
        return not any(self.problems.values()) and max(self.recoveries, default=0) <= RECOVERY_TARGET_SECONDS

    def __str__(self):
        run = self.run
        made = [attempts for attempts in run.attempts.values() if attempts]
        struck = [fault for fault in self.faults if fault.struck_at]
        lines = [
            f"{len(run.completed)} of {len(run.script.turns)} turns completed in {self.seconds:.0f} s",
            f"kill -9: {_tally(target for fault in struck for target in fault.targets)}",
            f"calls: {_tally(attempts[0].kind for attempts in made)}",
            f"made again: {_tally(again.kind for attempts in made for again in attempts[1:])}",
            f"approvals: {_tally(one.choice for one in run.answers if one.kind == 'tool')}",
            f"unknown outcomes: {_tally(one.choice for one in run.answers if one.kind != 'tool')}",
        ]
        for name, found in self.problems.items():
            lines += [f"{name}: {len(found)}", *(f"    {line}" for line in found[:_PROBLEMS_SHOWN])]
        if times := self.recoveries:
            lines.append(
                f"from a worker's death until all turns had gone on: median {statistics.median(times):.1f} s,"
                f" longest {max(times):.1f} s, of {len(times)} deaths (target: {RECOVERY_TARGET_SECONDS} s)"
            )
        for fault in struck:
            if fault.servers and (delay := recovery.delay_after(run, fault.mended_at)):
                down = fault.mended_at - fault.struck_at
                lines.append(
                    f"{' and '.join(fault.targets)} down for {down:.0f} s: all went on within {delay:.1f} s"
                )
        return "\n".join([*lines, "PASSED" if self.passed else "FAILED"])


def _tally(names):
    return ", ".join(f"{count} {name}" for name, count in sorted(Counter(names).items())) or "none"


async def chaos(options, folder, say=print):
    script, ledger = Script(options.seed, options.turns), Ledger(folder / "ledger.jsonl")
    planned = faults.plan(options.seed, options.faults, options.outage)
    with Provider() as provider:
        provider.respond = model = Model(script, ledger)
        variables = {
            "CHAOS_PROVIDER": provider.url,
            "CHAOS_LEDGER": str(ledger.path),
            "CHAOS_LOCAL_STEPS": str(options.local_steps).lower(),
        }
        async with (
            staged(folder, options.workers, **variables) as stage,
            await Client.connect(stage.temporal.address, stage.redis.url) as client,
        ):
            users, began = Users(client, script, ledger, options.sessions), time.monotonic()
            saboteur = faults.Saboteur(stage, users, script, ledger, options.seed, say)
            async with asyncio.TaskGroup() as tasks:
                running = [tasks.create_task(users.talk()), tasks.create_task(saboteur.inflict(planned))]
                await _until_done_or_stuck(running, users, _STUCK_SECONDS + options.outage)
            seconds = time.monotonic() - began
            records = await _read_records(client, stage.temporal.address, script)
    run = Evidence(script, ledger.by_call(), ledger.answers, stage.deaths, users.seen, **records)
    problems = {name: list(check(run)) for name, check in CHECKS.items()}
    problems["wrong conversations sent to the model"] = model.problems + provider.violations
    problems["decisions refused"] = users.problems
    return Report(run, planned, problems, seconds)


async def _until_done_or_stuck(tasks, users, patience):
    ended = None
    while ended != users.ended:
        ended = users.ended
        await asyncio.wait(tasks, timeout=patience)
    for task in tasks:
        task.cancel()


async def _read_records(client, temporal_address, script):
    temporal, sessions, open_workflows = await temporalio.client.Client.connect(temporal_address), {}, []
    for name in script.sessions:
        with suppress(NotFoundError):
            sessions[name] = await client.session("chaos", name, limit=1000)
    async for listed in temporal.list_workflows("ExecutionStatus = 'Running'"):
        # The list lags, so each is asked for by itself.
        if (await temporal.get_workflow_handle(listed.id).describe()).close_time is None:
            open_workflows.append(listed.id)
    return {
        "sessions": sessions,
        "audit": await _every_page(client.audit),
        "budget": await client.budget("chaos"),
        "inbox": await _every_page(client.approvals),
        "listed": [turn.turn_id for turn in await _every_page(client.turns)],
        "open_workflows": open_workflows,
    }


async def _every_page(read):
    page = await read("chaos")
    items = list(page.items)
    while page.next_cursor:
        page = await read("chaos", cursor=page.next_cursor)
        items += page.items
    return items
