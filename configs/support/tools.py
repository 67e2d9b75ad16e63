"""The billing agent's tools. A function's signature and docstring are what the model sees."""

import sqlite3

from steadycrew import tool_context

from .shop import transaction


def lookup_order(order: int) -> dict[str, object]:
    """Find an order: its item, its total, and how much of it can still be refunded, in dollars."""
    with transaction() as database:
        item, cents, refunded = _order(database, order)
    return {"order": order, "item": item, "total": cents / 100, "refundable": (cents - refunded) / 100}


def refund(order: int, amount: float) -> str:
    """Refund an amount, in dollars, of an order."""
    call, asked = tool_context(), round(amount * 100)
    with transaction() as database:
        # The key is the same if this call is ever made again after a crash, so the money moves once.
        if not database.execute(
            "SELECT 1 FROM refunds WHERE idempotency_key = ?", [call.idempotency_key]
        ).fetchone():
            _, cents, refunded = _order(database, order)
            if not 0 < asked <= cents - refunded:
                raise ValueError(f"order {order} has ${(cents - refunded) / 100:.2f} left to refund")
            database.execute(
                "INSERT INTO refunds (idempotency_key, order_id, cents, approved_by) VALUES (?, ?, ?, ?)",
                [call.idempotency_key, order, asked, call.approver],
            )
    return f"Refunded ${asked / 100:.2f} of order {order}."


def _order(database: sqlite3.Connection, order: int) -> tuple[str, int, int]:
    refunded = "SELECT COALESCE(SUM(cents), 0) FROM refunds WHERE order_id = orders.id"
    row = database.execute(f"SELECT item, cents, ({refunded}) FROM orders WHERE id = ?", [order]).fetchone()
    if row is None:
        raise LookupError(f"there is no order {order}")
    return row[0], row[1], row[2]
