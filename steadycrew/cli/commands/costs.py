"""The commands on money: `budget` and `tenant-limit`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Literal

import typer

from steadycrew.cli import options
from steadycrew.cli.execution import with_client

if TYPE_CHECKING:
    from steadycrew.cli.output import Output
    from steadycrew.client.client import Client
    from steadycrew.core.costs import CostReport, TenantLimit
    from steadycrew.core.wire.data import BudgetReport

app = typer.Typer()
limits = typer.Typer(help="Set, show or clear one tenant's own spending limits.", no_args_is_help=True)
app.add_typer(limits, name="tenant-limit")

Tenant = Annotated[str, typer.Argument(metavar="TENANT", help="The tenant's id.")]
_FLAGS = {"daily_limit_usd": "--daily", "monthly_limit_usd": "--monthly", "limit_usd": "--total"}


@app.command()
def budget(
    name: options.CrewName,
    period: Annotated[
        str | None, typer.Option(help="A day, as 2030-01-31, or a month, as 2030-01. By default today.")
    ] = None,
    by: Annotated[
        Literal["tenant", "user", "agent", "model", "tool"] | None,
        typer.Option(help="Show a row for each of these."),
    ] = None,
    tenant: Annotated[str | None, typer.Option(help="Only this tenant's spend.")] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print the rows of --by for a spreadsheet.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Show a crew's spend by agent, model and tool, or by tenant or user."""
    if as_csv and (as_json or not by):
        fault = "it can't go with --json. Give one of them." if as_json else "add --by, such as --by tenant."
        raise typer.BadParameter(fault, param_hint="--csv")

    async def command(client: Client, output: Output) -> None:
        if by is None:
            _show_budget(output, await client.budget(name, period, tenant_id=tenant), tenant)
        elif as_csv:
            output.file((await client.budget(name, period, by=by, tenant_id=tenant)).csv())
        else:
            _show_costs(output, await client.budget(name, period, by=by, tenant_id=tenant), tenant)

    with_client(command, as_json)


def _heading(report: BudgetReport | CostReport, tenant: str | None) -> str:
    whose = f"{tenant} in {report.crew}" if tenant else report.crew
    return f"{whose}, {report.period} ({report.timezone})"


def _show_budget(output: Output, report: BudgetReport, tenant: str | None) -> None:
    from steadycrew.core.wire.money import format_usd

    output.document(report)
    limit = "" if report.limit_usd is None else f" of {format_usd(report.limit_usd)}"
    held = f", and {format_usd(report.reserved_usd)} reserved" if report.reserved_usd else ""
    output.result(f"{_heading(report, tenant)}: {format_usd(report.spent_usd)}{limit} spent{held}.")
    groups = {"agent": report.by_agent, "model": report.by_model, "tool": report.by_tool}
    rows = [(kind, item, format_usd(usd)) for kind, group in groups.items() for item, usd in group.items()]
    output.table(("BY", "NAME", "SPENT"), rows, "Nothing was spent.")


def _show_costs(output: Output, report: CostReport, tenant: str | None) -> None:
    from steadycrew.core.wire.money import format_usd

    output.document(report)
    output.result(f"{_heading(report, tenant)}: {format_usd(report.spent_usd)} spent.")
    output.table(
        (*map(str.upper, report.columns.values()), "SPENT"),
        [
            (*(getattr(row, field) for field in report.columns), format_usd(row.spent_usd))
            for row in report.rows
        ],
        "Nothing was spent.",
        optional=("NOTE",),
    )


def _show_limits(output: Output, found: list[TenantLimit]) -> None:
    from steadycrew.core.wire.money import format_usd

    def cell(one: TenantLimit, field: str) -> str | None:
        usd = getattr(one, field)
        return None if usd is None else format_usd(usd) + ("" if field in one.own else " (crew file)")

    rows = [(one.tenant_id, *(cell(one, field) for field in _FLAGS)) for one in found]
    output.table(("TENANT", "DAILY", "MONTHLY", "TOTAL"), rows, "No tenant has limits of its own.")


@limits.command("set")
def set_limit(
    name: options.CrewName,
    tenant: Tenant,
    daily: Annotated[str | None, typer.Option(metavar="USD", help="The most in a day.")] = None,
    monthly: Annotated[str | None, typer.Option(metavar="USD", help="The most in a month.")] = None,
    total: Annotated[
        str | None, typer.Option(metavar="USD", help="The most in all. It never resets.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Give a tenant these limits of its own. For one that is left out, the crew file's holds."""

    async def command(client: Client, output: Output) -> None:
        before = await client.tenant_limit(name, tenant)
        holding = await client.set_tenant_limit(
            name, tenant, daily_limit_usd=daily, monthly_limit_usd=monthly, limit_usd=total
        )
        output.document(holding)
        _show_limits(output, [holding])
        if dropped := [_FLAGS[field] for field in before.own if field not in holding.own]:
            output.note(f"Its own {' and '.join(dropped)} is gone. To keep one, give it again.", "yellow")

    with_client(command, as_json)


@limits.command("show")
def show_limit(
    name: options.CrewName,
    tenant: Annotated[
        str | None, typer.Argument(metavar="[TENANT]", help="By default, all that have limits of their own.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Show the limits that hold for a tenant."""

    async def command(client: Client, output: Output) -> None:
        if tenant is None:
            output.document(page := await client.tenant_limits(name))
            _show_limits(output, page.items)
        else:
            output.document(holding := await client.tenant_limit(name, tenant))
            _show_limits(output, [holding])

    with_client(command, as_json)


@limits.command("clear")
def clear_limit(name: options.CrewName, tenant: Tenant, as_json: options.AsJson = False) -> None:
    """Put a tenant back under the crew file's limits."""

    async def command(client: Client, output: Output) -> None:
        output.document(holding := await client.clear_tenant_limit(name, tenant))
        _show_limits(output, [holding])

    with_client(command, as_json)
