"""The parameters that several routes share."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Annotated

from fastapi import Query
from pydantic import AfterValidator

Limit = Annotated[int, Query(ge=1, le=1000, description="The most items in the page.")]
Cursor = Annotated[str | None, Query(description="The `next_cursor` of the page before.")]
UserId = Annotated[str | None, Query(description="For a service or an operator.")]
TenantId = Annotated[str | None, Query(description="For an operator who has no tenant.")]


def _as_time(time: datetime) -> datetime:
    if not 1970 <= time.year < 9000:
        raise ValueError("give a time between the years 1970 and 9000")
    return time if time.tzinfo else time.replace(tzinfo=UTC)


Time = Annotated[
    Annotated[datetime, AfterValidator(_as_time)] | None, Query(description="By default in UTC.")
]
