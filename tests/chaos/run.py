"""One chaos run, from starting the servers to the report."""

import asyncio
import os
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from steadycrew import Client
from steadycrew.core.keyring import VARIABLE, new_key
from tests.chaos.aiming import Aim
from tests.chaos.checks import CHECKS
from tests.chaos.evidence import Evidence
from tests.chaos.faults import KINDS, plan
from tests.chaos.ledger import Ledger
from tests.chaos.model import Model
from tests.chaos.people.users import Users
from tests.chaos.records import read_records
from tests.chaos.report import Report
from tests.chaos.saboteur import Saboteur
from tests.chaos.script import Script
from tests.chaos.stage import staged
from tests.support.provider import Provider

# With no turn ending for this long, on top of any outage, those that are left count as stuck.
_STUCK_SECONDS = 90


@dataclass(frozen=True)
class Options:
    turns: int = 2000
    seed: int = 1
    workers: int = 3
    sessions: int = 12
    faults: int = 44
    kinds: tuple[str, ...] = tuple(KINDS)
    outage: float = 0
    local_steps: bool = False
    encrypted: bool = False
    no_waits: bool = False
    workers_from: Path | None = Path(__file__).parents[2]


async def chaos(options, folder, say=print):
    script = Script(options.seed, options.turns, waits=not options.no_waits)
    ledger = Ledger(folder / "ledger.jsonl")
    planned = plan(options.seed, options.faults, options.kinds, options.outage)
    aim = Aim(script, ledger, folder / "traps")
    code = options.workers_from and options.workers_from.resolve()
    keys = {VARIABLE: new_key() if options.encrypted else ""}
    with Provider() as provider, mock.patch.dict(os.environ, keys):
        provider.respond = model = Model(script, ledger)
        variables = {
            **keys,
            "CHAOS_PROVIDER": provider.url,
            "CHAOS_LEDGER": str(ledger.path),
            "CHAOS_TRAPS": str(folder / "traps"),
            "CHAOS_LOCAL_STEPS": str(options.local_steps).lower(),
            "CHAOS_WAITS": "" if options.no_waits else "true",
        }
        async with (
            staged(folder, ledger, options.workers, code, variables) as stage,
            await Client.connect(stage.temporal.address, stage.redis.url) as client,
        ):
            users = Users(client, script, ledger, options.sessions, aim.before_approval)
            saboteur = Saboteur(stage, users, model, aim, script, ledger, options.seed, say)
            began = time.monotonic()
            async with asyncio.TaskGroup() as tasks:
                running = [tasks.create_task(users.talk()), tasks.create_task(saboteur.inflict(planned))]
                await _until_done_or_stuck(running, users, _STUCK_SECONDS + options.outage)
            seconds = time.monotonic() - began
            records = await read_records(client, stage.temporal.address, script, users.seen)
    run = Evidence(script, ledger, users.seen, records)
    problems = {name: list(check(run)) for name, check in CHECKS.items()}
    problems["malformed requests to the model"] = provider.violations
    problems["faults that never ended"] = [str(fault) for fault in planned if not fault.mended_at]
    return Report(run, planned, problems, seconds)


async def _until_done_or_stuck(tasks, users, patience):
    ended = None
    while ended != users.ended:
        ended = users.ended
        await asyncio.wait(tasks, timeout=patience)
    for task in tasks:
        task.cancel()
