"""Retrying every failed turn that a filter matches."""

from __future__ import annotations

import asyncio
import contextlib
from collections import Counter
from typing import Any

from steadycrew.cli.following import waiting_for_worker
from steadycrew.cli.harness import DONE, FAILED, WAITING
from steadycrew.cli.output import Output
from steadycrew.client.client import Client
from steadycrew.client.handle import TurnHandle
from steadycrew.core.errors import NotFoundError, SteadycrewError, TurnConflictError
from steadycrew.core.wire.data import ErrorInfo, Turn

_AT_ONCE = 50
_LOOK_SECONDS = 2.0


async def retry_all(
    client: Client, output: Output, crew: str | None, filters: dict[str, Any], *, wait: bool
) -> int:
    """Returns the exit code."""
    page = await client.turns(crew, status="failed", limit=1_000_000, **filters)
    for name in sorted({turn.crew for turn in page.items}):
        if not await client.workers(name):
            output.note(waiting_for_worker(name), "yellow")
    gate = asyncio.Semaphore(_AT_ONCE)
    refused: dict[str, ErrorInfo] = {}

    async def restart(failed: Turn) -> None:
        async with gate:
            try:
                await client.retry(failed.turn_id)
            except (TurnConflictError, NotFoundError) as error:
                refused[failed.turn_id] = ErrorInfo.of(error)
                output.note(error.message, "red")

    async def outcome(failed: Turn) -> Turn:
        if failed.turn_id in refused:
            return failed
        async with gate:
            state = await _settled(client.turn(failed.turn_id), wait=wait)
        output.result(f"{state.turn_id}  {state.status}" + (f"  {state.error.type}" if state.error else ""))
        return state.model_copy(update={"messages": [], "steps": []})

    # All are restarted before any is waited for, so they finish even if this command is stopped.
    oldest_first = page.items[::-1]
    await asyncio.gather(*map(restart, oldest_first))
    turns = await asyncio.gather(*map(outcome, oldest_first))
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
    if counts["waiting"]:
        output.note("`steadycrew approvals` lists what they wait for.", "yellow")
    return FAILED if any(turn.error for turn in turns) else WAITING if counts["waiting"] and wait else DONE


async def _settled(turn: TurnHandle, *, wait: bool) -> Turn:
    """The turn once it has ended, or waits for a person."""
    while (state := await turn.state()).status in ("queued", "running") and wait:
        with contextlib.suppress(SteadycrewError, TimeoutError):
            await asyncio.wait_for(turn.result(), _LOOK_SECONDS)
    return state
