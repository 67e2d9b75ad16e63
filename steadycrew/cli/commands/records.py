"""The commands on what is stored: `session`, `user`, `audit` and `doctor`."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from steadycrew.cli import options
from steadycrew.cli.execution import DONE, FAILED, execute, with_client
from steadycrew.cli.parsing import parse_time
from steadycrew.core.errors import ServerError

if TYPE_CHECKING:
    from steadycrew.cli.output import Output
    from steadycrew.client.client import Client
    from steadycrew.core.wire.data import AuditEvent, Deletion
    from steadycrew.core.wire.listed import SessionSummary

app = typer.Typer()
sessions = typer.Typer(help="List, show or delete sessions.", no_args_is_help=True)
users = typer.Typer(help="Delete a user.", no_args_is_help=True)
app.add_typer(sessions, name="session")
app.add_typer(users, name="user")

SessionId = Annotated[str, typer.Argument(metavar="ID", help="The session's id.")]


@sessions.command("list")
def list_sessions(
    crew: options.CrewFilter = None,
    user: options.UserId = None,
    tenant: options.TenantId = None,
    limit: options.Limit = 50,
    cursor: options.Cursor = None,
    as_json: options.AsJson = False,
) -> None:
    """List sessions across crews, the most recently active first."""

    async def command(client: Client, output: Output) -> None:
        page = await client.sessions(crew, user_id=user, tenant_id=tenant, limit=limit, cursor=cursor)
        output.document(page)
        output.table(
            ("SESSION", "CREW", "UPDATED", "TURNS", "USER", "TENANT", "TITLE"),
            [*map(_session_row, page.items)],
            "No sessions.",
            page.next_cursor,
            optional=("USER", "TENANT"),
        )

    with_client(command, as_json)


def _session_row(one: SessionSummary) -> tuple[object, ...]:
    updated = f"{one.updated_at.astimezone():%Y-%m-%d %H:%M:%S}"
    return one.session_id, one.crew, updated, str(one.turns), one.user_id, one.tenant_id, one.title


@sessions.command("show")
def show_session(
    name: options.CrewName,
    session: SessionId,
    user: options.UserId = None,
    tenant: options.TenantId = None,
    limit: options.Limit = 100,
    cursor: options.Cursor = None,
    as_json: options.AsJson = False,
) -> None:
    """Print a session's newest messages, its slots and its user's memories."""

    async def command(client: Client, output: Output) -> None:
        from steadycrew.core.base import cut
        from steadycrew.core.display import call_text, inline, quoted_lines, value_text

        found = await client.session(
            name, session, user_id=user, tenant_id=tenant, limit=limit, cursor=cursor
        )
        output.document(found)
        output.result(
            f"Session {inline(found.session_id)} of {found.crew}: {found.turns} turns"
            + (f", user {inline(found.user_id)}" if found.user_id else "")
        )
        lines = [f"summary: {found.summary}"] if found.summary else []
        for message in found.messages:
            said = [
                cut(message.text, 4000),
                *(call_text(call.name, call.args, 4000) for call in message.tool_calls),
            ]
            lines.append(f"{message.tool or message.agent or message.role}: {' '.join(filter(None, said))}")
        lines += [f"slot {inline(key)} = {value_text(value)}" for key, value in found.slots.items()]
        lines += [f"memory {inline(memory.key)} = {value_text(memory.value)}" for memory in found.memories]
        output.result("\n".join(map(quoted_lines, lines)))
        if found.next_cursor:
            output.note(f"There are older messages. Add: --cursor {found.next_cursor}")

    with_client(command, as_json)


def _report_deletion(output: Output, done: Deletion) -> None:
    output.document(done)
    output.result("\n".join(f"{name.replace('_', ' ')}: {count}" for name, count in done))


@sessions.command("delete")
def delete_session(
    name: options.CrewName,
    session: SessionId,
    user: options.UserId = None,
    tenant: options.TenantId = None,
    as_json: options.AsJson = False,
) -> None:
    """Cancel a session's turns, and remove all of it from Redis and Temporal."""

    async def command(client: Client, output: Output) -> None:
        _report_deletion(output, await client.delete_session(name, session, user_id=user, tenant_id=tenant))

    with_client(command, as_json)


@users.command("delete")
def delete_user(
    user: Annotated[str, typer.Argument(metavar="ID", help="The user's id.")],
    tenant: options.TenantId = None,
    as_json: options.AsJson = False,
) -> None:
    """Delete a user's sessions, long-term slots and memories, in every crew."""

    async def command(client: Client, output: Output) -> None:
        _report_deletion(output, await client.delete_user(user, tenant_id=tenant))

    with_client(command, as_json)


@app.command()
def audit(
    name: options.CrewName,
    turn: Annotated[str | None, typer.Option(help="Only this turn's.")] = None,
    agent: Annotated[str | None, typer.Option(help="Only this agent's.")] = None,
    tool: Annotated[str | None, typer.Option(help="Only for this tool.")] = None,
    decision: Annotated[str | None, typer.Option(help="allow, deny, approve, edit or expire.")] = None,
    since: options.Since = None,
    until: options.Until = None,
    session: options.SessionId = None,
    user: options.UserId = None,
    tenant: options.TenantId = None,
    limit: options.Limit = 1000,
    cursor: options.Cursor = None,
    jsonl: Annotated[bool, typer.Option("--jsonl", help="Export all that match, as JSON Lines.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """List a crew's decisions on calls, oldest first."""

    async def command(client: Client, output: Output) -> None:
        read_page = partial(
            client.audit,
            name,
            turn_id=turn,
            agent=agent,
            tool=tool,
            decision=decision,
            since=parse_time(since),
            until=parse_time(until),
            session_id=session,
            user_id=user,
            tenant_id=tenant,
            limit=limit,
        )
        page = await read_page(cursor=cursor)
        if jsonl:
            while True:
                for event in page.items:
                    output.json_line(event)
                if not page.next_cursor:
                    return
                page = await read_page(cursor=page.next_cursor)
        output.document(page)
        headings = ("TIME", "DECISION", "CHAIN", "COST", "BY", "TURN", "WHY", "CALL")
        output.table(headings, [*map(_audit_row, page.items)], "No decisions.", page.next_cursor)

    with_client(command, as_json)


def _audit_row(event: AuditEvent) -> tuple[object, ...]:
    from steadycrew.cli.rendering import brief_call
    from steadycrew.core.display import one_line
    from steadycrew.core.wire.money import format_usd

    time = f"{event.time.astimezone():%Y-%m-%d %H:%M:%S}"
    return (
        time,
        event.decision,
        " → ".join(event.chain),
        format_usd(event.cost_usd),
        event.by,
        event.turn_id,
        one_line(event.reason) if event.reason else None,
        brief_call(event.tool, event.args) if event.tool else None,
    )


@app.command()
def doctor(as_json: options.AsJson = False) -> None:
    """Check the servers, Redis's persistence and eviction, and each crew's workers and keys."""

    async def command(output: Output) -> int:
        from steadycrew.client.client import Client
        from steadycrew.client.doctor import Check

        try:
            async with await Client.connect() as client:
                checks = await client.doctor()
        except ServerError as error:
            checks = [Check(name="servers", status="failed", detail=error.message)]
        healthy = all(check.status != "failed" for check in checks)
        output.document({"ok": healthy, "checks": [check.model_dump() for check in checks]})
        output.table(
            ("STATUS", "CHECK", "DETAIL"), [(check.status, check.name, check.detail) for check in checks], ""
        )
        return DONE if healthy else FAILED

    execute(command, as_json)
