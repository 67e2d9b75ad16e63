"""What the product says once a run is over."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

import temporalio.client

from steadycrew.errors import NotFoundError
from tests.chaos.people.users import outcome_of

_AT_ONCE = 8
_READ_SECONDS = 30


@dataclass
class Records:
    """`outcomes` has each turn that ended, or its error, as a new reader gets it now."""

    open_workflows: list[str]
    inbox: list
    outcomes: dict
    listed: list
    sessions: dict
    audit: list
    budget: object


async def read_records(client, temporal_address, script, seen):
    # Reading a turn can tidy up after it, so what may have been left behind is looked for first.
    return Records(
        open_workflows=await _open_workflows(temporal_address),
        inbox=await _every_page(client.approvals),
        outcomes=await _outcomes(client, [name for name, one in seen.items() if one.result is not None]),
        listed=await _every_page(client.turns),
        sessions=await _sessions(client, script),
        audit=await _every_page(client.audit),
        budget=await client.budget("chaos"),
    )


async def _open_workflows(address):
    temporal = await temporalio.client.Client.connect(address)
    return [
        listed.id
        async for listed in temporal.list_workflows("ExecutionStatus = 'Running'")
        # The list lags, so each is asked for by itself.
        if (await temporal.get_workflow_handle(listed.id).describe()).close_time is None
    ]


async def _outcomes(client, names):
    seats = asyncio.Semaphore(_AT_ONCE)

    async def read(name):
        async with seats:
            try:
                return await asyncio.wait_for(outcome_of(client.turn(name)), _READ_SECONDS)
            except TimeoutError as error:
                return error

    return dict(zip(names, await asyncio.gather(*map(read, names)), strict=True))


async def _sessions(client, script):
    sessions = {}
    for name in script.sessions:
        with suppress(NotFoundError):
            sessions[name] = await client.session("chaos", name, limit=1000)
    return sessions


async def _every_page(read):
    page = await read("chaos")
    items = list(page.items)
    while page.next_cursor:
        page = await read("chaos", cursor=page.next_cursor)
        items += page.items
    return items
