"""The work behind `steadycrew retry --all`: retrying many failed turns, and reporting how each ends."""

from __future__ import annotations

import asyncio
import contextlib
from collections import Counter
from collections.abc import Sequence

from steadycrew.cli.execution import DONE, FAILED, WAITING
from steadycrew.cli.output import Output
from steadycrew.cli.rendering import waiting_for_worker
from steadycrew.client.client import Client
from steadycrew.client.handle import TurnHandle
from steadycrew.core.errors import NotFoundError, SteadycrewError, TurnConflictError
from steadycrew.core.wire.data import ErrorInfo, Turn

_MAX_CONCURRENT_TURNS = 50
_POLL_SECONDS = 2.0


async def retry_all(client: Client, output: Output, newest_first: Sequence[Turn], *, wait: bool) -> int:
    """Retry the failed turns, and return the exit code."""
    for crew in sorted({turn.crew for turn in newest_first}):
        if not await client.workers(crew):
            output.note(waiting_for_worker(crew), "yellow")
    limiter = asyncio.Semaphore(_MAX_CONCURRENT_TURNS)
    refused: dict[str, ErrorInfo] = {}

    async def restart(failed: Turn) -> None:
        async with limiter:
            try:
                await client.retry(failed.turn_id)
            except (TurnConflictError, NotFoundError) as error:
                refused[failed.turn_id] = ErrorInfo.of(error)
                output.note(error.message, "red")

    async def outcome(failed: Turn) -> Turn:
        if failed.turn_id in refused:
            return failed
        async with limiter:
            turn = client.turn(failed.turn_id)
            state = await _wait_until_settled(turn) if wait else await turn.state()
        output.result(f"{state.turn_id}  {state.status}" + (f"  {state.error.type}" if state.error else ""))
        return state.model_copy(update={"messages": [], "steps": []})

    # All are restarted before any is waited for, so they finish even if this command is stopped.
    oldest_first = newest_first[::-1]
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
        output.note("`steadycrew show TURN` says what each waits for.", "yellow")
    if any(turn.error for turn in turns):
        return FAILED
    return WAITING if wait and counts["waiting"] else DONE


async def _wait_until_settled(turn: TurnHandle) -> Turn:
    """The turn's state once it has ended, or waits."""
    while (state := await turn.state()).status in ("queued", "running"):
        # `result` returns as soon as the turn ends. Only polling shows that it waits.
        with contextlib.suppress(SteadycrewError, TimeoutError):
            await asyncio.wait_for(turn.result(), _POLL_SECONDS)
    return state
