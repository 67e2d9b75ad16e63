"""The inbox, and deciding what is in it."""

from __future__ import annotations

from fastapi import APIRouter

from steadycrew.core.wire.data import Approval, Page, Receipt
from steadycrew.core.wire.views import ApprovalState
from steadycrew.server.access.acting import AsCaller, Verdict
from steadycrew.server.access.background import Background, background_of
from steadycrew.server.api.parameters import Cursor, Limit, TenantId

router = APIRouter(tags=["approvals"])


class ApprovalInContext(Background, ApprovalState):
    """An approval, with the conversation that led to it."""


@router.get("/approvals")
async def approvals(
    acting: AsCaller,
    crew: str | None = None,
    turn_id: str | None = None,
    session_id: str | None = None,
    tool: str | None = None,
    kind: str | None = None,
    role: str | None = None,
    user_id: str | None = None,
    tenant_id: TenantId = None,
    limit: Limit = 50,
    cursor: Cursor = None,
) -> Page[Approval]:
    """List the approvals and questions that wait for the caller, oldest first."""
    filters = {"turn_id": turn_id, "session_id": session_id, "tool": tool, "kind": kind, "role": role}
    return await acting.approvals(
        crew, user_id=user_id, tenant_id=tenant_id, limit=limit, cursor=cursor, **filters
    )


@router.post("/approvals/{approval_id:path}/decision")
async def decide(approval_id: str, verdict: Verdict, acting: AsCaller) -> Receipt:
    """Approve, edit, reject or answer. It is a 409 if the decision is invalid, or another came first."""
    return await acting.decide(approval_id, verdict)


@router.get("/approvals/{approval_id:path}")
async def approval(approval_id: str, acting: AsCaller) -> ApprovalInContext:
    """One approval, open or decided, with its tool's schema and the conversation that led to it."""
    state = await acting.approval(approval_id)
    return ApprovalInContext(**dict(state), **dict(await background_of(acting.client, state.approval)))
