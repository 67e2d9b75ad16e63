"""Retrying every failed turn that a filter matches."""

from __future__ import annotations

import asyncio
import contextlib
from collections import Counter
from typing import Any

from steadycrew.client.cli.following import waiting_for_worker
from steadycrew.client.cli.output import Output
from steadycrew.client.client import Client
from steadycrew.core.data import ErrorInfo, Turn
from steadycrew.core.errors import TurnConflictError

_AT_ONCE = 50
_LOOK_SECONDS = 0.5


async def retry_matching(
    client: Client, output: Output, crew: str | None, filters: dict[str, Any], *, wait: bool
) -> bool:
    """Returns whether none was refused, and none failed again."""
    page = await client.turns(crew, status="failed", limit=1_000_000, **filters)
    for name in sorted({turn.crew for turn in page.items}):
        if not await client.workers(name):
            output.note(waiting_for_worker(name), "yellow")
    gate, refused = asyncio.Semaphore(_AT_ONCE), {}

    async def retry(failed: Turn) -> Turn:
        async with gate:
            try:
                handle = await client.retry(failed.turn_id)
            except TurnConflictError as error:
                refused[failed.turn_id] = ErrorInfo.of(error)
                output.note(error.message, "red")
                return failed
            while (state := await handle.state()).status in ("queued", "running") and wait:
                with contextlib.suppress(Exception):
                    await asyncio.wait_for(handle.result(), _LOOK_SECONDS)
            output.result(
                f"{state.turn_id}  {state.status}" + (f"  {state.error.type}" if state.error else "")
            )
            return state.model_copy(update={"messages": [], "steps": []})

    turns = await asyncio.gather(*map(retry, reversed(page.items)))
    counts = Counter("refused" if turn.turn_id in refused else turn.status for turn in turns)
    output.note(
        ", ".join(f"{count} {status}" for status, count in counts.items()) or "No failed turn matches."
    )
    items = [turn.model_dump(mode="json") for turn in turns]
    output.document(
        {
            "items": items,
            "next_cursor": None,
            "refused": {name: error.model_dump() for name, error in refused.items()},
        }
    )
    return not any(turn.error for turn in turns)
