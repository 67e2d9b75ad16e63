"""Telling clients which crews a worker serves, and that it is alive."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Sequence

import structlog

from steadycrew.activities.own_store import OwnStore, StoreFailed
from steadycrew.core.records import CrewInfo
from steadycrew.core.secrets import describe
from steadycrew.crew.crew import Crew
from steadycrew.crew.models import key_variable
from steadycrew.store import Store

log = structlog.get_logger("steadycrew")

_REPORT_SECONDS = 2.0
_PRESENT_SECONDS = 6.0


def info_of(crew: Crew) -> CrewInfo:
    plan = crew.plan
    models = [
        model
        for node in plan.nodes.values()
        if node.model and node.kind == "loop"
        for model in node.model.with_fallbacks()
    ]
    variables = {key_variable(model, crew.environment) for model in models}
    return CrewInfo(
        name=crew.name,
        version=plan.version,
        on_busy=plan.session.on_busy,
        guards_input=plan.guards_input,
        takes_input=bool(plan.options),
        budget=plan.policy.budget,
        key_variables={name: bool(crew.environment.key(name)) for name in sorted(filter(None, variables))},
        has_store=crew.plugins.store is not None,
    )


@contextlib.asynccontextmanager
async def present(store: Store, crews: Sequence[Crew]) -> AsyncIterator[None]:
    worker = secrets.token_hex(6)

    async def report() -> None:
        while True:
            await asyncio.sleep(_REPORT_SECONDS)
            for crew in crews:
                try:
                    if not await store.crews.report_present(crew.plan, worker, _PRESENT_SECONDS):
                        await store.crews.register(info_of(crew), crew.plan)
                    await OwnStore(store, crew).forget_deleted()
                except Exception as error:
                    log.warning(
                        "upkeep failed",
                        crew=crew.name,
                        error=str(error) if isinstance(error, StoreFailed) else describe(error),
                    )

    for crew in crews:
        await store.crews.register(info_of(crew), crew.plan)
        await store.crews.report_present(crew.plan, worker, _PRESENT_SECONDS)
    reporting = asyncio.create_task(report())
    try:
        yield
    finally:
        reporting.cancel()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(
                asyncio.gather(*(store.crews.report_gone(crew.name, worker) for crew in crews)), 2
            )
