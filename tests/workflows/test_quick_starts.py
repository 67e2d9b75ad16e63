"""A step starts as a local activity, and a regular one takes it over if it is slow."""

import asyncio
import threading
from functools import partial

import pytest
import temporalio.client
import temporalio.worker

from steadycrew.errors import AgentError, TurnCancelledError
from steadycrew.store import keys
from steadycrew.workflows import TurnWorkflow
from tests.support.lab import CALLS, eventually
from tests.support.payments import SLOW_PAY
from tests.support.provider import call, calls, fail, say

CREW = "agents: {a: {tools: [shop:look, shop:pay]}}"
FILES = {
    "shop.py": SLOW_PAY
    + '''
    async def look(page: int):
        """Look at a page."""
        return f"page {page}"

    async def pay_for(state):
        return await pay()

    async def pay_and_fail(state):
        await pay()
        raise ValueError("no good")
    '''
}


@pytest.fixture
def never_slow(monkeypatch):
    """However busy the machine is."""
    monkeypatch.setattr("steadycrew.activities.runner._QUICK_SECONDS", 60)


@pytest.fixture
def serve_apart(lab, monkeypatch):
    """Two workers: one runs the workflows and their quick starts, and the other each regular activity."""

    async def serve(crew, **worker):
        lab.write(crew, FILES)
        sdk_worker = temporalio.worker.Worker
        monkeypatch.setattr(temporalio.worker, "Worker", partial(sdk_worker, no_remote_activities=True))
        await lab.serve(worker=worker)
        monkeypatch.setattr(
            temporalio.worker, "Worker", lambda *args, **given: sdk_worker(*args, **given | {"workflows": []})
        )
        await lab.serve(worker=worker)

    return serve


async def ways(lab, turn):
    return [(name, is_local) for name, _, is_local in await lab.entries(turn) if name in CALLS]


async def running_activity(lab, turn):
    async def started():
        described = await lab.temporal.get_workflow_handle(turn.turn_id).describe()
        return [one for one in described.raw_description.pending_activities if one.last_worker_identity]

    (activity,) = await eventually(started)
    return activity.activity_type.name


async def test_a_turn_is_the_same_with_quick_starts_as_beside_an_old_worker(lab, provider, never_slow):
    async def run():
        await lab.serve(CREW, FILES)
        provider.queue(call("look", page=1), say("Done"))
        turn = await lab.send()
        result = await turn.result()
        await lab.stop()
        events = [(event.type, event.step) for event in await lab.events(turn) if event.type != "text"]
        return await ways(lab, turn), (result.output, result.usage, events, await lab.activities(turn))

    quick_ways, quick = await run()
    await lab.redis.zadd(keys.crew(lab.name) + "workers", {"of-the-first-release": 2**40})
    plain_ways, plain = await run()

    assert quick == plain
    assert quick_ways == [("call_model", True), ("call_tool", True), ("call_model", True)]
    assert plain_ways == [(name, False) for name, _ in quick_ways]


async def test_a_long_run_of_quick_steps_lets_signals_in(lab, provider, never_slow):
    await lab.serve(CREW, FILES)
    provider.queue(*(call("look", page=page) for page in range(5)), say("Done"))
    turn = await lab.run()
    assert [is_local for _, is_local in await ways(lab, turn)] == [*[True] * 8, False, True, True]


async def test_many_calls_at_once_go_through_the_task_queue(lab, provider, never_slow):
    await lab.serve(CREW, FILES)
    provider.queue(calls(*(("look", {"page": page}) for page in range(10))), say("Done"))
    assert (await ways(lab, await lab.run())).count(("call_tool", False)) == 6


async def test_a_slow_call_shows_while_it_runs_and_its_history_replays(lab, provider):
    await lab.serve(CREW, FILES)
    provider.queue(call("pay"), say("Done"))
    turn = await lab.send()
    await eventually(lambda: lab.ledger("began"))
    assert await running_activity(lab, turn) == "call_tool"
    lab.open_gate("bank")

    assert (await turn.result()).output == "Done" and len(lab.ledger("began")) == 1
    assert {("call_tool", True), ("call_tool", False)} <= set(await ways(lab, turn))
    runner = temporalio.worker.UnsandboxedWorkflowRunner()
    replayer = temporalio.worker.Replayer(workflows=[TurnWorkflow], workflow_runner=runner)
    await replayer.replay_workflow(*await lab.histories(turn))


async def test_a_model_that_was_slow_gets_no_more_quick_starts(lab, provider):
    await lab.serve(CREW, FILES)
    provider.queue(say("one two", hold=(hold := threading.Event()), hold_after=1), say("Again"))
    first = await lab.send()
    await running_activity(lab, first)
    hold.set()
    await first.result()
    assert await ways(lab, first) == [("call_model", True), ("call_model", False)]
    assert await ways(lab, await lab.run()) == [("call_model", False)]


async def test_another_worker_takes_over_and_waits_for_the_result(lab, provider, serve_apart):
    await serve_apart(CREW)
    provider.queue(call("pay"), say("Done"))
    turn = await lab.send()
    await eventually(lambda: lab.ledger("began"))
    await running_activity(lab, turn)
    lab.open_gate("bank")
    assert (await turn.result()).output == "Done" and len(lab.ledger("began")) == 1


async def test_another_worker_reports_the_failure_without_running_the_step_again(lab, serve_apart):
    await serve_apart("agents: {a: {type: custom, handler: 'shop:pay_and_fail'}}")
    turn = await lab.send()
    await running_activity(lab, turn)
    lab.open_gate("bank")
    with pytest.raises(AgentError, match="no good"):
        await turn.result()
    assert len(lab.ledger("began")) == 1

    with pytest.raises(AgentError, match="no good"):
        await (await lab.client.retry(turn.turn_id)).result()
    assert len(lab.ledger("began")) == 2


async def test_a_quick_starts_failure_shows_as_a_retry_in_temporal(lab, provider, serve_apart):
    await serve_apart(CREW)
    provider.queue(fail(503), say("Done"))
    turn = await lab.run()
    (history,) = await lab.histories(turn)
    failures = [event.activity_task_started_event_attributes.last_failure.message for event in history.events]
    (failure,) = filter(None, failures)
    assert "503" in failure and len(provider.requests) == 2


async def test_a_cancel_reaches_a_call_on_another_worker_through_redis(lab, provider, serve_apart):
    await serve_apart(CREW)
    provider.queue(calls(*[("pay", {})] * 6))
    turn = await lab.send()
    await eventually(lambda: len(lab.ledger("began")) == 6)
    await turn.cancel()
    with pytest.raises(TurnCancelledError):
        await turn.result()
    await eventually(lambda: len(lab.ledger("stopped")) == 6)
    marks = await lab.redis.hkeys(keys.turn(turn.turn_id) + "marks")
    assert len(lab.ledger("began")) == 6 == sum(name.startswith("stop:") for name in marks)


async def test_a_drain_waits_for_a_call_whose_activity_is_elsewhere(lab, provider, monkeypatch):
    with monkeypatch.context() as patch:
        only_local = partial(temporalio.worker.Worker, no_remote_activities=True)
        patch.setattr(temporalio.worker, "Worker", only_local)
        patch.setattr("steadycrew.worker.worker._LEFTOVER_SECONDS", 0)
        await lab.serve(
            "agents: {a: {type: custom, handler: 'shop:pay_and_fail'}}", FILES, worker={"drain_seconds": 30}
        )
    turn = await lab.send()
    await eventually(lambda: lab.ledger("began"))
    stopping = asyncio.create_task(lab.stop())
    await asyncio.wait([stopping], timeout=1.5)
    assert not stopping.done()
    lab.open_gate("bank")
    await stopping

    await lab.serve()
    with pytest.raises(AgentError, match="no good"):
        await turn.result()
    assert [entry["what"] for entry in lab.ledger()] == ["began", "paid"]


@pytest.mark.parametrize("is_last", [False, True], ids=["more to come", "the last step"])
async def test_a_cancel_that_temporal_holds_back_still_cancels_the_turn(lab, provider, never_slow, is_last):
    await lab.serve("agents: {a: {type: custom, handler: 'shop:pay_for'}}" if is_last else CREW, FILES)
    # The next model call may be sent before the workflow hears of the cancel.
    provider.queue(call("pay"), say("Too late"))
    turn = await lab.send()
    await eventually(lambda: lab.ledger("began"))
    await turn.cancel()
    lab.open_gate("bank")

    with pytest.raises(TurnCancelledError):
        await turn.result()
    state = await turn.state()
    assert (state.status, state.output) == ("cancelled", "")
    assert (await lab.temporal.get_workflow_handle(turn.turn_id).describe()).status.name == "CANCELED"
    assert ("step_graph" if is_last else "call_tool", True) in await ways(lab, turn)


async def test_a_cancel_in_temporal_alone_leaves_both_servers_with_one_ending(lab, never_slow):
    await lab.serve("agents: {a: {type: custom, handler: 'shop:pay_for'}}", FILES)
    turn = await lab.send()
    workflow = lab.temporal.get_workflow_handle(turn.turn_id)
    await eventually(lambda: lab.ledger("began"))
    await workflow.cancel()
    lab.open_gate("bank")
    await asyncio.gather(turn.result(), return_exceptions=True)
    endings = (await turn.state()).status, (await workflow.describe()).status.name
    # The second only if the machine is so slow that Temporal delivers the cancel after all.
    assert endings in [("completed", "COMPLETED"), ("cancelled", "CANCELED")]


async def test_a_signal_during_quick_steps_that_fail_leaves_the_workflow_their_error(lab, never_slow):
    await lab.serve("agents: {a: {type: custom, handler: 'shop:pay_and_fail'}}", FILES)
    workflow = lab.temporal.get_workflow_handle((await lab.send()).turn_id)
    await eventually(lambda: lab.ledger("began"))
    await workflow.signal("wake")
    lab.open_gate("bank")
    with pytest.raises(temporalio.client.WorkflowFailureError) as failure:
        await workflow.result()
    assert (failure.value.cause.type, len(lab.ledger("began"))) == ("AgentError", 1)


async def test_terminating_stops_a_call_whose_activity_is_on_another_worker(lab, serve_apart, monkeypatch):
    monkeypatch.setattr("steadycrew.activities.liveness._MARGIN_SECONDS", 7)
    await serve_apart("agents: {a: {type: custom, handler: 'shop:pay_for'}}")
    turn = await lab.send()
    await running_activity(lab, turn)
    workflow = lab.temporal.get_workflow_handle(turn.turn_id)

    async def has_receipt():
        return (await workflow.describe()).raw_description.pending_activities[0].heartbeat_details.payloads

    await eventually(has_receipt)
    await workflow.terminate()
    await eventually(lambda: lab.ledger("stopped"))
