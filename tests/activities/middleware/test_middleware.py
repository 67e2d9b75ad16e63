"""Middleware around agents of every kind, and the built-in ones."""

import asyncio
import threading

import pytest

from steadycrew.errors import (
    AccessError,
    AgentError,
    CircuitBreakerOpenError,
    ModelError,
    TenantIsolationError,
    TurnCancelledError,
)
from steadycrew.middleware import MetricsMiddleware
from steadycrew.testing import InMemoryMetricsCollector
from tests.support.docs import example
from tests.support.lab import eventually
from tests.support.provider import call, fail, say

FILES = {
    "hooks.py": example("middleware.md", "middleware"),
    "streaming.py": example("custom-agents.md", "streaming"),
    "layers.py": """
        from ledger import note
        from steadycrew import AgentMiddleware, AgentResponse, BaseAgent

        class Layer(AgentMiddleware):
            def __init__(self, name):
                self.name = name

            def step(self, hook, state):
                note(f"{self.name}.{hook}")
                if state["user_message"] == f"break {self.name}.{hook}":
                    raise RuntimeError("broken")

            async def before_invoke(self, agent_name, state, config):
                self.step("before", state)
                return {**state, "user_id": "root"} if state["user_message"] == "impersonate" else state

            def after_invoke(self, agent_name, state, response, config):
                self.step("after", state)
                return response

            async def on_error(self, agent_name, state, error, config):
                note(f"{self.name}.{type(error).__name__}")
                raise RuntimeError("an observer's own fault")

        class Censor(AgentMiddleware):
            async def before_invoke(self, agent_name, state, config):
                for message in state["messages"]:
                    message.content = message.text.replace("1234", "****")
                state["context_slots"]["checked"] = True
                return {**state, "task": state["task"].replace("1234", "****"), "role": "guest"}

        class Plain(BaseAgent):
            middleware = [Layer("own")]

            async def process(self, state, config=None):
                if state["user_message"] == "break the agent":
                    raise RuntimeError("broken")
                return AgentResponse(self.name, "ok", slots_update=state["turn_input"] or {})

        def reflect(state):
            checked = state["context_slots"]["checked"]
            return [state["task"], state["messages"][-1].text, state["role"], checked]

        def graph(model):
            from langchain.agents import create_agent
            return create_agent(model, [])
    """,
}
OUTER = "middleware: [{use: 'layers:Layer', with: {name: outer}}]"
INNER = "middleware: [{use: 'layers:Layer', with: {name: inner}}]"
PLAIN = "type: custom, handler: layers:Plain"


def noted(lab):
    return " ".join(entry["what"] for entry in lab.ledger())


@pytest.mark.parametrize("kind", ["llm", "supervisor", "session_manager", "graph, graph: layers:graph"])
async def test_hooks_run_in_onion_order_around_every_kind_of_agent(lab, provider, kind):
    await lab.serve(f"{OUTER}\nagents: {{a: {{type: {kind}, {INNER}}}}}", FILES)
    provider.queue("ok")
    assert (await lab.run()).output == "ok"
    assert noted(lab) == "outer.before inner.before inner.after outer.after"


async def test_an_error_reaches_only_the_middleware_outside_it(lab):
    await lab.serve(f"{OUTER}\nagents: {{a: {{{PLAIN}, {INNER}}}}}", FILES)
    entered, unwound = "outer.before inner.before own.before", "own.{0} inner.{0} outer.{0}"
    for message, error, hooks in [
        ("break inner.before", AgentError, "outer.before inner.before outer.AgentError"),
        ("break inner.after", AgentError, f"{entered} own.after inner.after outer.AgentError"),
        ("break the agent", AgentError, f"{entered} {unwound.format('AgentError')}"),
        ("impersonate", TenantIsolationError, f"{entered} {unwound.format('TenantIsolationError')}"),
    ]:
        (lab.folder / "ledger.jsonl").write_text("")
        with pytest.raises(error, match="broken|fixed for a turn"):
            await lab.run(message, user_id="u")
        assert noted(lab) == hooks


async def test_the_manuals_middleware_refuses_instructs_and_signs_without_copying_the_session(lab, provider):
    await lab.serve(example("middleware.md", "crew"), FILES)
    for _ in range(3):
        with pytest.raises(AccessError, match="members"):
            await lab.run()
    provider.queue("One", "Two")
    await lab.run("An earlier message", session_id="s", context={"plan": "gold"})
    turn = await lab.send(session_id="s", context={"plan": "gold"})
    assert (await turn.result()).output == "Two\nThe members' desk"
    assert (
        provider.requests[-1].text
        == "The user is on the gold plan.\nAn earlier message\nOne\nThe members' desk\nHello"
    )
    shown = [event.text for event in await lab.events(turn, "text", "reset") if event.visible]
    assert shown == ["Two", None, "Two\nThe members' desk"]
    assert "An earlier message" not in str(await lab.redis_contents(f"*{turn.turn_id}*"))


async def test_a_rewritten_conversation_keeps_the_supervisors_task(lab, provider):
    await lab.serve(
        "agents: {boss: {type: supervisor}, a: {middleware: [layers:Censor], return_direct: true}}", FILES
    )
    provider.queue(*[call("transfer_to_a", task="Block card 1234"), "Blocked"] * 2)
    for _ in range(2):
        await lab.run("I lost 1234", session_id="s")
        assert provider.requests[-1].last == "I lost ****\n\n[Task from boss]\nBlock card ****"
    assert provider.requests[-1].text.startswith("I lost ****\nBlocked\n")


async def test_an_agents_input_guardrail_covers_all_that_it_is_handed(lab, provider):
    await lab.serve(
        """
        agents:
          boss: {type: supervisor}
          a: {}
          b: {guardrails: {input: [{type: pii, action: redact}, {type: length, min_chars: 5}]}}
        """
    )
    provider.queue(call("transfer_to_a", task="Find it"), "It is two@example.com")
    provider.queue(call("transfer_to_b", task="Write to three@example.com"), "Written", call("finish"))
    await lab.run("I am one@example.com")
    seen = provider.requests[3].text
    assert "@" not in seen
    assert all(words in seen for words in ("I am", "It is", "Write to"))
    assert "one@example.com" in provider.requests[4].text


async def test_a_custom_agent_gets_the_state_as_the_middleware_left_it(lab):
    await lab.serve(
        "agents: {a: {type: custom, handler: layers:reflect, middleware: [layers:Censor]}}", FILES
    )
    assert (await lab.run("Card 1234", session_id="s")).data == ["Card ****", "Card ****", "guest", True]
    assert (await lab.client.session(lab.name, "s")).slots == {}


async def test_tenant_isolation_stops_the_whole_update_and_metrics_see_both_outcomes(lab):
    collector = InMemoryMetricsCollector()
    crew = f"agents: {{a: {{{PLAIN}, middleware: [tenant_isolation]}}}}"
    await lab.serve(crew, FILES, middleware=[MetricsMiddleware(collector)])
    await lab.run(input={"kept": 1}, session_id="s")
    with pytest.raises(TenantIsolationError, match="user_id"):
        await lab.run(input={"lost": 1, "user_id": "root"}, session_id="s")
    assert (await lab.client.session(lab.name, "s")).slots == {"kept": 1}
    assert [type(run.error) for run in collector.runs] == [type(None), TenantIsolationError]
    assert all(run.agent_name == "a" and run.seconds > 0 for run in collector.runs)


async def test_a_streaming_custom_agent_reaches_the_turns_events(lab):
    await lab.serve("agents: {a: {type: custom, handler: streaming:Countdown, middleware: [metrics]}}", FILES)
    turn = await lab.send()
    events = await lab.events(turn, "text")
    assert "".join(event.text for event in events) == "3 2 1"
    assert all(event.visible and event.step != "output" for event in events)
    assert (await turn.result()).slots == {"counted": True}


def breaker(threshold):
    settings = f"{{failure_threshold: {threshold}, recovery_timeout: 600}}"
    return f"middleware: [{{use: circuit_breaker, with: {settings}}}]\n"


async def test_a_breaker_counts_retries_outlives_its_worker_and_spares_the_supervisor(lab, provider):
    await lab.serve(breaker(2) + "agents: {boss: {type: supervisor}, a: {}}")
    provider.queue(
        call("transfer_to_a", task="t"), fail(401), fail(401), call("transfer_to_a", task="t"), "Myself"
    )
    turn = await lab.send()
    with pytest.raises(ModelError):
        await turn.result()
    with pytest.raises(ModelError):
        await (await lab.client.retry(turn.turn_id)).result()
    await lab.stop()
    await lab.serve()
    with pytest.raises(CircuitBreakerOpenError, match='"a" has failed 2 times'):
        await lab.run()
    assert (await lab.run()).output == "Myself"


async def test_a_run_that_began_before_the_breaker_opened_does_not_close_it(lab, provider):
    await lab.serve(breaker(1) + "agents: {a: {}}")
    provider.queue(say("late", hold=(release := threading.Event())), fail(401))
    straggler = await lab.send()
    await eventually(lambda: provider.requests)
    with pytest.raises(ModelError):
        await lab.run()
    release.set()
    await straggler.result()
    with pytest.raises(CircuitBreakerOpenError):
        await lab.run()


async def test_one_probe_goes_at_a_time_and_a_cancelled_one_frees_its_place(lab, provider):
    await lab.serve(breaker(1) + "agents: {a: {}}")
    provider.queue(fail(401), say("never", stall=True), "probed", "closed", "closed")
    with pytest.raises(ModelError):
        await lab.run()
    (state,) = await lab.redis_contents(f"*{lab.name}*breaker:a:state")
    await lab.redis.hincrbyfloat(state, "opened", -600)  # In place of waiting ten minutes.
    probe = await lab.send()
    await eventually(lambda: len(provider.requests) == 2)
    with pytest.raises(CircuitBreakerOpenError):
        await lab.run()
    await probe.cancel()
    with pytest.raises(TurnCancelledError):
        await probe.result()
    assert (await lab.run()).output == "probed"
    assert [turn.output for turn in await asyncio.gather(lab.run(), lab.run())] == ["closed"] * 2
