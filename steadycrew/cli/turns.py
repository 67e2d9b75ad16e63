"""The commands on turns: `send`, `watch`, `show`, `cancel`, `retry` and `turns`."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Annotated, Any

import typer

from steadycrew.cli import options as o
from steadycrew.cli.harness import DONE, with_client
from steadycrew.core.errors import SteadycrewError, UsageError

if TYPE_CHECKING:
    from steadycrew.cli.output import Output
    from steadycrew.client.client import Client
    from steadycrew.client.handle import TurnHandle
    from steadycrew.core.wire.data import Turn

app = typer.Typer()

NoWait = Annotated[bool, typer.Option("--no-wait", help="Return at once, without following the turn.")]
ErrorType = Annotated[
    str | None, typer.Option("--error", help="Only turns that failed with this type of error.")
]
_CANCEL_SECONDS = 15


async def _announce(client: Client, output: Output, turn: TurnHandle) -> None:
    from steadycrew.cli.following import waiting_for_worker

    state = await turn.state()
    output.document(state)
    output.result(turn.turn_id)
    if state.ended_at is None and not await client.workers(state.crew):
        output.note(waiting_for_worker(state.crew), "yellow")


@app.command()
def send(
    name: o.CrewName,
    message: o.Text = None,
    session: o.SessionId = None,
    user: o.UserId = None,
    tenant: o.TenantId = None,
    turn_id: o.OwnTurnId = None,
    inputs: o.Inputs = None,
    context: o.Contexts = None,
    attach: o.Attachments = None,
    max_steps: o.MaxSteps = None,
    approve: o.Approve = False,
    by: o.By = None,
    output_file: o.OutputFile = None,
    no_wait: NoWait = False,
    as_json: o.AsJson = False,
) -> None:
    """Start a turn on a served crew, and follow it."""

    async def command(client: Client, output: Output) -> int:
        from steadycrew.cli.following import Follower

        if no_wait and (approve or output_file):
            raise UsageError("--approve and --output need the turn to be followed. Leave out --no-wait.")
        given: dict[str, Any] = {
            "input": o.pairs(inputs, "--input"),
            "context": o.pairs(context, "--context"),
            "max_steps": max_steps,
        }
        content = o.message_content(message, attach)
        turn = await client.send(
            name, content, session_id=session, user_id=user, tenant_id=tenant, turn_id=turn_id, **given
        )
        if no_wait:
            await _announce(client, output, turn)
            return DONE
        output.note(f"Turn {turn.turn_id}" + (f": {turn.ui_url}" if turn.ui_url else ""))
        return await Follower(client, output, approve, by, output_file).follow(turn)

    with_client(command, as_json)


@app.command()
def watch(
    turn: o.TurnId,
    user: o.UserId = None,
    tenant: o.TenantId = None,
    by: o.By = None,
    output_file: o.OutputFile = None,
    as_json: o.AsJson = False,
) -> None:
    """Follow a turn to its end, or to its next approval."""

    async def command(client: Client, output: Output) -> int:
        from steadycrew.cli.following import Follower

        return await Follower(client, output, by=by, save_to=output_file).follow(
            client.turn(turn, user_id=user, tenant_id=tenant)
        )

    with_client(command, as_json)


@app.command()
def show(turn: o.TurnId, user: o.UserId = None, tenant: o.TenantId = None, as_json: o.AsJson = False) -> None:
    """Print a turn's state now."""

    async def command(client: Client, output: Output) -> None:
        from steadycrew.cli.following import waiting_for_worker
        from steadycrew.cli.rendering import describe_turn

        handle = client.turn(turn, user_id=user, tenant_id=tenant)
        state = await handle.state()
        output.document(state)
        output.result(describe_turn(state))
        if state.ended_at is None and not await client.workers(state.crew):
            output.note(waiting_for_worker(state.crew), "yellow")
        if handle.ui_url:
            output.note(f"In the Temporal UI: {handle.ui_url}")

    with_client(command, as_json)


@app.command()
def cancel(
    turn: o.TurnId, user: o.UserId = None, tenant: o.TenantId = None, as_json: o.AsJson = False
) -> None:
    """Stop a turn, and withdraw its approvals."""

    async def command(client: Client, output: Output) -> None:
        import asyncio

        handle = client.turn(turn, user_id=user, tenant_id=tenant)
        await handle.cancel()
        if await client.workers((await handle.state()).crew):
            with contextlib.suppress(SteadycrewError, TimeoutError):
                await asyncio.wait_for(handle.result(), _CANCEL_SECONDS)
        state = await handle.state()
        output.document(state)
        pending = "is asked to stop. It does so once a worker sees that, and any running tool has returned"
        output.result(f"Turn {turn} {f'is {state.status}' if state.ended_at else pending}.")

    with_client(command, as_json)


@app.command()
def retry(
    turn: Annotated[str | None, typer.Argument(metavar="[TURN]", help="A failed turn's id.")] = None,
    every: Annotated[
        bool, typer.Option("--all", help="Retry every failed turn that the filters match.")
    ] = False,
    crew: o.CrewFilter = None,
    error: ErrorType = None,
    since: o.Since = None,
    until: o.Until = None,
    user: o.UserId = None,
    tenant: o.TenantId = None,
    no_wait: NoWait = False,
    as_json: o.AsJson = False,
) -> None:
    """Finish a failed turn, or all that match. Nothing that was recorded is done again."""

    async def command(client: Client, output: Output) -> int:
        from steadycrew.cli.following import Follower
        from steadycrew.cli.retrying import retry_all

        if bool(turn) == every or (turn and (crew or error or since or until)):
            raise UsageError(
                "Give either a turn's id, or --all with any of --crew, --error, --since and --until."
            )
        if turn is None:
            filters = {
                "error": error,
                "since": o.moment(since),
                "until": o.moment(until),
                "user_id": user,
                "tenant_id": tenant,
            }
            return await retry_all(client, output, crew, filters, wait=not no_wait)
        handle = await client.retry(turn, user_id=user, tenant_id=tenant)
        if no_wait:
            await _announce(client, output, handle)
            return DONE
        return await Follower(client, output).follow(handle)

    with_client(command, as_json)


@app.command()
def turns(
    crew: o.CrewFilter = None,
    status: Annotated[
        str | None, typer.Option(help="queued, running, waiting, completed, failed or cancelled.")
    ] = None,
    error: ErrorType = None,
    since: o.Since = None,
    until: o.Until = None,
    session: o.SessionId = None,
    user: o.UserId = None,
    tenant: o.TenantId = None,
    limit: o.Limit = 50,
    cursor: o.Cursor = None,
    as_json: o.AsJson = False,
) -> None:
    """List turns across crews, newest first."""

    async def command(client: Client, output: Output) -> None:
        owner: dict[str, Any] = {"session_id": session, "user_id": user, "tenant_id": tenant}
        page = await client.turns(
            crew,
            status=status,
            error=error,
            since=o.moment(since),
            until=o.moment(until),
            limit=limit,
            cursor=cursor,
            **owner,
        )
        output.document(page)
        output.table(
            ("TURN", "CREW", "STATUS", "STARTED", "SESSION", "USER", "ERROR"),
            [*map(_row, page.items)],
            "No turns.",
            page.next_cursor,
        )

    with_client(command, as_json)


def _row(turn: Turn) -> tuple[object, ...]:
    started = f"{turn.started_at.astimezone():%Y-%m-%d %H:%M:%S}"
    return (
        turn.turn_id,
        turn.crew,
        turn.status,
        started,
        turn.session_id,
        turn.user_id,
        turn.error and turn.error.type,
    )
