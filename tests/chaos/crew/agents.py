"""The agents that are written in Python. Both do what an `llm` agent does: ask, call tools, and ask again."""

import os

from langchain.agents import create_agent
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from tools import crash, export_1, look_up, pay, refund, wire_1

from steadycrew import AgentResponse, BaseAgent


def analyst(model, tools):
    return create_agent(model, tools)


def _waiting_tools():
    """Imported late, since a release that predates waits can't import them."""
    from waiting import disburse, pause, remit

    from steadycrew import ask_user

    return {"ask_user": ask_user} | {one.__name__: tool(one) for one in (remit, pause, disburse)}


class Teller(BaseAgent):
    def __init__(self, llm):
        super().__init__()
        self._tools = {one.__name__: tool(one) for one in (look_up, pay, refund, wire_1, export_1, crash)}
        if os.environ["CHAOS_WAITS"]:
            self._tools |= _waiting_tools()
        self._model = llm.bind_tools(list(self._tools.values()))

    async def process(self, state, config=None):
        messages = [HumanMessage(state["task"])]
        while (reply := await self._model.ainvoke(messages)).tool_calls:
            messages += [reply, *[await self._tools[call["name"]].ainvoke(call) for call in reply.tool_calls]]
        return AgentResponse("teller", reply.text)
