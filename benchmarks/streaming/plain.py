"""The job on LangGraph and `ChatOpenAI`, with no checkpointer. It prints its figures as JSON.

Its arguments are the model's address, the number of turns at once, and the tokens in a reply.
"""

import asyncio
import json
import sys
import time
from collections.abc import Awaitable, Callable
from statistics import median
from typing import Any, TypeVar

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import SystemMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph

from benchmarks.job import fetch
from benchmarks.streaming.model import FIRST_TOKEN_SECONDS, asking_for

T = TypeVar("T")

_ARRIVAL_SECONDS = 2


def agent(model: BaseChatModel) -> Any:
    """The worker agent, both here and as steadycrew's graph agent."""
    return create_agent(model, [fetch], system_prompt="Work")


async def at_once(count: int, turn: Callable[[], Awaitable[T]]) -> list[T]:
    """The turns begin over two seconds, so that their tokens don't arrive in step."""

    async def after(seconds: float) -> T:
        await asyncio.sleep(seconds)
        return await turn()

    return await asyncio.gather(*(after(_ARRIVAL_SECONDS * number / count) for number in range(count)))


@tool
def transfer_to_worker(task: str) -> None:
    """Give the worker a task."""


def _routed(model: BaseChatModel) -> Any:
    router = model.bind_tools([transfer_to_worker])

    async def route(state: MessagesState) -> None:
        await router.ainvoke([SystemMessage("Route"), *state["messages"]])

    steps = StateGraph(MessagesState).add_sequence([("route", route), ("worker", agent(model))])
    return steps.add_edge(START, "route").compile()


async def _turn(graph: Any, tokens: int) -> float:
    """Returns the milliseconds that it added before the first token."""
    began = time.monotonic()
    stream = graph.astream({"messages": asking_for(tokens)}, stream_mode="messages", subgraphs=True)
    await anext(stream)
    waited = time.monotonic() - began
    async for _ in stream:
        pass
    return 1000 * (waited - FIRST_TOKEN_SECONDS)


async def _measure(url: str, count: int, tokens: int) -> dict[str, float]:
    model = ChatOpenAI(model="mock", base_url=url, api_key="unused", stream_usage=True)
    alone, routed = agent(model), _routed(model)
    await _turn(routed, 1)
    first_token = median([await _turn(alone, 1) for _ in range(5)])
    before = time.process_time()
    await at_once(count, lambda: _turn(routed, tokens))
    return {"first_token": first_token, "cpu": 1000 * (time.process_time() - before) / count}


if __name__ == "__main__":
    print(json.dumps(asyncio.run(_measure(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])))))
