"""The commands that end a turn's waits: `approvals`, `approve`, `reject`, `answer` and `deliver`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from steadycrew.cli import options
from steadycrew.cli.execution import with_client
from steadycrew.cli.parsing import parse_json

if TYPE_CHECKING:
    from steadycrew.cli.output import Output
    from steadycrew.client.client import Client
    from steadycrew.core.wire.data import Approval, Receipt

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
    kind: Annotated[
        str | None, typer.Option(help="tool, unknown_outcome, interrupt, budget or question.")
    ] = None,
    role: Annotated[str | None, typer.Option(help="Only those that still need this role.")] = None,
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
        from steadycrew.client.for_cli import roles_in_rules
        from steadycrew.core.display import approval_subject
        from steadycrew.core.suggestions import nearest

        page = await client.approvals(
            crew,
            turn_id=turn,
            tool=tool,
            kind=kind,
            role=role,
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
                one.tenant_id,
                one.user_id,
                one.agent,
                f"{one.kind} (live fork)" if one.forked_from else one.kind,
                f"{one.expires_at.astimezone():%Y-%m-%d %H:%M}",
                _needs(one),
                brief_subject(one),
            )
            for one in page.items
        ]
        output.table(
            ("ID", "CREW", "TENANT", "REQUESTER", "AGENT", "KIND", "EXPIRES", "NEEDS", "WHAT"),
            rows,
            "Nothing waits for a decision.",
            page.next_cursor,
            optional=("TENANT", "REQUESTER", "NEEDS"),
        )
        if not as_json and any(brief_subject(one) != approval_subject(one) for one in page.items):
            output.note("Some values are cut. Add --json for all of them.")
        if role is not None and not page.items and role not in (known := await roles_in_rules(client, crew)):
            output.note(f'No approval rule names the role "{role}".{nearest(role, known)}', "yellow")

    with_client(command, as_json)


def _needs(approval: Approval) -> str | None:
    from steadycrew.core.wire.ballots import needs_text

    edited = f" (revision {approval.revision})" if approval.revision else ""
    return needs_text(approval.needs) + edited or None


@app.command()
def approve(
    approval: ApprovalId,
    by: options.By = None,
    roles: options.Roles = None,
    revision: Annotated[
        int | None, typer.Option(min=0, help="The revision that you read, if it was edited under rules.")
    ] = None,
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
        # With no --revision, the vote is for the call as it was first asked, and not for an edit unseen.
        receipt = await client.approve(
            approval,
            by=by or login_name(),
            reason=reason,
            args=edit,
            value=answer,
            roles=roles or (),
            revision=0 if revision is None and edit is None else revision,
        )
        _report(output, receipt, "Approved")
        if edit is not None:
            output.result(f"Arguments as approved: {brief_value(edit)}")

    with_client(command, as_json)


@app.command()
def reject(
    approval: ApprovalId,
    by: options.By = None,
    roles: options.Roles = None,
    reason: Reason = None,
    as_json: options.AsJson = False,
) -> None:
    """Reject. The call is not made, and the turn goes on."""

    async def command(client: Client, output: Output) -> None:
        from steadycrew.cli.terminal import login_name

        _report(
            output,
            await client.reject(approval, by=by or login_name(), reason=reason, roles=roles or ()),
            "Rejected",
        )

    with_client(command, as_json)


@app.command()
def answer(
    approval: ApprovalId,
    text: Annotated[str, typer.Argument(metavar="TEXT", help="The answer.")],
    by: options.By = None,
    as_json: options.AsJson = False,
) -> None:
    """Answer a question that an agent has asked its user."""

    async def command(client: Client, output: Output) -> None:
        from steadycrew.cli.terminal import login_name

        _report(output, await client.answer(approval, text, by=by or login_name()), "Answered")

    with_client(command, as_json)


@app.command()
def deliver(
    name: options.CrewName,
    key: Annotated[str, typer.Argument(metavar="KEY", help="The key of the event, as a Wait names it.")],
    value: Annotated[
        str, typer.Option(metavar="JSON", help="The result of each wait on the key. Give null for none.")
    ],
    tenant: options.TenantId = None,
    as_json: options.AsJson = False,
) -> None:
    """Deliver an outside event to the turns that wait for it, now or later."""

    async def command(client: Client, output: Output) -> None:
        from steadycrew.cli.rendering import waiting_for_worker
        from steadycrew.core.display import inline

        done = await client.deliver(name, key, parse_json(value, "--value"), tenant_id=tenant)
        output.document(done)
        if done.too_late_for:
            output.note(inline(f"Too late for {_some(done.too_late_for)}: the wait was over."), "yellow")
        if done.turns:
            output.result(inline(f"Delivered to {_some(done.turns)}."))
            if not await client.workers(name):
                output.note(waiting_for_worker(name), "yellow")
        elif done.repeated:
            output.result("That value was delivered before.")
        else:
            whose = f"of tenant {tenant}" if tenant else "without a tenant"
            output.result(inline(f"No turn {whose} waits for {key}. The value is kept for one that will."))
            if not done.too_late_for:
                output.note("If one should be waiting, `steadycrew show TURN` prints its key and --tenant.")

    with_client(command, as_json)


def _some(turns: list[str]) -> str:
    return ", ".join(turns[:20]) + (" and more" if len(turns) > 20 else "")


def _report(output: Output, receipt: Receipt, done: str) -> None:
    from steadycrew.core.display import inline
    from steadycrew.core.wire.ballots import needs_text

    output.document(receipt)
    if receipt.confirmed and receipt.needs:
        output.result(inline(f"{done} by {receipt.by}. It still needs {needs_text(receipt.needs)}."))
    elif receipt.confirmed:
        output.result(inline(f"{done} by {receipt.by}. Turn {receipt.turn_id} goes on."))
    else:
        output.result(
            "Sent, and unconfirmed: no worker has seen it yet. It takes effect when one takes up turn"
            f" {receipt.turn_id}."
        )
