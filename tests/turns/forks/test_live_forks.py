"""A live fork makes the calls that have no record. It must never repeat one that was made."""

import pytest

from steadycrew.cli.rendering import question
from steadycrew.errors import ModelError, TurnCancelledError, TurnConflictError
from tests.support.lab import eventually
from tests.support.provider import call, fail, say
from tests.turns.forks.shop import CREWS, approved, deploy, files, forked, respond

CODE = """
from ledger import note
from steadycrew import ask_user

def hold(order: int) -> object:
    "Hold the goods, and ask."
    note("hold")
    return ask_user.invoke({"question": "Ship them?"})

def split(state):
    return ["Refund 1 for 10", "Refund 2 for 10"]
"""


async def cancelled(turn):
    await turn.cancel()
    with pytest.raises(TurnCancelledError):
        await turn.result()
    return turn


def orders(lab):
    return [one["order"] for one in lab.ledger("refund")]


async def test_a_live_fork_makes_new_calls_under_the_policy_and_repeats_none(lab):
    await deploy(lab, "llm")
    turn = await approved(lab)
    # This fork leaves the refund unused. A fork of it must still know that the refund was made.
    middle = await forked(lab, turn, message="Hello")
    assert (await forked(lab, middle, message="Refund 7 for 80", live=True)).output == turn.output

    fork = await lab.client.fork(turn.turn_id, message="Refund 8 for 80", live=True)
    approval = await lab.approval(fork)
    assert [one["order"] for one in lab.ledger()] == [7]
    assert f"A live fork of turn {turn.turn_id} asks" in question(approval)
    with pytest.raises(TurnConflictError, match="hasn't ended"):
        await lab.client.fork(fork.turn_id, live=True)
    await lab.client.approve(approval.id)
    await fork.result()
    assert [one["order"] for one in lab.ledger()] == [7, 8]


async def test_a_live_fork_asks_before_it_repeats_a_call_that_was_cut_off(lab):
    lab.write(CREWS["llm"], files())
    lab.provider.queue(call("refund", order=13, amount=10))
    worker = await lab.spawn()
    turn = await lab.send("Refund 13 for 10")
    await eventually(lab.ledger)
    await lab.temporal.get_workflow_handle(turn.turn_id).terminate()
    assert (await turn.state()).status == "cancelled"
    await lab.kill(worker)
    lab.open_gate("finish")
    await deploy(lab, "llm", extra="")

    assert "before its outcome was known" in (await forked(lab, turn)).output
    # This one takes the cut-off call over and never makes it. A fork of it must still ask.
    undecided = await lab.client.fork(turn.turn_id, live=True)
    await lab.approval(undecided)
    fork = await lab.client.fork((await cancelled(undecided)).turn_id, live=True)
    approval = await lab.approval(fork)
    assert (approval.kind, len(lab.ledger())) == ("unknown_outcome", 1)
    await lab.client.approve(approval.id)
    assert (await fork.result()).output.startswith("Refunded 10")
    first, second = lab.ledger()
    assert first["key"] == second["key"]


async def test_a_fork_that_its_original_has_outrun_is_not_made_live(lab):
    await deploy(lab, "llm")
    turn = await lab.send("Refund 7 for 80")
    approval = await lab.approval(turn)
    early = await forked(lab, turn)
    await lab.client.approve(approval.id)
    await turn.result()
    with pytest.raises(TurnConflictError, match="went on after it was forked"):
        await lab.client.fork(early.turn_id, live=True)


async def test_a_turn_is_not_retried_after_its_live_fork(lab):
    await deploy(lab, "llm")
    lab.provider.queue(fail(401))
    turn = await lab.send("Refund 7 for 10")
    with pytest.raises(ModelError):
        await turn.result()
    fork = await forked(lab, turn, live=True)
    with pytest.raises(TurnConflictError, match=f'has the live fork "{fork.turn_id}"'):
        await lab.client.retry(turn.turn_id)
    assert orders(lab) == [7]


async def test_two_spellings_of_one_call_are_two_records(lab):
    await deploy(lab, "llm")
    short = call("refund", order=7, amount=10)
    lab.provider.queue(short, call("refund", order=7, amount=10, reason="none"), "Done", short, short, "Done")
    await forked(lab, await lab.run(), live=True)
    assert orders(lab) == [7, 7]


async def test_a_tool_that_had_its_effect_and_then_asked_is_not_run_again(lab):
    await lab.serve("agents: {a: {tools: [parts:hold]}}", {"parts.py": CODE})
    lab.provider.respond = lambda request: (
        call("hold", order=7) if request.last == "Hello" else say(request.last)
    )
    turn = await lab.send()
    await lab.approval(turn)
    fork = await forked(lab, await cancelled(turn), live=True)
    assert (fork.output, len(lab.ledger())) == ("The call was made, and its outcome is unknown.", 1)


async def test_an_item_that_failed_before_the_step_stays_failed(lab):
    crew = """
    agents: {split: {type: custom, handler: parts:split}, each: {tools: [shop:refund]}, last: {}}
    graph:
      steps: [{id: split}, {id: each, on_error: collect}, {id: last}]
      edges: [{from: split, to: each, map: true}, {from: each, to: last, join: true}]
    """
    await lab.serve(crew, {**files(), "parts.py": CODE})
    lab.provider.respond = lambda request: (
        fail(401) if request.last == "Refund 2 for 10" else respond(request)
    )
    turn = await lab.run()
    lab.provider.respond = respond
    fork = await forked(lab, turn, at=len(turn.steps), live=True)
    assert (fork.output, fork.usage.model_calls, orders(lab)) == (turn.output, 1, [1])
    assert "ModelError" in fork.output
