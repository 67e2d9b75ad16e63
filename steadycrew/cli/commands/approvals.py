"""The commands on approvals: `approvals`, `approve` and `reject`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from steadycrew.cli import options
from steadycrew.cli.execution import with_client
from steadycrew.cli.parsing import parse_json

if TYPE_CHECKING:
    from steadycrew.cli.output import Output
    from steadycrew.client.client import Client
    from steadycrew.core.wire.data import Receipt

app = typer.Typer()

ApprovalId = Annotated[str, typer.Argument(metavar="ID", help="The approval's id.")]
Reason = Annotated[
    str | None, typer.Option(help="Why. It goes into the audit log, and a rejection's to the model.")
]


@app.command()
def approvals(
    crew: options.CrewFilter = None,
    turn: Annotated[str | None, typer.Option(help="Only this turn's.")] = None,
    tool: Annotated[str | None, typer.Option(help="Only for this tool.")] = None,
    kind: Annotated[str | None, typer.Option(help="tool, unknown_outcome, interrupt or budget.")] = None,
    session: options.SessionId = None,
    user: options.UserId = None,
    tenant: options.TenantId = None,
    limit: options.Limit = 50,
    cursor: options.Cursor = None,
    as_json: options.AsJson = False,
) -> None:
    """List what waits for a decision, across crews, oldest first."""

    async def command(client: Client, output: Output) -> None:
        from steadycrew.cli.rendering import brief_subject
        from steadycrew.core.display import approval_subject

        page = await client.approvals(
            crew,
            turn_id=turn,
            tool=tool,
            kind=kind,
            session_id=session,
            user_id=user,
            tenant_id=tenant,
            limit=limit,
            cursor=cursor,
        )
        output.document(page)
        rows = [
            (
                one.id,
                one.crew,
                one.agent,
                one.kind,
                f"{one.expires_at.astimezone():%Y-%m-%d %H:%M}",
                brief_subject(one),
            )
            for one in page.items
        ]
        output.table(
            ("ID", "CREW", "AGENT", "KIND", "EXPIRES", "WHAT"),
            rows,
            "Nothing waits for a decision.",
            page.next_cursor,
        )
        if not as_json and any(brief_subject(one) != approval_subject(one) for one in page.items):
            output.note("Some values are cut. Add --json for all of them.")

    with_client(command, as_json)


@app.command()
def approve(
    approval: ApprovalId,
    by: options.By = None,
    reason: Reason = None,
    args: Annotated[
        str | None, typer.Option(metavar="JSON", help="Make the call with these arguments instead.")
    ] = None,
    value: Annotated[
        str | None, typer.Option(metavar="JSON", help="Answer the question, or supply the call's result.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Approve, as it stands or edited."""

    async def command(client: Client, output: Output) -> None:
        from steadycrew.cli.rendering import brief_value
        from steadycrew.cli.terminal import login_name

        edit = parse_json(args, "--args")
        answer = parse_json(value, "--value")
        receipt = await client.approve(
            approval, by=by or login_name(), reason=reason, args=edit, value=answer
        )
        _report(output, receipt, "Approved")
        if edit is not None:
            output.result(f"Arguments as approved: {brief_value(edit)}")

    with_client(command, as_json)


@app.command()
def reject(
    approval: ApprovalId, by: options.By = None, reason: Reason = None, as_json: options.AsJson = False
) -> None:
    """Reject. The call is not made, and the turn goes on."""

    async def command(client: Client, output: Output) -> None:
        from steadycrew.cli.terminal import login_name

        _report(output, await client.reject(approval, by=by or login_name(), reason=reason), "Rejected")

    with_client(command, as_json)


def _report(output: Output, receipt: Receipt, done: str) -> None:
    from steadycrew.core.display import inline

    output.document(receipt)
    if receipt.confirmed:
        output.result(inline(f"{done} by {receipt.by}. Turn {receipt.turn_id} goes on."))
    else:
        output.result(
            "Sent, and unconfirmed: no worker has seen it yet. It takes effect when one takes up turn"
            f" {receipt.turn_id}."
        )
