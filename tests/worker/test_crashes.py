"""Workers that are killed with no warning."""

import asyncio
import json
import signal
import threading

import psutil
import pytest

from steadycrew.store import keys
from steadycrew.worker.local.binaries import find_binaries
from tests.support.desk import DESK, TOOLS, results
from tests.support.lab import eventually, run_command
from tests.support.provider import call, calls, say

STUCK = {
    "tools.py": TOOLS["tools.py"]
    .replace('count("refund") == 1', 'not is_open("restarted")')
    .replace("order == 666 and not", "not")
}


async def test_a_turn_is_approved_with_temporals_own_command_after_its_worker_was_killed(lab, provider):
    lab.write(DESK, TOOLS)
    worker = await lab.spawn()
    provider.queue(call("lookup", order=7), call("refund", order=7, amount=10), say("Done"))
    turn = await lab.send()
    approval = await lab.approval(turn)
    await lab.kill(worker)

    decision = json.dumps({"approval_id": approval.id, "decision": "approve", "by": "ops"})
    send = ["workflow", "signal", "--workflow-id", turn.turn_id, "--name", "decide", "--input", decision]
    assert (await run_command((await find_binaries()).temporal, *send, env=lab.env)).code == 0
    await lab.serve()
    assert (await turn.result()).output == "Done"
    assert [entry["what"] for entry in lab.ledger()] == ["lookup", "refund"] and len(provider.requests) == 3


async def test_calls_in_flight_are_made_again_or_asked_about_as_the_policy_says(lab, provider):
    lab.write(DESK + "retry: {max_attempts: 1}", STUCK)
    worker = await lab.spawn()
    refunds = [("refund", {"order": order, "amount": 5}) for order in (1, 2, 3)]
    provider.queue(calls(*refunds, ("lookup", {"order": 666})))
    turn = await lab.send()
    for approval in await lab.approvals(turn, 3):
        await lab.client.approve(approval.id)
    provider.queue(say("one two three four", hold=threading.Event(), hold_after=2))
    streaming = await lab.send()
    await anext(event async for event in streaming.events() if event.type == "text")
    await eventually(lambda: len(lab.ledger()) == 4)
    await lab.kill(worker)

    lab.open_gate("restarted")
    provider.queue(say("one two three four"), say("Done"))
    await lab.serve()
    unknown = {approval.args["order"]: approval for approval in await lab.approvals(turn, 3)}
    assert {approval.kind for approval in unknown.values()} == {"unknown_outcome"} and len(
        lab.ledger("refund")
    ) == 3
    await streaming.result()
    await asyncio.gather(
        lab.client.approve(unknown[1].id),
        lab.client.approve(unknown[2].id, value="it went through"),
        lab.client.reject(unknown[3].id),
    )
    await turn.result()

    again, supplied, refused, looked_up = results(provider.requests[-1])
    assert (again, supplied, looked_up) == (
        "refunded 5 of 1",
        "it went through",
        '{"order": 666, "total": 120}',
    )
    assert "outcome is unknown" in refused
    for what, order in (("refund", 1), ("lookup", 666)):
        first, second = [entry["key"] for entry in lab.ledger(what) if entry["order"] == order]
        assert first == second
    assert len(lab.ledger("refund")) == 4
    events = await lab.events(streaming, "text", "reset")
    reset = [event.type for event in events].index("reset")
    assert "".join(event.text for event in events[reset + 1 :]) == "one two three four"


@pytest.mark.parametrize("deputy_dies", [False, True], ids=["process", "machine"])
async def test_a_dead_workers_step_is_retried_without_waiting_for_a_heartbeat(lab, provider, deputy_dies):
    lab.write("agents: {a: {}}")
    worker = await lab.spawn()
    provider.queue(say("one two three", hold=threading.Event(), hold_after=1), say("Done"))
    turn = await lab.send()
    await eventually(lambda: lab.redis.hlen(keys.crew(lab.name) + "pulses:activities"))
    await lab.serve()
    (deputy,) = psutil.Process(worker.pid).children()

    worker.send_signal(signal.SIGSTOP)
    if deputy_dies:
        deputy.kill()
    await lab.kill(worker)

    assert (await turn.result()).output == "Done"
    (history,) = await lab.histories(turn)
    failures = [event.activity_task_started_event_attributes.last_failure.message for event in history.events]
    assert [*filter(None, failures)] == ["its worker was lost"]
    await eventually(lambda: not deputy.is_running() or deputy.status() == psutil.STATUS_ZOMBIE)


async def test_a_deputy_that_was_killed_is_replaced(lab):
    lab.write("agents: {a: {}}")
    worker = psutil.Process((await lab.spawn()).pid)
    (first,) = await eventually(worker.children)
    first.kill()
    assert await eventually(lambda: [child for child in worker.children() if child != first])
