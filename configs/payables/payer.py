"""One payment, in a turn and a session of its own. It may wait for days, and no model has a say in it."""

import os
from decimal import Decimal

from langchain_core.tools import ToolException, tool

from steadycrew import OrchestratorState, Wait, tool_context

from . import bank
from .books import Invoice, open_books


def payer(state: OrchestratorState) -> str:
    # This runs again from the top after each wait. Its effects are in tools, which are not called twice.
    payment = state["input"]["payment"]
    try:
        answer = pay.invoke(payment)
    except ToolException as error:  # It was rejected, it didn't fit the invoice, or the bank never answered.
        paid, problem = None, str(error)
    else:
        paid, problem = answer.get("paid") if isinstance(answer, dict) else None, ""
        if not isinstance(paid, bool):
            paid, problem = None, "The bank's answer could not be read."
    return str(record_outcome.invoke({"invoice": payment["invoice"], "paid": paid, "problem": problem}))


@tool
def pay(invoice: str, supplier: str, amount: Decimal) -> Wait:
    """Send an invoice's amount, in euros, to its supplier, and wait for the bank's answer."""
    call = tool_context()
    timeout = float(os.environ.get("PAYABLES_BANK_SECONDS") or 86_400)
    # The invoice is bound to this call's key before the money moves, so a crash lets no other call in.
    with open_books() as books:
        found = books.invoice(invoice)
        if found.idempotency_key != call.idempotency_key:
            if found.state != "requested" or not _is_this_turns(found):
                raise ToolException(f"This turn has no request to pay {found.number}.")
            # The rules and the approvers go by the arguments, so those have to be the invoice's own.
            if (supplier, amount) != (found.supplier, found.amount):
                raise ToolException(f"{found.number} can only be paid in full, and to its own supplier.")
            books.update(found, state="sent", idempotency_key=call.idempotency_key, approved_by=call.approver)
    reference = bank.send(
        key=call.idempotency_key,
        crew=call.crew,
        tenant=found.tenant,
        invoice=found.number,
        payee=found.supplier,
        cents=found.cents,
    )
    with open_books() as books:
        books.update(found, reference=reference)
    return Wait(f"payment:{reference}", timeout_seconds=timeout, note=f"Waiting for the bank: {found.number}")


@tool
def record_outcome(invoice: str, paid: bool | None, problem: str) -> str:
    """Write down how this turn's payment ended. `paid` is the bank's answer. With none, see `problem`."""
    with open_books() as books:
        found = books.invoice(invoice)
        if not _is_this_turns(found):
            return f"This turn paid nothing. {found}"
        if found.state == "requested":
            found = books.reopen(found, problem)
        elif found.state == "sent" and paid is None:
            found = books.update(found, state="unknown", note=problem)
        elif found.state == "sent":
            found = books.update(found, state="paid" if paid else "refused")
        # In any other state, `reconcile` has read the outcome off the statement already.
    return str(found)


def _is_this_turns(invoice: Invoice) -> bool:
    call = tool_context()
    return (invoice.session_id, invoice.requester) == (call.session_id, call.user_id)
