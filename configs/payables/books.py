"""The invoices, in SQLite. A tenant gets its own sample invoices when it first looks.

    open <-> requested -> sent -> paid, refused, or unknown until `reconcile` finds out

No invoice comes back from `sent`, so none goes to the bank twice.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal
from typing import Literal

from langchain_core.tools import ToolException

from steadycrew import tool_context

from .bank import transaction

State = Literal["open", "requested", "sent", "paid", "refused", "unknown"]

SCHEMA = """
CREATE TABLE IF NOT EXISTS invoices (
    tenant TEXT NOT NULL,
    number TEXT NOT NULL,
    supplier TEXT NOT NULL,
    cents INTEGER NOT NULL CHECK (cents > 0),
    due TEXT NOT NULL,
    state TEXT NOT NULL DEFAULT 'open',
    note TEXT,
    requester TEXT,
    session_id TEXT,
    turn_id TEXT,
    idempotency_key TEXT,
    approved_by TEXT,
    reference TEXT,
    PRIMARY KEY (tenant, number)
);
"""
# Number, supplier, cents, and days until it is due.
SAMPLE_INVOICES = [
    ("INV-101", "Paperworks", 24_000, 5),
    ("INV-102", "Paperworks", 61_550, 20),
    ("INV-103", "Freightline", 480_000, 10),
    ("INV-104", "Steelyard", 1_850_000, 30),
    ("INV-105", "Cleanco", 9_000, -3),
]
STATES: dict[State, str] = {
    "open": "open",
    "requested": "requested, and not yet approved and sent",
    "sent": "sent, and waiting for the bank",
    "paid": "paid",
    "refused": "refused by the bank",
    "unknown": "sent, with an unknown outcome",
}


@dataclass(frozen=True)
class Invoice:
    tenant: str
    number: str
    supplier: str
    cents: int
    due: str
    state: State
    # Why its last payment didn't go through.
    note: str | None
    # Who asked for its payment, and the session and the turn that make it.
    requester: str | None
    session_id: str | None
    turn_id: str | None
    idempotency_key: str | None
    approved_by: str | None
    reference: str | None

    @property
    def amount(self) -> Decimal:
        return Decimal(self.cents).scaleb(-2)

    @property
    def title(self) -> str:
        return f"{self.number} ({self.supplier}, {self.amount:,} EUR, due {self.due})"

    def __str__(self) -> str:
        facts = {
            "Turn": self.turn_id if self.state in ("requested", "sent") else None,
            "Approved by": self.approved_by,
            "Reference": self.reference,
        }
        parts = [f"{self.title} is {STATES[self.state]}."]
        parts += [f"{label} {value}." for label, value in facts.items() if value]
        return " ".join([*parts, self.note] if self.note else parts)


@dataclass(frozen=True)
class Books:
    """One tenant's invoices, within one transaction."""

    database: sqlite3.Connection
    tenant: str

    def invoices(self) -> list[Invoice]:
        rows = self.database.execute("SELECT * FROM invoices WHERE tenant = ? ORDER BY number", [self.tenant])
        return [Invoice(**row) for row in rows]

    def invoice(self, number: str) -> Invoice:
        row = self.database.execute(
            "SELECT * FROM invoices WHERE tenant = ? AND number = ?", [self.tenant, number.strip().upper()]
        ).fetchone()
        if row is None:
            raise ToolException(f"There is no invoice {number}.")
        return Invoice(**row)

    def update(self, invoice: Invoice, **columns: str | None) -> Invoice:
        self.database.execute(
            f"UPDATE invoices SET {', '.join(f'{name} = ?' for name in columns)}"
            " WHERE tenant = ? AND number = ?",
            [*columns.values(), self.tenant, invoice.number],
        )
        return self.invoice(invoice.number)

    def reopen(self, invoice: Invoice, note: str) -> Invoice:
        return self.update(invoice, state="open", note=note, requester=None, session_id=None, turn_id=None)


@contextmanager
def open_books() -> Iterator[Books]:
    """The books of the turn's tenant, which no model gets to choose. Turns with no tenant share one set."""
    tenant = tool_context().tenant_id or ""
    with transaction("books.db", SCHEMA) as database:
        if not database.execute("SELECT 1 FROM invoices WHERE tenant = ?", [tenant]).fetchone():
            database.executemany(
                "INSERT INTO invoices (tenant, number, supplier, cents, due) VALUES (?, ?, ?, ?, ?)",
                [(tenant, *row, str(date.today() + timedelta(days))) for *row, days in SAMPLE_INVOICES],
            )
        yield Books(database, tenant)
