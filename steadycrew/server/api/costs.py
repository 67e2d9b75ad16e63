"""What a crew has spent, and the limits of single tenants."""

from __future__ import annotations

import re
from decimal import Decimal
from typing import Literal

from fastapi import APIRouter, Response
from pydantic import BaseModel, ConfigDict

from steadycrew.core.costs import CostReport, Grouping, TenantLimit
from steadycrew.core.errors import UsageError
from steadycrew.core.wire.data import BudgetReport, Page
from steadycrew.server.access.acting import AsOperator
from steadycrew.server.api.parameters import TenantId

router = APIRouter()


class NewLimits(BaseModel):
    """For a limit that is left out, the crew file's holds."""

    model_config = ConfigDict(extra="forbid")

    daily_limit_usd: Decimal | None = None
    monthly_limit_usd: Decimal | None = None
    limit_usd: Decimal | None = None


@router.get(
    "/crews/{crew}/budget",
    response_model=BudgetReport | CostReport,
    responses={200: {"content": {"text/csv": {}}}},
)
async def budget(
    crew: str,
    acting: AsOperator,
    period: str | None = None,
    by: Grouping | None = None,
    tenant_id: TenantId = None,
    format: Literal["json", "csv"] = "json",
) -> BudgetReport | CostReport | Response:
    """What the crew, or the caller's tenant, has spent in a day, as 2030-01-31, or a month, as 2030-01.

    The default is today. With `by`, the answer has a row for each of those.
    """
    tenant_id = acting.rights.tenant(tenant_id)
    if by is None:
        if format == "csv":
            raise UsageError("CSV needs rows. Add `by`, such as by=tenant.")
        return await acting.client.budget(crew, period, tenant_id=tenant_id)
    report = await acting.client.budget(crew, period, by=by, tenant_id=tenant_id)
    if format == "json":
        return report
    name = re.sub(r"[^A-Za-z0-9_-]+", "-", f"{crew}-{report.period}-by-{by}")
    headers = {"Content-Disposition": f'attachment; filename="{name}.csv"'}
    return Response(report.csv(), media_type="text/csv", headers=headers)


@router.get("/crews/{crew}/tenant-limits")
async def tenant_limits(crew: str, acting: AsOperator) -> Page[TenantLimit]:
    """List the tenants that have limits of their own. An operator who has a tenant gets only that."""
    if tenant_id := acting.rights.tenant():
        holding = await acting.client.tenant_limit(crew, tenant_id)
        return Page(items=[holding] if holding.own else [])
    return await acting.client.tenant_limits(crew)


@router.get("/crews/{crew}/tenant-limits/{tenant_id:path}")
async def tenant_limit(crew: str, tenant_id: str, acting: AsOperator) -> TenantLimit:
    """The limits that hold for the tenant: its own, and otherwise the crew file's."""
    acting.rights.tenant(tenant_id)
    return await acting.client.tenant_limit(crew, tenant_id)


@router.put("/crews/{crew}/tenant-limits/{tenant_id:path}")
async def set_tenant_limit(crew: str, tenant_id: str, new: NewLimits, acting: AsOperator) -> TenantLimit:
    """Give the tenant these limits of its own, and no others."""
    acting.rights.need_to_set_limits()
    return await acting.client.set_tenant_limit(crew, tenant_id, **dict(new))


@router.delete("/crews/{crew}/tenant-limits/{tenant_id:path}")
async def clear_tenant_limit(crew: str, tenant_id: str, acting: AsOperator) -> TenantLimit:
    """Put the tenant back under the crew file's limits."""
    acting.rights.need_to_set_limits()
    return await acting.client.clear_tenant_limit(crew, tenant_id)
