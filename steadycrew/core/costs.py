"""What a crew's spend went to, and the limits of single tenants."""

from __future__ import annotations

import csv
import io
import re
from typing import Literal

from steadycrew.core.base import UUID_PATTERN, Frozen

Grouping = Literal["tenant", "user", "agent", "model", "tool"]

_BYTE_ORDER_MARK = "\ufeff"
# A spreadsheet reads a cell that starts with a letter as text, unless it is one of these or like them.
_NOT_TEXT = re.compile(
    r"(true|false)\s*$|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(t|uary|ruary|ch|il|e|y|ust|t?ember|ober)?"
    r"[\W\d]*\d",
    re.IGNORECASE,
)
# Where a formula would start for a spreadsheet that is set to split lines at semicolons.
_AFTER_SEMICOLON = re.compile(r'(?<=;)(?=[\s"]*[=+\-@])')


class CostRow(Frozen):
    """The spend of a tenant, of a user in a tenant, or of the agent, model or tool `name`.

    A row for spend that belongs to no one of those has a `note` that says what it is.
    """

    tenant_id: str | None = None
    user_id: str | None = None
    name: str | None = None
    note: str | None = None
    spent_usd: float = 0.0


class CostReport(Frozen):
    """A crew's spend in one day or month, the largest first. The rows add up to `spent_usd`."""

    crew: str
    period: str
    timezone: str
    by: Grouping
    spent_usd: float = 0.0
    rows: list[CostRow] = []

    @property
    def columns(self) -> dict[str, str]:
        """The heading of each column that says what a row is for, by the row's field."""
        if self.by in ("tenant", "user"):
            return {f"{kind}_id": kind for kind in ("tenant", self.by)} | {"note": "note"}
        return {"name": self.by, "note": "note"}

    def csv(self) -> str:
        """The rows for a spreadsheet. Save them as UTF-8."""
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow([*self.columns.values(), "spent_usd"])
        for row in self.rows:
            amount = f"{row.spent_usd:.9f}".rstrip("0").removesuffix(".")
            writer.writerow([*(_as_text(getattr(row, field) or "") for field in self.columns), amount])
        return _BYTE_ORDER_MARK + text.getvalue()


def _as_text(cell: str) -> str:
    """Quotes don't keep a spreadsheet from reading a formula, a number or a date. An apostrophe does."""
    is_plain = not cell or UUID_PATTERN.fullmatch(cell) or (cell[0].isalpha() and not _NOT_TEXT.match(cell))
    return ("" if is_plain else "'") + _AFTER_SEMICOLON.sub("'", cell)


class TenantLimit(Frozen):
    """The limits that hold for a tenant. Those named in `own` are its own, and the rest the crew file's."""

    crew: str
    tenant_id: str
    daily_limit_usd: float | None = None
    monthly_limit_usd: float | None = None
    limit_usd: float | None = None
    own: list[str] = []
