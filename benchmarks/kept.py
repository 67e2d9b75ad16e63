"""The room that a turn takes in Redis for its requests, and for what a fork needs."""

import random
import secrets
from typing import Any

import redis.asyncio
from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatResult

from benchmarks.measures import Bench, verdict
from steadycrew import Turn, Worker, load_crew, tool_context

_WORDS = [secrets.token_hex(3) for _ in range(5000)]
_AGENTS = {"llm": "{", "graph": "{type: graph, graph: benchmarks.kept:graph, "}
_CREW = "agents: {a: %stools: [benchmarks.kept:fetch]}}\nlimits: {max_steps: 300}\nsession: {memory: buffer}"


def _text(chars: int) -> str:
    return " ".join(random.choices(_WORDS, k=chars // 7))


def fetch() -> str:
    """Fetch a text."""
    call = tool_context()
    if call.context["slot"]:
        call.slots.set("latest", _text(call.context["slot"]))
    return _text(call.context["result"])


def graph(model: BaseChatModel, tools: list[Any]) -> Any:
    return create_agent(model, tools)


class CountingModel(BaseChatModel):
    """Calls the tool as often as the user's message says, and then answers."""

    _llm_type = property(lambda self: "counting")

    def bind_tools(self, tools: Any, **options: Any) -> Any:
        return self

    def _generate(self, messages: list[BaseMessage], *args: Any, **options: Any) -> ChatResult:
        start = max(index for index, message in enumerate(messages) if message.type == "human")
        calls = [{"name": "fetch", "args": {}, "id": f"call_{secrets.token_hex(12)}"}]
        is_done = (len(messages) - start) // 2 >= int(messages[start].text)
        reply = AIMessage(_text(1000)) if is_done else AIMessage("", tool_calls=calls)
        return ChatResult(generations=[ChatGeneration(message=reply)])


async def _share(bench: Bench, turn: Turn, session_before: int) -> tuple[float, int]:
    """What is kept for looking back, relative to all else that the turn added. And the session's size."""
    async with redis.asyncio.from_url(bench.environment["REDIS_URL"], decode_responses=True) as server:
        keys = [
            *await server.keys(f"*{{turn:{turn.turn_id}}}*"),
            *await server.keys(f"*:{turn.session_id}}}*"),
        ]
        sizes = {key: await server.memory_usage(key, samples=0) for key in keys}
    looking_back = sizes.pop(f"sc1:{{turn:{turn.turn_id}}}:whole")
    session = sum(size for key, size in sizes.items() if "{session:" in key)
    return looking_back / (sum(sizes.values()) - session_before), session


async def kept(bench: Bench) -> None:
    """Redis's memory for looking back, relative to the rest of a turn"""
    for kind, agent in _AGENTS.items():
        folder = bench.folder / f"kept-{kind}"
        folder.mkdir()
        (folder / "crew.yaml").write_text(_CREW % agent)
        addresses = {"temporal": bench.temporal, "redis": bench.environment["REDIS_URL"]}
        async with Worker(load_crew(folder, model=CountingModel()), **addresses):

            async def run(
                calls: int, result: int, slot: int = 0, crew: str = folder.name, **ids: str
            ) -> Turn:
                sent = await bench.client.send(
                    crew, str(calls), context={"result": result, "slot": slot}, **ids
                )
                return await sent.result()

            for result, slot in [(0, 0), (1000, 0), (10_000, 0), (1000, 1000)]:
                share, _ = await _share(bench, await run(bench.size(50), result, slot), 0)
                verdict(f"{kind}, 100 steps, results of {result:,} B, a slot of {slot:,} B", share, 0.25)
            session = 0
            for _ in range(bench.size(50)):
                share, session = await _share(bench, await run(1, 1000, session_id=f"old-{kind}"), session)
            print(f"  {kind}, a turn of 3 steps that is its session's 50th: {share:.3g}")
