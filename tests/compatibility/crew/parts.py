import os

from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt

from steadycrew import tool_context

REFUNDS = []


def refund(order: int) -> str:
    """Refund an order."""
    REFUNDS.append(tool_context().idempotency_key)
    return f"refunded {order}"


def fragile(state):
    if os.environ.get("FRAGILE_IS_BROKEN"):
        raise RuntimeError("broken")
    return "mended"


def words(state):
    return state["task"].split()


def shout(state):
    if state["task"] == "bad":
        raise ValueError("a bad word")
    return state["task"].upper()


def total(state):
    return f"{len(state['input'])} words"


class Count(MessagesState):
    count: int


def add(state):
    return {"count": state.get("count", 0) + interrupt("By how much?")}


def tell(state):
    return {"messages": [("ai", f"The count is {state['count']}")]}


counter = StateGraph(Count).add_sequence([add, tell]).add_edge(START, "add")
