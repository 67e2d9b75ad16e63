"""The clerk's tools. None waits for an approver or for the bank, so the chat stays free."""

import asyncio
from datetime import date

from langchain_core.tools import ToolException

from steadycrew import tool_context

from . import bank
from .books import Invoice, State, open_books

# Above this, the rule in crew.yaml has `not_requester`, which a turn with no user can't meet.
NEEDS_A_REQUESTER = 10_000


def find_invoices(search: str = "", state: State | None = None) -> str:
    """List invoices and how their payments stand. `search` is part of a number or a supplier's name."""
    with open_books() as books:
        invoices = books.invoices()
    found = [
        str(one)
        for one in invoices
        if search.strip().casefold() in f"{one.number} {one.supplier}".casefold()
        and state in (None, one.state)
    ]
    suppliers = ", ".join(sorted({one.supplier for one in invoices}))
    return "\n".join(found) or f"No {f'{state} ' if state else ''}invoice matches. Suppliers: {suppliers}."


async def start_payment(invoice: str) -> str:
    """Start paying an open invoice in full, given its number. Approvals and the bank's answer come later."""
    call = tool_context()
    # If this call is made again after a crash, it gets the same session and the same turn.
    session_id = f"payment-{call.idempotency_key}"
    found = await asyncio.to_thread(_reserve, invoice, session_id)
    payment = {"invoice": found.number, "supplier": found.supplier, "amount": str(found.amount)}
    turn_id = await call.send(f"Pay {found.number}", session_id=session_id, input={"payment": payment})
    await asyncio.to_thread(_note_turn, invoice, session_id, turn_id)
    return f"Started the payment of {found.title} in turn {turn_id}."


def _reserve(number: str, session_id: str) -> Invoice:
    user = tool_context().user_id
    with open_books() as books:
        invoice = books.invoice(number)
        if invoice.session_id == session_id:
            return invoice
        if invoice.state != "open":
            raise ToolException(f"Only an open invoice can be paid. {invoice}")
        if user is None and invoice.amount > NEEDS_A_REQUESTER:
            raise ToolException(
                f"{invoice.title} needs two approvers other than its requester, so say who you are (--user)."
            )
        return books.update(invoice, state="requested", note=None, requester=user, session_id=session_id)


def _note_turn(number: str, session_id: str, turn_id: str) -> None:
    with open_books() as books:
        if (invoice := books.invoice(number)).session_id == session_id:
            books.update(invoice, turn_id=turn_id)


def withdraw_payment(invoice: str) -> str:
    """Withdraw a payment that hasn't gone to the bank, so that its invoice is open again."""
    with open_books() as books:
        found = books.invoice(invoice)
        if found.state == "requested":
            found = books.reopen(found, "Its payment was withdrawn.")
        elif found.state != "open":
            raise ToolException(f"It is too late to withdraw. {found}")
    return str(found)


def reconcile() -> str:
    """Bring the invoices into step with the bank's statement, and report what needs a person's attention."""
    corrected, attention = [], []
    with open_books() as books:
        transfers = {one["idempotency_key"]: one for one in bank.statement(books.tenant)}
        count = len(transfers)
        for invoice in books.invoices():
            transfer = transfers.pop(invoice.idempotency_key, None)
            if transfer is None:
                if invoice.idempotency_key:
                    attention.append(f"The bank has no transfer for it: {invoice}")
                elif invoice.due < str(date.today()):
                    attention.append(f"Overdue: {invoice}")
            elif transfer["state"] == "pending":
                attention.append(f"Pending at the bank: {invoice}")
            elif transfer["state"] != invoice.state:
                now = books.update(
                    invoice, state=transfer["state"], reference=transfer["reference"], note=None
                )
                corrected.append(f"Corrected from {invoice.state}: {now}")
    attention += [f"Not in the books: {one['reference']}, to {one['payee']}." for one in transfers.values()]
    total = f"Transfers checked: {count}. Invoices corrected: {len(corrected)}."
    return "\n".join([total, *corrected, *attention])
