"""Waits in custom agents, pipelines and tools that call tools."""

import pytest

from steadycrew.errors import AgentError
from tests.support.desk import results
from tests.support.lab import eventually
from tests.support.payments import CODE, PAID, deliver, waits_of
from tests.support.provider import calls, say


async def test_a_custom_agent_gets_the_value_itself(lab):
    await lab.serve("agents: {teller: {type: custom, handler: bank:teller}}", CODE)
    assert (await lab.run(context={"seconds": 0.1})).output.startswith("Unsure: The call was made")
    turn = await lab.send()
    await waits_of(turn)
    await deliver(lab)
    assert (await turn.result()).data == {"bank": PAID} and len(lab.ledger("pay")) == 2


async def test_a_timeout_that_nothing_catches_says_what_to_do(lab):
    files = {"rash.py": "from bank import pay\nteller = lambda _: pay.invoke({'invoice': 7, 'seconds': 0})"}
    await lab.serve("agents: {teller: {type: custom, handler: rash:teller}}", CODE | files)
    with pytest.raises(AgentError, match="Have the code catch WaitTimeoutError"):
        await lab.run()


PIPELINE = """
agents:
  waiter: {type: custom, handler: bank:waiter}
  sleeper: {type: custom, handler: bank:sleeper}
  echo: {type: custom, handler: bank:echo}
graph: {steps: [{id: waiter}, {id: sleeper}, {id: echo}]}
"""


async def test_a_step_of_a_pipeline_returns_a_wait_and_runs_once(lab):
    await lab.serve(PIPELINE, CODE)
    late = await lab.run(context={"seconds": 0.2})
    assert late.output.startswith("Got The call was made, and its outcome is unknown")
    turn = await lab.send()
    await waits_of(turn)
    await deliver(lab)
    assert (await turn.result()).output == 'Got {"paid": true}' and len(lab.ledger("waiter")) == 2


async def test_a_wait_that_a_pipeline_drops_is_withdrawn(lab):
    await lab.serve(
        """
        agents:
          items: {type: custom, handler: more:items}
          waiter: {type: custom, handler: bank:waiter}
          gate: {type: custom, handler: more:gate}
        graph:
          steps: [{id: items}, {id: waiter, member_timeout: 1, on_error: collect}, {id: gate}]
          edges: [{from: items, to: waiter, map: true}, {from: waiter, to: gate, join: true}]
        """,
        CODE
        | {"more.py": "from steadycrew import Wait\nitems = lambda _: [1, 2]\ngate = lambda _: Wait('go')"},
    )
    turn = await lab.send()

    async def only_the_gate_waits():
        return [wait.key for wait in (await turn.state()).waits] == ["go"]

    await eventually(only_the_gate_waits)
    await deliver(lab, "gone", "go")
    assert (await turn.result()).output == "gone"


NESTING = {
    "outer.py": """
    from bank import pay
    from steadycrew import Wait, ask_user, tool_context

    def settle(invoice: int):
        "Passes the inner tool's wait on."
        return pay.invoke({"invoice": invoice})

    def muddle():
        "Puts a wait inside its result."
        return {"wait": Wait("key")}

    async def later() -> str:
        "Hands the work to another turn."
        turns = {await tool_context().send("Pay 7") for _ in range(2)}
        return turns.pop() if len(turns) == 1 else "two turns"
    """
}


async def test_a_tool_passes_on_the_wait_of_a_tool_inside_it(lab, provider):
    await lab.serve("agents: {clerk: {tools: [outer:settle, outer:muddle]}}", CODE | NESTING)
    provider.queue(calls(("settle", {"invoice": 7}), ("muddle", {})), say("Paid"))
    turn = await lab.send()
    await waits_of(turn)
    await deliver(lab)
    await turn.result()
    settled, muddled = results(provider.requests[1])
    assert settled == '{"paid": true}' and "muddle ran" in muddled and "whole result" in muddled


async def test_a_long_wait_in_a_session_of_its_own_leaves_the_chat_free(lab):
    script = """
    clerk:
      - {when: Later, call: {later: {}}}
      - {when: Pay 7, call: {pay: {invoice: 7}}}
      - {after: "*", when: (.+), say: '\\1'}
      - {say: Hello}
    """
    await lab.serve(
        "agents: {clerk: {tools: [outer:later, bank:pay]}}",
        CODE | NESTING | {"script.yaml": script},
        scripted=True,
    )
    owner = {"session_id": "chat", "user_id": "u", "tenant_id": "acme"}
    first = await lab.send("Later", **owner)
    other = lab.client.turn((await first.result()).output)
    assert "same arguments twice" in (await lab.events(first, "warning"))[0].text
    await eventually(lambda: lab.ledger("pay"))
    await waits_of(other)
    assert (await lab.run("Hi", **owner)).output == "Hello"
    await deliver(lab, "paid", tenant_id="acme")
    done = await other.result()
    assert (done.output, done.user_id) == ("paid", "u") and done.session_id != "chat"


VARYING = {
    "varying.py": """
    import asyncio, time
    from langchain_core.tools import tool
    from ledger import is_open, note
    from steadycrew import Wait

    @tool
    async def pay(invoice: int, memo: str) -> Wait:
        "Pay."
        note("pay", invoice=invoice)
        return Wait(f"payment:{invoice}")

    async def dated(state):
        memo = "2030-01-02" if is_open("later") else "2030-01-01"
        return await pay.ainvoke({"invoice": 700001, "memo": memo})

    async def together(state):
        memo = str(time.time())
        return await asyncio.gather(*(pay.ainvoke({"invoice": n, "memo": memo}) for n in (700001, 700002)))

    async def fickle(state):
        return await pay.ainvoke({"invoice": 700001, "memo": "Tuesday" if is_open("later") else "Monday"})
    """
}


@pytest.mark.parametrize(
    ("handler", "count", "output"), [("dated", 1, "1"), ("together", 2, "[1, 2]"), ("fickle", 1, None)]
)
async def test_arguments_that_change_during_the_wait_never_make_a_second_payment(lab, handler, count, output):
    crew = f"agents: {{a: {{type: custom, handler: varying:{handler}, tools: [varying:pay]}}}}"
    await lab.serve(crew + "\npolicy: {tools: {pay: {approval: args.invoice < 0}}}", VARYING)
    turn = await lab.send()
    await waits_of(turn, count)
    lab.open_gate("later")
    for number in (2, 1):
        await deliver(lab, number, f"payment:70000{number}")
    if output:
        assert (await turn.result()).output == output
    else:
        with pytest.raises(AgentError, match="The earlier call was made, and this one was not"):
            await turn.result()
    assert len(lab.ledger()) == count
