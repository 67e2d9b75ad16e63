"""The commands on the server's tokens: `token new`, `list` and `revoke`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from steadycrew.cli import options
from steadycrew.cli.execution import with_client

if TYPE_CHECKING:
    from datetime import datetime

    from steadycrew.cli.output import Output
    from steadycrew.client.client import Client

app = typer.Typer()
actions = typer.Typer(
    help="Make, list or revoke the tokens that sign in to the server.", no_args_is_help=True
)
app.add_typer(actions, name="token")


@actions.command()
def new(
    caller: Annotated[str, typer.Argument(metavar="ID", help="Who it is for, such as an email address.")],
    tenant: options.TenantId = None,
    roles: Annotated[
        list[str] | None,
        typer.Option("--role", metavar="ROLE", help="approver, service, operator, or a role in a rule."),
    ] = None,
    days: Annotated[int | None, typer.Option(min=1, help="Let it expire after this many days.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Make a token, and print it. Only its hash is stored, so it can't be shown again."""

    async def command(client: Client, output: Output) -> None:
        from steadycrew.core.errors import UsageError

        if listed := next((role for role in roles or () if "," in role), None):
            raise UsageError(f'"{listed}" looks like several roles. Give each a --role of its own.')
        life = days and days * 86400
        made = await client.new_token(caller, tenant_id=tenant, roles=roles or (), expires_seconds=life)
        output.document(made)
        output.result(made.token)
        output.note("Paste it into the console's sign-in page, or send it as `Authorization: Bearer TOKEN`.")

    with_client(command, as_json)


@actions.command("list")
def list_tokens(tenant: options.TenantId = None, as_json: options.AsJson = False) -> None:
    """List the tokens, without their secrets."""

    async def command(client: Client, output: Output) -> None:
        page = await client.tokens(tenant_id=tenant)
        output.document(page)
        rows = [
            (
                one.key,
                one.id,
                one.tenant_id,
                ", ".join(one.roles) or None,
                *map(_shown, (one.created_at, one.expires_at)),
            )
            for one in page.items
        ]
        output.table(("KEY", "ID", "TENANT", "ROLES", "MADE", "EXPIRES"), rows, "No tokens.")

    with_client(command, as_json)


def _shown(time: datetime | None) -> str | None:
    return f"{time.astimezone():%Y-%m-%d %H:%M}" if time else None


@actions.command()
def revoke(
    name: Annotated[
        str, typer.Argument(metavar="NAME", help="A token, its key, or an id, for all of that caller's.")
    ],
    tenant: options.TenantId = None,
    as_json: options.AsJson = False,
) -> None:
    """End a token now, and sign out the browsers that used it."""

    async def command(client: Client, output: Output) -> None:
        revoked = await client.revoke_token(name, tenant_id=tenant)
        output.document({"revoked": [one.model_dump(mode="json") for one in revoked]})
        for one in revoked:
            output.result(f"Revoked {one.key}, of {one.id}.")

    with_client(command, as_json)
