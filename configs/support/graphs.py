"""The analyst, an ordinary LangGraph graph: it totals the orders, and the crew's model explains them."""

from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import HumanMessage, SystemMessage
from langgraph.graph import START, MessagesState, StateGraph

from .shop import transaction


class Report(MessagesState):
    figures: str


def total_up(state: Report) -> dict[str, str]:
    with transaction() as database:
        orders, sold = database.execute("SELECT COUNT(*), SUM(cents) FROM orders").fetchone()
        refunds, returned = database.execute("SELECT COUNT(*), TOTAL(cents) FROM refunds").fetchone()
    figures = f"{orders} orders for ${sold / 100:.2f}; {refunds} refunded for ${returned / 100:.2f}"
    return {"figures": f"{figures}, which is {returned / sold:.1%} of sales"}


def analyst(model: BaseChatModel) -> StateGraph[Report]:
    async def explain(state: Report) -> dict[str, Any]:
        instruction = SystemMessage("Answer in two sentences at most, from the figures alone.")
        figures = HumanMessage(f"Figures: {state['figures']}")
        return {"messages": [await model.ainvoke([instruction, *state["messages"], figures])]}

    return StateGraph(Report).add_sequence([total_up, explain]).add_edge(START, "total_up")
