"""Running cases. Each is a fork with no original, on a worker and on servers that production doesn't see."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import dataclasses
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import Any
from urllib.parse import urlsplit

import temporalio.client

from steadycrew.cases.format import Case
from steadycrew.cases.from_turn import used
from steadycrew.cases.reading import CaseInFile
from steadycrew.cases.to_seed import request_of, seed_of
from steadycrew.client.access import Viewer
from steadycrew.client.connections import OUTAGE_TIMEOUT_SECONDS, Connections
from steadycrew.client.forking import start_fork
from steadycrew.client.handle import TurnHandle
from steadycrew.client.sending import new_turn_id
from steadycrew.core.errors import SteadycrewError, TurnConflictError
from steadycrew.core.limits import CASE_SECONDS
from steadycrew.core.wire.data import Turn
from steadycrew.core.wire.stored import Fork
from steadycrew.crew.code.calling import call_user_code
from steadycrew.crew.compile.mcp_tools import servers_used
from steadycrew.crew.crew import Crew
from steadycrew.crew.startup import check_keys
from steadycrew.evals.differences import differences
from steadycrew.evals.fitting import check_cases_fit
from steadycrew.evals.results import CaseResult, Run
from steadycrew.providers.prices import cost_of
from steadycrew.turns.forks.past import slot_history
from steadycrew.turns.forks.recording import read_recording
from steadycrew.worker.connecting import connect, standing_in
from steadycrew.worker.local.servers import Servers
from steadycrew.worker.worker import Worker

Lifespan = Callable[[], AbstractAsyncContextManager[Any]]


class Eval:
    """Making one checks the cases against the crew, which needs no server."""

    def __init__(
        self,
        crew: Crew,
        cases: Sequence[CaseInFile],
        *,
        repeat: int = 1,
        jobs: int = 1,
        timeout: float = CASE_SECONDS,
        lifespan: Lifespan | None = None,
    ) -> None:
        check_cases_fit(crew, cases, has_all_tools=not servers_used(crew.plan))
        if not crew.plan.is_verified_task:  # A verified task has a mode that needs no model.
            check_keys(crew)
        self._crew = _cut_off_from_production(crew)
        self._cases = cases
        self._repeat, self._jobs, self._timeout = repeat, jobs, timeout
        self._lifespan = lifespan

    async def run(
        self, servers: Servers, on_run: Callable[[Run], None] = lambda run: None
    ) -> list[CaseResult]:
        """`servers` must be throwaway ones, since the worker registers its version there."""
        free = asyncio.Semaphore(self._jobs)

        async def run_once(case: Case) -> Run:
            async with free:
                run = await self._run_case(connections, case)
            on_run(run)
            return run

        async with self._serving(servers) as connections:
            if servers_used(self._crew.plan):
                check_cases_fit(self._crew, self._cases, has_all_tools=True)
            try:
                async with asyncio.TaskGroup() as tasks:
                    runs = [
                        [tasks.create_task(run_once(one.case)) for _ in range(self._repeat)]
                        for one in self._cases
                    ]
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
        return [
            CaseResult(one, [task.result() for task in own])
            for one, own in zip(self._cases, runs, strict=True)
        ]

    @contextlib.asynccontextmanager
    async def _serving(self, servers: Servers) -> AsyncIterator[Connections]:
        # An address alone would be given the namespace, key and TLS that the environment has for production.
        temporal, redis = await temporalio.client.Client.connect(servers.temporal_address), servers.redis_url
        worker = Worker(self._crew, temporal=temporal, redis=redis, lifespan=self._lifespan, drain_seconds=0)
        # A `Client` that the crew's code makes gets an empty database. In the environment's it would act on
        # production, and in the worker's it could send a turn that is no fork, and so runs tools.
        empty = dataclasses.replace(servers, redis_url=urlsplit(redis)._replace(path="/1").geturl())
        async with AsyncExitStack() as stack:
            stack.enter_context(standing_in(empty))
            await stack.enter_async_context(worker)
            yield Connections(await connect(stack, temporal, redis, outage_timeout=OUTAGE_TIMEOUT_SECONDS))

    async def _run_case(self, connections: Connections, case: Case) -> Run:
        crew, turn_id, began = self._crew, new_turn_id(), time.monotonic()
        seed, limit = seed_of(case, crew.plugins.counter.count), case.timeout or self._timeout
        await start_fork(connections, crew.name, turn_id, request_of(case), Fork(version=crew.version), seed)
        turn = await _ended_within(TurnHandle(connections, turn_id, Viewer()), limit)
        seconds, stored = time.monotonic() - began, connections.store.turn(turn_id)
        if turn.ended_at is None:
            found = [f"timeout: the turn hadn't ended after {limit:g} s. Give the case a longer `timeout`."]
        else:
            store, head, contents = connections.store, await stored.head(), await stored.journal.everything()
            happened = await read_recording(store, head, contents, await slot_history(store, head))
            found = differences(case, turn, used(happened), _priced_models(crew))
            if case.expect.check and (fault := await self._own_check(case.expect.check, turn, limit)):
                found.append(f"check: {case.expect.check} {fault}")
        withheld = {step.id for step in turn.steps if step.origin == "withheld"}
        events = [one for one in await stored.events.everything() if one.step not in withheld]
        warnings = [one.text or "" for one in events if one.type == "warning"]
        retries = [f"A step was retried: {one.reason}" for one in events if one.type == "retry"]
        return Run(turn, found, list(dict.fromkeys([*warnings, *retries])), seconds)

    async def _own_check(self, path: str, turn: Turn, seconds: float) -> str | None:
        code = self._crew.code
        try:
            async with asyncio.timeout(seconds) as limit:
                verdict = await call_user_code(code.function(path), turn.model_copy(deep=True))
            return None if verdict is None or verdict else f"returned {verdict!r:.80}"
        except (asyncio.CancelledError, KeyboardInterrupt):
            raise
        except BaseException as error:  # What `pytest.fail` raises is no `Exception`.
            return f"took over {seconds:g} s" if limit.expired() else f"raised {code.blame(error)}"


def _cut_off_from_production(crew: Crew) -> Crew:
    """A copy that has no schedules, no webhooks and no `session.store`."""
    apart = copy.copy(crew)
    apart.plan = crew.plan.edited(schedules={}, notify={})
    apart.plugins = dataclasses.replace(crew.plugins, store=None)
    return apart


def _priced_models(crew: Crew) -> set[str]:
    chosen = [node.model for node in crew.plan.nodes.values() if node.model]
    return {one.name for model in chosen for one in model.with_fallbacks() if cost_of(one, 1, 1) is not None}


async def _ended_within(handle: TurnHandle, seconds: float) -> Turn:
    """A turn that takes longer is returned as it stands, and cancelled."""
    try:
        async with asyncio.timeout(seconds):
            return await handle.result()
    except SteadycrewError as error:
        if error.turn is None:
            raise
        return error.turn
    except TimeoutError:
        turn = await handle.state()
        with contextlib.suppress(TurnConflictError):
            await handle.cancel()
        return turn
