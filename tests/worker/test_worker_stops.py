"""A worker is told to stop, or is cut off from its servers, while a call is under way."""

import asyncio
import signal
import threading

import pytest

from steadycrew.errors import TurnCancelledError
from steadycrew.worker.local.binaries import find_binaries
from steadycrew.worker.local.processes import TemporalServer, free_ports
from tests.support.lab import Lab, eventually
from tests.support.payments import SLOW_PAY
from tests.support.provider import call, say
from tests.support.redises import own_redis

WORDS = "one two three four five six"
BOTH_WAYS = pytest.mark.parametrize("execution", ["{}", "{local_steps: true}"], ids=["regular", "local"])
FILES = {"tools.py": SLOW_PAY}


async def first_text(turn):
    async for event in turn.events():
        if event.type == "text":
            return event
    raise AssertionError("the turn ended with no text")


def text_after_resets(events):
    text = ""
    for event in events:
        text = text + event.text if event.type == "text" else ""
    return text


async def test_sigterm_in_mid_stream_lets_the_reply_finish(lab, provider):
    lab.write("agents: {a: {}}")
    worker = await lab.spawn()
    provider.queue(say(WORDS, hold=(hold := threading.Event()), hold_after=3))
    turn = await lab.send()
    await first_text(turn)

    worker.send_signal(signal.SIGTERM)
    await eventually(lambda: "draining" in lab.worker_log())
    hold.set()
    assert await worker.wait() == 0

    await lab.serve()
    assert (await turn.result()).output == WORDS
    assert len(provider.requests) == 1
    assert not await lab.events(turn, "reset")


@BOTH_WAYS
async def test_a_reply_that_outlasts_the_drain_is_asked_for_again_elsewhere(lab, provider, execution):
    lab.write(f"agents: {{a: {{}}}}\nretry: {{max_attempts: 1}}\nexecution: {execution}")
    worker = await lab.spawn("--drain-seconds", "0.2")
    provider.queue(say("never to be finished", hold=threading.Event(), hold_after=3), say(WORDS))
    turn = await lab.send()
    await first_text(turn)

    assert await lab.kill(worker, signal.SIGTERM) == 0
    assert (await turn.state()).status == "running"

    await lab.serve()
    assert (await turn.result()).output == WORDS
    assert text_after_resets(await lab.events(turn, "text", "reset")) == WORDS


@BOTH_WAYS
async def test_an_approved_call_that_outlasts_the_drain_has_an_unknown_outcome(lab, provider, execution):
    crew = "agents: {a: {tools: [tools:pay]}}\npolicy: {tools: {pay: {approval: always}}}\nexecution: "
    await lab.serve(crew + execution, FILES, worker={"drain_seconds": 0})
    provider.queue(call("pay"), "Done")
    turn = await lab.send()
    await lab.client.approve((await lab.approval(turn)).id, by="ops")
    await eventually(lambda: lab.ledger("began"))

    await lab.stop()
    await lab.serve()
    approval = await lab.approval(turn)
    assert approval.kind == "unknown_outcome"
    await lab.client.approve(approval.id, by="ops", value="paid after all")
    assert (await turn.result()).output == "Done"
    assert len(lab.ledger("began")) == 1


@BOTH_WAYS
async def test_a_users_cancel_stops_the_call_before_the_turn_ends(lab, provider, execution):
    await lab.serve(f"agents: {{a: {{tools: [tools:pay]}}}}\nexecution: {execution}", FILES)
    provider.queue(call("pay"))
    turn = await lab.send()
    await eventually(lambda: lab.ledger("began"))

    await turn.cancel()
    with pytest.raises(TurnCancelledError):
        await turn.result()
    assert [entry["what"] for entry in lab.ledger()] == ["began", "stopped"]


@pytest.mark.long
@BOTH_WAYS
async def test_a_call_that_runs_through_an_outage_of_both_servers_is_made_once(provider, tmp_path, execution):
    """Its lease runs out and Temporal tries the step again, though the worker and the call are alive."""
    port, ui_port, http_port = free_ports(3)
    binary = (await find_binaries()).temporal
    with TemporalServer(
        binary, tmp_path / "temporal", port=port, ui_port=ui_port, http_port=http_port
    ) as temporal:
        async with (
            own_redis(tmp_path / "redis") as redis,
            Lab(temporal.address, redis.url, provider, tmp_path) as lab,
        ):
            await lab.serve(f"agents: {{a: {{tools: [tools:pay]}}}}\nexecution: {execution}", FILES)
            provider.respond = lambda request: "Done" if request.last == "paid" else call("pay")
            turns = [await lab.send() for _ in range(8)]
            await eventually(lambda: len(lab.ledger("began")) == len(turns))

            redis.kill()
            temporal.kill()
            await asyncio.sleep(5)
            await asyncio.to_thread(temporal.start)
            await asyncio.sleep(8)
            await asyncio.to_thread(redis.start)
            await asyncio.sleep(5)
            lab.open_gate("bank")

            assert [(await turn.result()).output for turn in turns] == ["Done"] * len(turns)
            assert len(lab.ledger("began")) == len(turns)
