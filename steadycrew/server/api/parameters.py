"""The parameters that several routes share."""

from __future__ import annotations

from typing import Annotated

from fastapi import Query

Limit = Annotated[int, Query(ge=1, le=1000, description="The most items in the page.")]
Cursor = Annotated[str | None, Query(description="The `next_cursor` of the page before.")]
UserId = Annotated[str | None, Query(description="For a service or an operator.")]
TenantId = Annotated[str | None, Query(description="For an operator who has no tenant.")]
