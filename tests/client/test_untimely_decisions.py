"""A valid decision takes effect whenever it arrives, and no other does any harm."""

from steadycrew.core.base import digest
from steadycrew.core.wire.plan import NodeOutline, Outline
from steadycrew.core.wire.protocol import Decision
from steadycrew.core.wire.results import Awaited, Postponed
from steadycrew.workflows.interpreter.interpreter import Interpreter
from tests.support.desk import DESK, TOOLS
from tests.support.graphs import crew
from tests.support.lab import eventually
from tests.support.provider import call, say

TWO_BRANCHES = """
    def graph(model):
        async def talk(state):
            interrupt("talk")
            return {"messages": [await model.ainvoke("Hi")]}

        def pay(state):
            interrupt("pay")
            note("paid")

        return line(talk).add_node(pay).add_edge(START, "pay")
"""


async def test_a_decision_that_comes_while_its_step_waits_on_a_rate_limit_takes_effect(lab, provider):
    await lab.serve(*crew(TWO_BRANCHES, "policy: {rate_limits: [{requests_per_minute: 1}]}"))
    provider.respond = lambda request: "Hello"
    turn = await lab.send()
    asked = {approval.payload: approval.id for approval in await lab.approvals(turn, 2)}
    await turn._catch_up()
    # With a request 45 s ago, the rate limit clears in 15 s. That is long enough for the wait to become a
    # workflow timer, and short enough for a test.
    seconds, _ = await lab.redis.time()
    bucket = f"sc1:{{limits}}:{digest(['crew', lab.name], False)}:requests"
    await lab.redis.zadd(bucket, {"earlier": seconds - 45})

    await lab.client.approve(asked["talk"])

    async def is_on_a_timer():
        return b'"wait":' in await lab.history_bytes(turn)

    await eventually(is_on_a_timer)
    assert (await lab.client.approve(asked["pay"])).confirmed
    assert (await turn.result()).output == "Hello"
    assert len(lab.ledger("paid")) == 1


async def test_decisions_for_no_approval_harm_nothing_and_crowd_out_no_valid_one(lab, provider):
    await lab.serve(DESK, TOOLS)
    provider.queue(call("refund", order=7, amount=10), say("Done"))
    approval = await lab.approval(turn := await lab.send())
    workflow = lab.temporal.get_workflow_handle(turn.turn_id)
    await workflow.signal("decide", {"approval_id": f"{turn.turn_id}.unknown", "decision": "approve"})
    await workflow.signal("wake", {"approval_id": approval.id})
    await workflow.signal("wake", ["nonsense"])
    await turn._catch_up()
    assert (await turn.state()).approvals == [approval] and not lab.ledger()

    await lab.client.approve(approval.id)
    assert (await turn.result()).output == "Done"


def test_a_decision_is_kept_behind_any_number_of_others():
    run = Interpreter.begin(
        Outline(entry="a", nodes={"a": NodeOutline()}, max_steps=9, max_history_events=9), "t", 1
    )
    ((model, _),) = run.take_ready()
    for name in [*(f"other.{number}" for number in range(2000)), "t.valid"]:
        run.waits.receive(Decision(approval_id=name, decision="approve"))
    run.resolve(model.id, Postponed(awaited=[Awaited(id="t.valid", expires_at=99)]))
    assert [step["decision"]["approval_id"] for _, step in run.take_ready()] == ["t.valid"]
