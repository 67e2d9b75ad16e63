"""Logs, callbacks, traces and metrics; and the order in which a worker closes things."""

import re
import socket
from collections import Counter
from contextlib import asynccontextmanager

import aiohttp
from langchain_core.callbacks import BaseCallbackHandler

from steadycrew import load_crew
from tests.support.docs import example
from tests.support.lab import run_python
from tests.support.provider import call, say

FILES = {
    "tools.py": """
        import structlog
        from ledger import note
        from steadycrew import AgentMiddleware, tool_context
        from steadycrew.testing import InMemorySessionStore

        def look() -> str:
            "Look."
            structlog.get_logger().info("looking")
            return str(tool_context().resources)

        def graph(model):
            from langchain.agents import create_agent
            return create_agent(model, [])

        def metadata(state):
            return state["messages"][-1].response_metadata

        class Store(InMemorySessionStore):
            well = True

            async def health_check(self):
                return self.well

            async def aclose(self):
                note("store")

        class Noisy(AgentMiddleware):
            def close(self):
                note("middleware")
                raise RuntimeError("it won't close")
    """
}


async def test_a_replayed_turn_is_one_trace_with_no_span_log_line_or_metric_twice(lab, provider):
    crew = "agents: {a: {tools: [tools:look, ask_user], middleware: [metrics, opentelemetry]}}"
    folder = lab.write(crew, FILES)
    # The question ends a workflow task. Without it, the whole turn would fit in one.
    question = call("ask_user", question="Enough?").but(output_tokens=2)
    provider.queue(call("look").but(output_tokens=3), question, say("Done", output_tokens=4))
    finished = await run_python("-m", "tests.worker.observed_turn", folder, env=lab.env)
    seen = finished.json

    names = Counter(name for name, _ in seen["spans"])
    assert len({trace for _, trace in seen["spans"]}) == 1
    assert names["chat openai:gpt-5-mini"] == names["RunActivity:call_model"] == 3
    assert names["StartActivity:call_model"] == 3
    assert names["StartActivity:call_tool"] == names["RunActivity:call_tool"] == 3  # A question takes two.
    for name in ("request", "invoke_agent a", "execute_tool look", "RunWorkflow:TurnWorkflow"):
        assert names[name] == 1, names

    assert set(Counter(line["event"] for line in seen["logs"]).values()) == {1}
    (line,) = [line for line in seen["logs"] if line["event"] == "looking"]
    assert (line["request_id"], line["langgraph_node"], line["langgraph_step"]) == (seen["turn"], "a", 1)
    assert line["step"] and re.fullmatch("[0-9a-f]{24}", line["session_id"] + line["user_id"])
    assert "private-" not in str(seen["logs"])

    def metric(name, label="", of="steadycrew"):
        return re.findall(rf"^{of}_{name}{{.*{label}.*}} (\S+)$", seen["metrics"], re.M)

    (tasks,) = metric("workflow_task_queue_poll_succeed", of="temporal")
    assert int(tasks) > 1 and not metric("sticky_cache_hit", of="temporal"), "Nothing was replayed."
    assert metric("turns") == metric("tool_calls", "look") == metric("agent_runs") == ["1"], seen["metrics"]
    assert metric("agent_duration_count") == ["1"]
    assert (metric("model_calls"), metric("tokens", 'direction="output"')) == (["3"], ["9"])


async def test_callbacks_reach_every_model_call_with_its_turn(lab, provider):
    class Listener(BaseCallbackHandler):
        def on_chat_model_start(self, serialized, messages, *, metadata, **_):
            heard.append((metadata["request_id"], metadata["user_id"]))

    heard = []
    await lab.serve(
        """
        agents: {boss: {type: supervisor}, g: {type: graph, graph: tools:graph, return_direct: true}}
        session: {memory: summary, max_tokens: 10}
        """,
        FILES,
        worker={"callbacks": [Listener()]},
    )
    provider.queue(call("transfer_to_g", task="t"), "From the graph", "A summary", "Myself")
    first, second = [await lab.run(session_id="s", user_id="u") for _ in range(2)]
    assert heard == [(first.turn_id, "u")] * 2 + [(second.turn_id, "u")] * 2


async def test_a_reply_carries_its_turn_and_its_usage_to_the_client_and_to_the_next_agent(lab, provider):
    await lab.serve(
        """
        agents:
          boss: {type: supervisor}
          a: {tools: [tools:look]}
          b: {type: custom, handler: tools:metadata}
        """,
        FILES,
    )
    used = {"input_tokens": 10, "output_tokens": 2}
    provider.queue(call("transfer_to_a", task="t"), call("look").but(**used), say("Seen", **used))
    provider.queue(call("transfer_to_b", task="t"), call("finish"))
    turn = await lab.run(session_id="s", user_id="u")
    assert turn.data == {
        "request_id": turn.turn_id,
        "session_id": "s",
        "user_id": "u",
        "langgraph_step": 2,
        "langgraph_node": "a",
        "token_usage": {"input_tokens": 20, "output_tokens": 4, "total_tokens": 24},
    }
    assert turn.data in [message.response_metadata for message in turn.messages]


async def test_the_manuals_worker_lends_its_resources_and_counts_usage(lab, provider):
    crew, page = load_crew(lab.write("agents: {a: {tools: [tools:look]}}", FILES)), {}
    exec(example("observability.md", "worker"), page)
    provider.queue(call("look").but(output_tokens=3), say("Done", output_tokens=4))
    async with page["make_worker"](crew, **lab.addresses):
        await lab.run()
    assert provider.requests[-1].last == "{'open': True}"
    assert [usage["output_tokens"] for usage in page["usage"].usage_metadata.values()] == [7]


async def test_the_store_is_in_the_health_check_and_closes_after_middleware_and_before_the_lifespan(lab):
    @asynccontextmanager
    async def lifespan():
        yield
        closed.extend([*(entry["what"] for entry in lab.ledger()), "lifespan"])

    closed = []
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    crew = await lab.serve(
        "agents: {a: {}}\nmiddleware: [tools:Noisy]\nsession: {store: tools:Store}",
        FILES,
        worker={"lifespan": lifespan, "health": str(port)},
    )
    async with aiohttp.ClientSession() as http:
        for crew.plugins.store.well in (True, False):
            checks = await (await http.get(f"http://127.0.0.1:{port}/healthz")).json()
            assert checks["session_store"] is crew.plugins.store.well
    await lab.stop()
    assert closed == ["middleware", "store", "lifespan"]
