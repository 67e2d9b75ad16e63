"""`Wait` and `deliver`, in every kind of agent."""

import asyncio
import secrets

import pytest

from steadycrew import Wait
from steadycrew.errors import (
    LimitError,
    ModelError,
    NotFoundError,
    OldWorkerError,
    StateLostError,
    TurnCancelledError,
    TurnConflictError,
    TurnTimeoutError,
    UnknownCrewError,
    UsageError,
)
from steadycrew.store.crew.deliveries import EventKey
from tests.support.desk import results
from tests.support.lab import eventually
from tests.support.payments import AGENTS, CLERK, CODE, deliver, details_of, waits_of
from tests.support.provider import call, calls, fail, say

EACH_AGENT = pytest.mark.parametrize("crew", AGENTS.values(), ids=AGENTS)


@EACH_AGENT
async def test_a_delivery_becomes_the_result_of_a_call_that_is_made_once(lab, provider, crew):
    await lab.serve(crew + "limits: {max_history_events: 1}", CODE)
    provider.queue(call("pay", invoice=7), say("Paid"))
    turn = await lab.send(tenant_id="acme")
    (wait,) = await waits_of(turn)
    state = await turn.state()
    assert (state.status, wait.key, wait.note) == ("waiting", "payment:7", "Waiting for the bank")
    assert state.usage.tool_calls == 1 and "The call was made" in state.steps[-1].tool_results[0].text
    assert (await lab.client.approvals(lab.name)).items == []
    assert [one.turn_id for one in (await lab.client.turns(lab.name, status="waiting")).items] == [
        turn.turn_id
    ]

    for other in (None, "globex"):
        assert (await deliver(lab, {"paid": False}, tenant_id=other)).turns == []
    assert (await deliver(lab, tenant_id="acme")).turns == [turn.turn_id]
    assert (await deliver(lab, tenant_id="acme")).repeated
    done = await turn.result()
    assert results(provider.requests[1]) == ['{"paid": true}'] and len(lab.ledger("pay")) == 1
    assert (done.usage.tool_calls, done.waits, done.slots) == (1, [], {"paying": 7})
    assert [step.kind for step in done.steps].count("tool") == 1
    events = await lab.events(turn, "tool_call", "wait", "wait_ended", "tool_result")
    assert [event.type for event in events] == ["tool_call", "wait", "wait_ended", "tool_result"]
    assert len(await lab.histories(turn)) > 1


@EACH_AGENT
async def test_an_early_delivery_is_the_first_value_for_every_wait(lab, provider, crew):
    await lab.serve(crew, CODE)
    await deliver(lab, {"paid": True, "fee": 1})
    assert (await deliver(lab, {"fee": 1.0, "paid": True})).repeated
    with pytest.raises(TurnConflictError, match="another value"):
        await deliver(lab, {"paid": 1, "fee": 1})
    for _ in range(2):
        provider.queue(call("pay", invoice=7), say("Paid"))
        await lab.run()
        assert results(provider.requests[-1]) == ['{"paid": true, "fee": 1}']
    assert len(lab.ledger("pay")) == 2


async def test_a_delivery_outlasts_a_killed_worker_and_its_own_retention(lab, provider):
    lab.write(CLERK + "limits: {retention_seconds: 1}", CODE)
    worker = await lab.spawn()
    provider.queue(calls(("pay", {"invoice": 7}), ("pay", {"invoice": 7, "amount": 5})), say("Paid"))
    turn = await lab.send()
    await waits_of(turn, 2)
    await lab.kill(worker)
    assert (await deliver(lab)).turns == [turn.turn_id]
    await asyncio.sleep(1.1)
    await lab.serve()
    assert (await turn.result()).output == "Paid"
    assert results(provider.requests[1]) == ['{"paid": true}'] * 2 and len(lab.ledger("pay")) == 2


async def test_many_large_values_with_no_worker_stay_out_of_temporal(lab, provider):
    await lab.serve(AGENTS["graph"], CODE)
    provider.queue(calls(*(("pay", {"invoice": number}) for number in range(12))), say("Paid"))
    turn = await lab.send()
    await waits_of(turn, 12)
    await lab.stop()
    for number in range(12):
        await deliver(lab, secrets.token_hex(120_000), f"payment:{number}")
    assert len(await lab.history_bytes(turn)) < 100_000
    await lab.serve()
    assert (await turn.result()).output == "Paid"


async def test_a_delivery_that_redis_loses_is_noticed_and_can_be_made_again(lab, provider):
    await lab.serve(CLERK, CODE)
    provider.queue(call("pay", invoice=7), say("Paid"))
    turn = await lab.send()
    await waits_of(turn)
    await lab.temporal.get_workflow_handle(turn.turn_id).signal("delivered", {"key": "payment:7"})
    with pytest.raises(StateLostError, match="Deliver it again"):
        await turn.result()
    await deliver(lab)
    assert (await (await lab.client.retry(turn.turn_id)).result()).output == "Paid" and len(lab.ledger()) == 1


async def test_a_worker_finishes_a_delivery_whose_sender_was_cut_off(lab, provider):
    await lab.serve(CLERK, CODE)
    provider.queue(call("pay", invoice=7), say("Paid"))
    turn = await lab.send()
    await waits_of(turn)
    deliveries = lab.client._connections.store.deliveries(lab.name)
    await deliveries.add(EventKey(None, "payment:7"), "late", 60)
    await turn.result()
    assert results(provider.requests[1]) == ["late"]


@EACH_AGENT
async def test_a_timeout_says_that_the_call_was_made_and_a_sleep_just_ends(lab, provider, crew):
    await lab.serve(crew, CODE)
    provider.queue(calls(("pay", {"invoice": 7, "seconds": 1}), ("nap", {"seconds": 1})), say("Unsure"))
    done = await lab.run()
    paid, slept = results(provider.requests[1])
    assert (
        paid.startswith("The call was made, and its outcome is unknown")
        and slept == "The wait of 0:00:01 is over."
    )
    assert len(lab.ledger()) == 2 and done.latency_ms > 1000
    assert (await deliver(lab)).turns == []


@EACH_AGENT
async def test_an_approval_and_two_waits_end_in_any_order(lab, provider, crew):
    await lab.serve(crew + "policy: {tools: {wire: {approval: always}}}", CODE)
    provider.queue(
        calls(("pay", {"invoice": 7}), ("wire", {"amount": 5}), ("pay", {"invoice": 8})), say("Done")
    )
    turn = await lab.send()
    approval, _ = await lab.approval(turn), await waits_of(turn, 2)
    await eventually(lambda: shows_all(lab, turn))
    await asyncio.gather(deliver(lab, 8, "payment:8"), lab.client.approve(approval.id), deliver(lab, 7))
    await turn.result()
    assert results(provider.requests[1]) == ["7", "sent 5", "8"] and len(lab.ledger()) == 3


async def shows_all(lab, turn):
    details = await details_of(lab, turn)
    wanted = (
        "Waiting for a decision",
        "Waiting for an event",
        "Waiting for the bank",
        f"deliver {lab.name} payment:8",
    )
    return all(text in details for text in wanted)


async def test_an_approved_edit_is_still_told_after_the_wait(lab, provider):
    await lab.serve(CLERK + "policy: {tools: {pay: {approval: always}}}", CODE)
    provider.queue(call("pay", invoice=6), say("Paid"))
    turn = await lab.send()
    await lab.client.approve((await lab.approval(turn)).id, args={"invoice": 7})
    await waits_of(turn)
    await deliver(lab, "ok")
    await turn.result()
    assert results(provider.requests[1]) == ['(The approver changed the arguments to {"invoice": 7}.)\nok']


@EACH_AGENT
async def test_a_retry_gets_what_was_delivered_while_the_turn_had_failed(lab, provider, crew):
    await lab.serve(crew + "timeout: {total_request_seconds: 3}", CODE)
    provider.queue(call("pay", invoice=7), fail(400), say("Paid"))
    turn = await lab.send()
    with pytest.raises(TurnTimeoutError) as failed:
        await turn.result()
    assert failed.value.turn.waits == [] and "This call was made" in failed.value.turn.messages[-1].text
    await deliver(lab)
    with pytest.raises(ModelError):
        await (await lab.client.retry(turn.turn_id)).result()
    assert (await (await lab.client.retry(turn.turn_id)).result()).output == "Paid"
    assert results(provider.requests[-1]) == ['{"paid": true}'] and len(lab.ledger("pay")) == 1


@EACH_AGENT
async def test_cancel_and_deletion_end_a_wait(lab, provider, crew):
    await lab.serve(crew, CODE)
    provider.queue(call("pay", invoice=7), call("pay", invoice=7))
    turn = await lab.send()
    await waits_of(turn)
    await turn.cancel()
    with pytest.raises(TurnCancelledError) as cancelled:
        await turn.result()
    assert "This call was made" in cancelled.value.turn.messages[-1].text

    deleted = await lab.send(user_id=lab.name)
    await waits_of(deleted)
    assert (await lab.client.delete_user(lab.name)).cancelled == 1
    assert deleted.turn_id not in str(await lab.redis_contents(f"*{lab.name}*deliver*"))
    assert (await deliver(lab)).turns == []
    assert await lab.redis_contents(f"*{deleted.turn_id}*") == {}


async def test_a_decision_ends_no_wait(lab, provider):
    await lab.serve(CLERK, CODE)
    provider.queue(call("pay", invoice=7), say("Paid"))
    turn = await lab.send()
    await waits_of(turn)
    (posted,) = await lab.client._connections.store.turn(turn.turn_id).waits.all()
    with pytest.raises(NotFoundError):
        await lab.client.approve(posted.id)
    handle = lab.temporal.get_workflow_handle(turn.turn_id)
    await handle.signal("decide", {"approval_id": posted.id, "decision": "approve", "value": "forged"})
    await handle.signal("delivered", "nonsense")
    await deliver(lab, "real")
    await turn.result()
    assert results(provider.requests[1]) == ["real"]


async def test_a_bad_delivery_is_refused_and_takes_no_key(lab):
    await lab.serve(CLERK, CODE)
    with pytest.raises(UnknownCrewError):
        await lab.client.deliver("nobody", "key", 1)
    with pytest.raises(LimitError, match="256 kB"):
        await deliver(lab, "x" * 300_000)
    for bad in ({"value": float("nan")}, {"value": object()}, {"key": " "}, {"key": None}, {"tenant_id": ""}):
        with pytest.raises(UsageError):
            await deliver(lab, **bad)
    assert not (await deliver(lab)).repeated


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"key": 60},
        {"key": "k" * 201},
        {"timeout_seconds": -1},
        {"timeout_seconds": "60"},
        {"timeout_seconds": float("nan")},
    ],
)
def test_a_wait_that_makes_no_sense_says_so(arguments):
    with pytest.raises(UsageError, match="ran up to its Wait"):
        Wait(**arguments)


@pytest.mark.parametrize("crew", [AGENTS["llm"], AGENTS["graph"]], ids=["llm", "graph"])
async def test_waits_are_refused_while_a_worker_of_the_first_release_is_live(lab, provider, crew):
    await lab.serve(crew, CODE)
    workers = f"sc1:{{crew:{lab.name}}}:workers"
    await lab.redis.zadd(workers, {"old-worker": 2**40})
    with pytest.raises(OldWorkerError, match="uses waits.*old-worker"):
        await lab.serve()
    provider.queue(call("pay", invoice=7), say("Paid"))
    turn = await lab.send()
    with pytest.raises(OldWorkerError):
        await turn.result()
    with pytest.raises(OldWorkerError):
        await lab.client.retry(turn.turn_id)
    await lab.redis.zrem(workers, "old-worker")
    await waits_of(await lab.client.retry(turn.turn_id))
    await deliver(lab)
    assert (await turn.result()).output == "Paid" and len(lab.ledger("pay")) == 1
