"""The commands on schedules: `schedules`, and `schedule trigger`, `pause`, `resume` and `delete`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from steadycrew.cli import options
from steadycrew.cli.execution import with_client

if TYPE_CHECKING:
    from steadycrew.cli.output import Output
    from steadycrew.client.client import Client
    from steadycrew.core.wire.schedules import Schedule

app = typer.Typer()
actions = typer.Typer(help="Trigger, pause, resume or delete a schedule.", no_args_is_help=True)
app.add_typer(actions, name="schedule")

ScheduleName = Annotated[str, typer.Argument(metavar="SCHEDULE", help="The schedule's name.")]


@app.command()
def schedules(
    crew: options.CrewFilter = None,
    user: options.UserId = None,
    tenant: options.TenantId = None,
    limit: options.Limit = 50,
    cursor: options.Cursor = None,
    as_json: options.AsJson = False,
) -> None:
    """List schedules across crews, with their next times and how many were skipped."""

    async def command(client: Client, output: Output) -> None:
        page = await client.schedules(crew, user_id=user, tenant_id=tenant, limit=limit, cursor=cursor)
        output.document(page)
        headings = (
            "CREW",
            "NAME",
            "TENANT",
            "USER",
            "WHEN",
            "NEXT",
            "RUNS",
            "SKIPPED",
            "MISSED",
            "LAST TURN",
        )
        output.table(
            headings, [await _row(client, one) for one in page.items], "No schedules.", page.next_cursor
        )

    with_client(command, as_json)


async def _row(client: Client, one: Schedule) -> tuple[object, ...]:
    from steadycrew.client.for_cli import status_of

    when = f"{one.cron} {one.timezone}" if one.cron else f"every {one.every_seconds or 0:,.0f} s"
    last = one.running or next(reversed(one.turns), None)
    if last and (status := await status_of(client, last) or (one.running and "queued")):
        last = f"{last} ({status})"
    return (
        one.crew,
        one.name,
        one.tenant_id,
        one.user_id,
        when,
        _next(one),
        one.runs,
        one.skipped,
        one.missed,
        last,
    )


def _next(one: Schedule) -> str:
    from zoneinfo import ZoneInfo

    if not one.next_runs:
        return "paused" if one.paused else "never"
    return f"{one.next_runs[0].astimezone(ZoneInfo(one.timezone)):%Y-%m-%d %H:%M:%S %Z}"


@actions.command()
def trigger(
    name: options.CrewName,
    schedule: ScheduleName,
    tenant: options.TenantId = None,
    as_json: options.AsJson = False,
) -> None:
    """Start the schedule's turn now, and print its id."""

    async def command(client: Client, output: Output) -> None:
        from steadycrew.cli.rendering import waiting_for_worker

        now = await client.trigger_schedule(name, schedule, tenant_id=tenant)
        output.document(now)
        output.result(now.turns[-1])
        if not await client.workers(name):
            output.note(waiting_for_worker(name), "yellow")

    with_client(command, as_json)


@actions.command()
def pause(
    name: options.CrewName,
    schedule: ScheduleName,
    tenant: options.TenantId = None,
    as_json: options.AsJson = False,
) -> None:
    """Start no more of its turns until it is resumed, even after a deploy."""

    async def command(client: Client, output: Output) -> None:
        output.document(await client.pause_schedule(name, schedule, tenant_id=tenant))
        output.result(f"Paused {schedule}.")

    with_client(command, as_json)


@actions.command()
def resume(
    name: options.CrewName,
    schedule: ScheduleName,
    tenant: options.TenantId = None,
    as_json: options.AsJson = False,
) -> None:
    """End a pause. The times that passed during it are not made up."""

    async def command(client: Client, output: Output) -> None:
        now = await client.resume_schedule(name, schedule, tenant_id=tenant)
        output.document(now)
        output.result(f"Resumed {schedule}. Its next time is {_next(now)}.")

    with_client(command, as_json)


@actions.command()
def delete(
    name: options.CrewName,
    schedule: ScheduleName,
    tenant: options.TenantId = None,
    as_json: options.AsJson = False,
) -> None:
    """Delete the schedule. Its turns stay."""

    async def command(client: Client, output: Output) -> None:
        last = await client.delete_schedule(name, schedule, tenant_id=tenant)
        output.document(last)
        output.result(f"Deleted {schedule}.")
        if last.from_file:
            output.note(
                "It comes back when a worker starts, unless you remove it from the crew file too.", "yellow"
            )

    with_client(command, as_json)
