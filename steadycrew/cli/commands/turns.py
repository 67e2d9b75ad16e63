"""The commands on turns: `send`, `watch`, `show`, `cancel`, `retry` and `turns`."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Annotated

import typer

from steadycrew.cli import options
from steadycrew.cli.execution import DONE, with_client
from steadycrew.cli.parsing import message_content, parse_context, parse_pairs, parse_time
from steadycrew.core.errors import SteadycrewError, UsageError
from steadycrew.core.limits import NO_LIMIT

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
RequestStep = Annotated[
    str | None,
    typer.Option(metavar="STEP", help="Print what this model call was sent: its number, its id, or last."),
]
_CANCEL_SECONDS = 15


async def print_started(client: Client, output: Output, turn: TurnHandle) -> None:
    """For `--no-wait`: print the id of the turn that was started, and warn if no worker can run it."""
    from steadycrew.cli.rendering import waiting_for_worker

    state = await turn.state()
    output.document(state)
    output.result(turn.turn_id)
    if state.ended_at is None and not await client.workers(state.crew):
        output.note(waiting_for_worker(state.crew), "yellow")


@app.command()
def send(
    name: options.CrewName,
    message: options.Text = None,
    session: options.SessionId = None,
    user: options.UserId = None,
    tenant: options.TenantId = None,
    turn_id: options.OwnTurnId = None,
    inputs: options.Inputs = None,
    context: options.Contexts = None,
    graph: options.Graph = None,
    attach: options.Attachments = None,
    files: options.Files = None,
    max_steps: options.MaxSteps = None,
    approve: options.Approve = False,
    by: options.By = None,
    roles: options.Roles = None,
    output_file: options.OutputFile = None,
    no_wait: NoWait = False,
    as_json: options.AsJson = False,
) -> None:
    """Start a turn on a served crew, and follow it."""

    async def command(client: Client, output: Output) -> int:
        from steadycrew.cli.following import Follower

        if no_wait and (approve or output_file):
            raise UsageError("--approve and --output need the turn to be followed. Leave out --no-wait.")
        parsed_input = parse_pairs(inputs, "--input")
        parsed_context = parse_context(context, graph)
        turn = await client.send(
            name,
            message_content(message, attach),
            session_id=session,
            user_id=user,
            tenant_id=tenant,
            turn_id=turn_id,
            input=parsed_input,
            context=parsed_context,
            max_steps=max_steps,
            attachments=files,
        )
        if no_wait:
            await print_started(client, output, turn)
            return DONE
        output.note(f"Turn {turn.turn_id}" + (f": {turn.ui_url}" if turn.ui_url else ""))
        return await Follower(
            client, output, approve=approve, by=by, roles=roles or (), save_to=output_file
        ).follow(turn)

    with_client(command, as_json)


@app.command()
def watch(
    turn: options.TurnId,
    user: options.UserId = None,
    tenant: options.TenantId = None,
    by: options.By = None,
    roles: options.Roles = None,
    output_file: options.OutputFile = None,
    as_json: options.AsJson = False,
) -> None:
    """Follow a turn to its end. With no terminal, stop at its next wait."""

    async def command(client: Client, output: Output) -> int:
        from steadycrew.cli.following import Follower

        handle = client.turn(turn, user_id=user, tenant_id=tenant)
        return await Follower(client, output, by=by, roles=roles or (), save_to=output_file).follow(handle)

    with_client(command, as_json)


@app.command()
def show(
    turn: options.TurnId,
    request: RequestStep = None,
    user: options.UserId = None,
    tenant: options.TenantId = None,
    as_json: options.AsJson = False,
) -> None:
    """Print a turn's state now, or what one of its model calls was sent."""

    async def command(client: Client, output: Output) -> None:
        from steadycrew.cli.rendering import describe_turn, waiting_for_worker
        from steadycrew.cli.request_text import describe_request

        if request is not None:
            sent = await client.request(turn, request, user_id=user, tenant_id=tenant)
            output.document(sent)
            output.result(describe_request(sent))
            return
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
    turn: options.TurnId,
    user: options.UserId = None,
    tenant: options.TenantId = None,
    as_json: options.AsJson = False,
) -> None:
    """Stop a turn, and withdraw its approvals and waits."""

    async def command(client: Client, output: Output) -> None:
        import asyncio

        handle = client.turn(turn, user_id=user, tenant_id=tenant)
        await handle.cancel()
        if await client.workers((await handle.state()).crew):
            with contextlib.suppress(SteadycrewError, TimeoutError):
                await asyncio.wait_for(handle.result(), _CANCEL_SECONDS)
        state = await handle.state()
        output.document(state)
        if state.ended_at:
            output.result(f"Turn {turn} is {state.status}.")
        else:
            output.result(
                f"Turn {turn} is asked to stop. It does so once a worker sees that, and any running tool has"
                " returned."
            )

    with_client(command, as_json)


@app.command()
def retry(
    turn: Annotated[str | None, typer.Argument(metavar="[TURN]", help="A failed turn's id.")] = None,
    every: Annotated[
        bool, typer.Option("--all", help="Retry every failed turn that the filters match.")
    ] = False,
    crew: options.CrewFilter = None,
    error: ErrorType = None,
    since: options.Since = None,
    until: options.Until = None,
    user: options.UserId = None,
    tenant: options.TenantId = None,
    no_wait: NoWait = False,
    as_json: options.AsJson = False,
) -> None:
    """Finish a failed turn, or all that match. Nothing that was recorded is done again."""

    async def command(client: Client, output: Output) -> int:
        from steadycrew.cli.following import Follower
        from steadycrew.cli.retrying import retry_all

        has_filters = crew or error or since or until
        means_one = turn and not every and not has_filters
        means_all = every and not turn
        if not (means_one or means_all):
            raise UsageError(
                "Give either a turn's id, or --all with any of --crew, --error, --since and --until."
            )
        if turn is None:
            failed = await client.turns(
                crew,
                status="failed",
                error=error,
                since=parse_time(since),
                until=parse_time(until),
                user_id=user,
                tenant_id=tenant,
                limit=NO_LIMIT,
            )
            return await retry_all(client, output, failed.items, wait=not no_wait)
        handle = await client.retry(turn, user_id=user, tenant_id=tenant)
        if no_wait:
            await print_started(client, output, handle)
            return DONE
        return await Follower(client, output).follow(handle)

    with_client(command, as_json)


@app.command()
def turns(
    crew: options.CrewFilter = None,
    status: Annotated[
        str | None, typer.Option(help="queued, running, waiting, completed, failed or cancelled.")
    ] = None,
    error: ErrorType = None,
    since: options.Since = None,
    until: options.Until = None,
    session: options.SessionId = None,
    user: options.UserId = None,
    tenant: options.TenantId = None,
    limit: options.Limit = 50,
    cursor: options.Cursor = None,
    as_json: options.AsJson = False,
) -> None:
    """List turns across crews, newest first."""

    async def command(client: Client, output: Output) -> None:
        page = await client.turns(
            crew,
            status=status,
            error=error,
            since=parse_time(since),
            until=parse_time(until),
            session_id=session,
            user_id=user,
            tenant_id=tenant,
            limit=limit,
            cursor=cursor,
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
        f"{turn.status} (fork)" if turn.forked_from else turn.status,
        started,
        turn.session_id,
        turn.user_id,
        turn.error.type if turn.error else None,
    )
