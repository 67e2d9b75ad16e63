"""The inbox, and the card on which one approval is read and decided."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse
from starlette.datastructures import FormData

from steadycrew.core.base import Json, strict_json
from steadycrew.core.errors import DecisionError, UsageError
from steadycrew.core.wire.ballots import fits, is_requester, person
from steadycrew.core.wire.data import Approval
from steadycrew.core.wire.protocol import turn_of
from steadycrew.core.wire.views import ApprovalState
from steadycrew.server.access.acting import AsCaller, Verdict
from steadycrew.server.access.background import background_of
from steadycrew.server.access.rights import Rights
from steadycrew.server.console.fields import MISSING, Field, completed, edited, fields_of
from steadycrew.server.console.pages import page, then_show, url

router = APIRouter()

_PAGE = 25


@dataclass(frozen=True)
class Card:
    """An approval as one caller sees it. The worker has the last word on what they may do."""

    state: ApprovalState
    rights: Rights

    @property
    def approval(self) -> Approval:
        return self.state.approval

    @property
    def args(self) -> Json:
        """Every argument that the tool will get, or got."""
        given = (self.approval.args if self.state.args is None else self.state.args) or {}
        return dict(completed(self.state.json_schema, self.approval.defaults | given))

    @property
    def asked_args(self) -> Json:
        return dict(completed(self.state.json_schema, self.state.asked_args or {}))

    @property
    def edit_fields(self) -> list[Field]:
        return fields_of(self.state.json_schema, self.args)

    @property
    def value_fields(self) -> list[Field]:
        """For a graph that has said what shape its answer has."""
        schema = self.state.json_schema
        return fields_of(schema, MISSING) if schema and self.approval.tool is None else []

    @property
    def has_say(self) -> bool:
        return self.rights.has_say(self.state)

    @property
    def obstacle(self) -> str | None:
        """Why they can't approve it."""
        approval, caller = self.approval, self.rights.caller
        if approval.approvers and caller.id not in approval.approvers:
            return f"Only {', '.join(approval.approvers)} may decide this."
        if any(person(vote.by) == person(caller.id) for vote in approval.votes):
            return "You have approved this. It now waits for the others."
        needs = approval.needs
        if not needs or any(fits(need, caller.id, caller.roles, approval.user_id) for need in needs):
            return None
        if self.has_say and is_requester(caller.id, approval.user_id):
            return "You asked for this, so somebody else has to approve it."
        roles = " or ".join(dict.fromkeys(need.role for need in needs if need.role))
        return f"Approving this takes the role {roles}, which your sign-in doesn't have."


@router.get("/inbox")
async def inbox(request: Request, acting: AsCaller, crew: str = "", cursor: str = "") -> Response:
    waiting = await acting.approvals(crew or None, limit=_PAGE, cursor=cursor or None)
    return await page(request, "inbox", acting, waiting=waiting, crews=(await acting.client.crews()).items)


@router.get("/inbox/{approval_id:path}")
async def approval_page(request: Request, approval_id: str, acting: AsCaller) -> Response:
    state = await acting.approval_if_theirs(approval_id)
    if state is None:  # Its own user was given this link too. The turn's page tells them how it stands.
        turn = await acting.state(turn_of(approval_id))
        return RedirectResponse(url(request, "turns", turn.turn_id), 303)
    approval, card = state.approval, Card(state, acting.rights)
    others = (await acting.approvals(limit=2)).items if state.decision or card.obstacle else []
    return await page(
        request,
        "approval",
        acting,
        card=card,
        background=await background_of(acting.client, approval),
        following=next((one for one in others if one.id != approval.id), None),
    )


@router.post("/inbox/{approval_id:path}")
async def decide_by_form(request: Request, approval_id: str, acting: AsCaller) -> Response:
    card = Card(await acting.approval(approval_id), acting.rights)
    async with request.form() as form:
        verdict = _verdict(card, form)
    receipt = await acting.decide(approval_id, verdict)
    return then_show(request, url(request, "inbox", approval_id, unconfirmed=not receipt.confirmed))


def _verdict(card: Card, form: FormData) -> Verdict:
    action, revision = form.get("action"), card.approval.revision
    reason = str(form.get("reason", "")).strip() or None
    if action == "reject":
        return Verdict(decision="reject", reason=reason)
    if form.get("revision") != str(revision) and not card.state.decision:
        raise DecisionError("Somebody has changed this since you opened it. Read it again, then decide.")
    if action == "approve":
        return Verdict(decision="approve", revision=revision)
    if action == "edit":
        args = edited(card.state.json_schema, card.args, form)
        if not isinstance(args, dict):
            raise UsageError("The arguments must be a JSON object. Nothing was decided.")
        if args == card.args:
            return Verdict(decision="approve", revision=revision)
        # A default that is still as it was shown is no edit.
        args = {name: one for name, one in args.items() if (name, one) not in card.approval.defaults.items()}
        return Verdict(decision="approve", args=args, reason=reason, revision=revision)
    if action == "value":
        return Verdict(decision="approve", value=_value(card, form), revision=revision)
    raise UsageError("The form names no action. Reload the page, then decide.")


def _value(card: Card, form: FormData) -> Any:
    typed = str(form.get("value", "")).replace("\r\n", "\n")
    try:
        value = strict_json(typed) if form.get("is_json") else typed.strip() or None
    except ValueError as error:
        raise UsageError(f"The answer is not valid JSON ({error}). Nothing was decided.") from None
    if card.value_fields:
        value = edited(card.state.json_schema, MISSING, form)
    # With no value this would be a plain approval, and a call that was cut off would be made again.
    if value is None or value is MISSING:
        raise UsageError("The answer is empty. Nothing was decided.")
    return value
