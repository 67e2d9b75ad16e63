"""Tools that exit, hang or kill the process. The worker and the other turns go on."""

import asyncio
import threading

import pytest

from steadycrew.activities import threads
from steadycrew.activities.calls import tool_call as tool_calls
from steadycrew.errors import AgentError, WorkerLostError
from steadycrew.worker.local.processes import free_ports
from tests.support.desk import results
from tests.support.lab import eventually, health
from tests.support.provider import call, calls, say

FILES = {
    "tools.py": """
    import asyncio, os, sys
    from langchain.agents import create_agent
    from ledger import is_open, note, wait_for

    class Odd(BaseException):
        pass

    def leave(how):
        raise {"exit": SystemExit(2), "interrupt": KeyboardInterrupt(), "odd": Odd()}[how]

    def in_thread(how: str):
        "Leave."
        leave(how)

    async def on_loop(how: str):
        "Leave."
        leave(how)

    async def in_task(how: str):
        "Leave."
        asyncio.get_running_loop().call_soon(sys.exit, 3)
        await asyncio.gather(on_loop(how))

    def hang(number: int):
        "Hang."
        wait_for("free")

    def look():
        "Look."
        return "seen"

    def crash():
        "Crash."
        note("crash")
        if not is_open("mended"):
            os._exit(1)
        return "fine"

    async def exiting_agent(state):
        await asyncio.gather(on_loop("exit"))

    def graph(model, tools):
        from langchain.agents.middleware import ToolRetryMiddleware

        return create_agent(model, tools, middleware=[ToolRetryMiddleware(max_retries=0)])
    """
}
LEAVING = "tools: [tools:in_thread, tools:on_loop, tools:in_task]"


@pytest.mark.parametrize("kind", ["type: llm", "type: graph, graph: 'tools:graph'"])
async def test_an_exit_is_the_tools_error(lab, provider, kind):
    lab.write(f"agents: {{a: {{{kind}, {LEAVING}}}}}", FILES)
    worker = await lab.spawn()
    ways = [
        (tool, {"how": how})
        for tool in ("in_thread", "on_loop", "in_task")
        for how in ("exit", "interrupt", "odd")
    ]
    provider.queue(calls(*ways), say("Sorry"))
    assert (await lab.run()).output == "Sorry"
    assert [" raised " in result for result in results(provider.requests[1])] == [True] * len(ways)
    assert worker.returncode is None


async def test_an_exit_in_an_agents_task_fails_its_turn_alone(lab):
    await lab.serve("agents: {a: {type: custom, handler: 'tools:exiting_agent'}}", FILES)
    with pytest.raises(AgentError, match="SystemExit"):
        await lab.run()


async def test_hung_threads_starve_no_other_tool_and_show_in_health_and_doctor(lab, provider, monkeypatch):
    for module in (threads, tool_calls):
        monkeypatch.setattr(module, "MOST_HUNG", 4)
    (port,) = free_ports(1)
    crew = "agents: {a: {tools: [tools:hang, tools:look]}}\npolicy: {tools: {hang: {timeout_seconds: 0.1}}}"
    await lab.serve(crew, FILES, worker={"health": str(port)})
    provider.queue(calls(*(("hang", {"number": n}) for n in range(4))), call("look"), say("Done"))

    async def complaints():
        return [one for one in await lab.client.doctor() if lab.name in one.name and one.status == "failed"]

    try:
        await lab.run()
        *hung, looked = results(provider.requests[-1])
        assert looked == "seen" and all("still hang" in result for result in hung)
        assert await health(port) == {"temporal": True, "redis": True, "polling": True, "threads": False}
        assert "of hang" in (await eventually(complaints))[0].detail
    finally:
        lab.open_gate("free")

    async def is_healthy():
        return all((await health(port)).values())

    await eventually(is_healthy)


def test_work_that_got_no_thread_never_runs_later(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    ran = []
    with threads.Threads() as pool:
        with monkeypatch.context() as patched, pytest.raises(threads.NoThread):
            patched.setattr(threading.Thread, "start", refuse)
            pool.submit(ran.append, "refused")
        pool.submit(ran.append, "accepted").result()
        assert (ran, pool.starved) == (["accepted"], True)


async def test_an_approved_call_that_is_refused_a_thread_halfway_is_not_made_again_unasked(lab, provider):
    tool = """
        from ledger import note
        from steadycrew.activities.threads import NoThread

        async def pay():
            "Pay."
            note("pay")
            raise NoThread("the worker can't start a thread")
    """
    await lab.serve(
        "agents: {a: {tools: [tools:pay]}}\npolicy: {tools: {pay: {approval: always}}}", {"tools.py": tool}
    )
    provider.queue(call("pay"))
    turn = await lab.send()
    await lab.client.approve((await lab.approval(turn)).id)
    assert ((await lab.approval(turn)).kind, len(lab.ledger("pay"))) == ("unknown_outcome", 1)


@pytest.mark.parametrize("rule", ["{cost_usd: 1}", "{}"], ids=["priced", "free"])
async def test_a_tool_that_was_cut_off_makes_no_more_calls_and_gives_no_false_result(lab, provider, rule):
    tools = """
        from langchain_core.tools import tool
        from ledger import count, note, wait_for

        @tool
        def pay():
            "Pay."
            note("pay")
            return "paid"

        def outer():
            "Pay, the first time too late."
            note("outer")
            if count("outer") > 1:
                result = pay.invoke({})
                wait_for("second")
                return result
            wait_for("first")
            try:
                return pay.invoke({})
            except BaseException:
                note("stopped")
                return "it failed"
    """
    crew = "agents: {a: {tools: [tools:outer, tools:pay]}}\npolicy:\n  tools:\n"
    crew += f"    outer: {{timeout_seconds: 3}}\n    pay: {rule}"
    await lab.serve(crew, {"tools.py": tools})
    provider.queue(call("outer"), say("Done"))
    turn = await lab.send()
    await eventually(lambda: lab.ledger("pay"))
    lab.open_gate("first")
    await eventually(lambda: lab.ledger("stopped"))
    await asyncio.sleep(0.2)
    lab.open_gate("second")
    await turn.result()
    assert (results(provider.requests[1]), len(lab.ledger("pay"))) == (["paid"], 1)


async def test_a_step_that_keeps_killing_its_worker_fails_its_turn_and_can_be_retried(lab, provider):
    """The chaos run counts all five deaths. Here the first three are made up, to save their time."""
    lab.write("agents: {a: {tools: [tools:crash]}}", FILES)
    worker = await lab.spawn()
    provider.queue(call("crash"), say("Done"))
    turn = await lab.send()
    await worker.wait()
    await lab.redis.hset(f"sc1:{{turn:{turn.turn_id}}}:marks", "losses:1-a/1.0", 3)
    await asyncio.wait_for((await lab.spawn()).wait(), 60)

    await lab.spawn()
    with pytest.raises(WorkerLostError, match="crash lost its worker 5 times") as failure:
        await turn.result()
    assert len(lab.ledger("crash")) == 2
    assert "before its outcome was known" in failure.value.turn.messages[-1].text

    lab.open_gate("mended")
    assert (await (await lab.client.retry(turn.turn_id)).result()).output == "Done"
