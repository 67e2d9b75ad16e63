from langchain.agents import create_agent
from ledger import note

from steadycrew import Wait


def pay(invoice: int) -> Wait:
    """Pay an invoice."""
    note(f"pay {invoice}")
    return Wait(f"payment:{invoice}", note="Waiting for the bank")


def wire(amount: int) -> str:
    """Send money."""
    note(f"wire {amount}")
    return "sent"


def looping(model, tools):
    return create_agent(model, tools)


def waiter(state):
    note("waiter")
    return Wait("word")
