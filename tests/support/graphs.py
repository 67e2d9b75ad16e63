"""What the tests of graph agents share."""

import textwrap

SHOP = """
import asyncio, operator, time, uuid
from typing import Annotated, TypedDict

from langchain.agents import create_agent
from langchain.agents import middleware as stock
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, ToolRuntime, tools_condition
from langgraph.types import Command, RetryPolicy, Send, interrupt
from ledger import count, is_open, note, wait_for

from steadycrew import tool_context

@tool
def look(order: int) -> str:
    "Look an order up."
    note("look", order=order)
    return f"order {order} is paid"

@tool
def refund(order: int, amount: int = 10) -> str:
    "Refund an order."
    note("refund", order=order, amount=amount)
    return f"refunded {amount} of {order}"

@tool
async def credit(order: int) -> str:
    "Refund an order as credit."
    note("credit", order=order)
    return f"credited {order}"

TOOLS = [look, refund, credit]

def said(text):
    return {"messages": [AIMessage(str(text))]}

def line(*nodes, state=MessagesState):
    return StateGraph(state).add_sequence(nodes).add_edge(START, nodes[0].__name__)

def tool_loop(model, tools=TOOLS, **options):
    async def think(state):
        return {"messages": [await model.bind_tools(tools).ainvoke(state["messages"])]}

    builder = line(think).add_node("tools", ToolNode(tools, **options))
    return builder.add_conditional_edges("think", tools_condition).add_edge("tools", "think")
"""

STOCK_AGENT = "graph = lambda model: create_agent(model, TOOLS)"
TOOL_NODE = "graph = lambda model: tool_loop(model)"
GATED = "policy: {tools: {refund: {approval: always}, credit: {approval: always}}}"


def crew(source, yaml="", agent=""):
    """The arguments of `lab.serve` for one agent, whose `graph` is defined in `source`."""
    text = f"agents: {{desk: {{type: graph, graph: 'desk:graph', {agent}}}}}\n{yaml}"
    return text, {"desk.py": SHOP + textwrap.dedent(source)}


def gate(*tools):
    return "policy: {tools: {" + ", ".join(f"{tool}: {{approval: always}}" for tool in tools) + "}}"


def noted(lab):
    return [entry["what"] for entry in lab.ledger()]


async def approve_next(lab, turn, **decision):
    approval = await lab.approval(turn)
    await lab.client.approve(approval.id, by="ops", **decision)
    return approval
