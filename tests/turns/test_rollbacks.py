"""Redis goes back in time. Wherever a turn was, it says so, and repeats nothing."""

import asyncio
import threading

import pytest

from steadycrew.errors import ModelError, StateLostError
from tests.support.lab import Lab, eventually
from tests.support.provider import call, fail, say
from tests.support.redises import own_redis

FILES = {
    "shop.py": """
    import asyncio
    from langchain.agents import create_agent
    from ledger import is_open, note

    async def pay(amount: int) -> str:
        "Pay."
        note("pay", amount=amount)
        while amount == 666 and not is_open("bank"):
            await asyncio.sleep(0.02)
        return "paid"

    def graph(model, tools):
        return create_agent(model, tools)
    """
}
POLICY = "\npolicy: {tools: {pay: {approval: always}}}"
LLM = "agents: {a: {tools: [shop:pay]}}" + POLICY
GRAPH = "agents: {a: {type: graph, graph: 'shop:graph', tools: [shop:pay]}}" + POLICY


@pytest.fixture
async def lab(servers, provider, tmp_path):
    async with (
        own_redis(tmp_path / "redis") as redis,
        Lab(servers.temporal_address, redis.url, provider, tmp_path) as lab,
    ):
        lab.server = redis
        yield lab


async def approved_turn(lab):
    """A turn whose first call is approved, and the moment before that."""
    turn = await lab.send(session_id="s")
    approval = await lab.approval(turn)
    await turn._catch_up()
    moment = lab.server.moment()
    await lab.client.approve(approval.id)
    return turn, moment


async def assert_lost_and_true(lab, turn):
    with pytest.raises(StateLostError, match="lost its latest writes"):
        await turn.result()
    said = [
        one.text
        for one in [*(await turn.state()).messages, *(await lab.client.session(lab.name, "s")).messages]
    ]
    assert not any("not made" in text for text in said)
    with pytest.raises(StateLostError):
        await lab.client.retry(turn.turn_id)
    assert len(lab.ledger("pay")) == 1
    assert not (await lab.client.approvals(lab.name)).items


@pytest.mark.parametrize("crew", [LLM, GRAPH], ids=["llm", "graph"])
async def test_a_record_is_lost_during_the_next_model_call(lab, provider, crew):
    await lab.serve(crew, FILES)
    provider.queue(call("pay", amount=1), say("Done", hold=(hold := threading.Event())), say("Hello"))
    turn, moment = await approved_turn(lab)
    await eventually(lambda: len(provider.requests) == 2)
    await lab.server.go_back_to(moment)
    hold.set()
    await assert_lost_and_true(lab, turn)

    assert (await lab.run(session_id="s")).output == "Hello"
    assert "may or may not have been made" in provider.requests[-1].text


async def test_the_start_of_a_call_is_lost_while_the_call_runs(lab, provider):
    await lab.serve("agents: {a: {tools: [shop:pay]}}", FILES)
    provider.queue(call("pay", amount=666))
    turn = await lab.send(session_id="s")
    await eventually(lambda: lab.ledger("pay"))
    # Nothing is lost but the started mark and what came after it.
    log = lab.server._log.read_bytes()
    await lab.server.go_back_to(log.rindex(b"*1\r\n$5\r\nMULTI", 0, log.index(b"call:1-a/1.0")))
    await assert_lost_and_true(lab, turn)


async def test_the_approval_that_a_turn_waits_for_is_lost(lab, provider):
    await lab.serve(LLM, FILES)
    provider.queue(call("pay", amount=1), call("pay", amount=2))
    turn, moment = await approved_turn(lab)
    await eventually(lambda: len(provider.requests) == 2)
    await lab.approval(turn)
    await turn._catch_up()
    await lab.server.go_back_to(moment)
    await assert_lost_and_true(lab, turn)


async def test_a_whole_waiting_turn_is_lost_while_no_worker_runs(lab, provider):
    await lab.serve(LLM, FILES)
    provider.queue(call("pay", amount=1))
    await lab.stop()
    moment = lab.server.moment()
    await lab.serve()
    await lab.approval(turn := await lab.send())
    await turn._catch_up()
    await lab.stop()
    await lab.server.go_back_to(moment)
    await lab.serve()
    with pytest.raises(StateLostError):
        await asyncio.wait_for(turn.result(), 60)


async def test_the_end_of_a_completed_turn_is_lost(lab, provider):
    await lab.serve(LLM, FILES)
    provider.queue(call("pay", amount=1), say("Done"))
    turn, moment = await approved_turn(lab)
    await turn.result()
    await lab.temporal.get_workflow_handle(turn.turn_id).result()
    await lab.server.go_back_to(moment)
    await assert_lost_and_true(lab, turn)


async def test_a_retry_that_redis_has_lost_is_not_made_again(lab, provider):
    await lab.serve("agents: {a: {tools: [shop:pay]}}", FILES)
    provider.queue(fail(401), call("pay", amount=1), fail(401))
    turn = await lab.send()
    with pytest.raises(ModelError):
        await turn.result()
    moment = lab.server.moment()
    with pytest.raises(ModelError):
        await (await lab.client.retry(turn.turn_id)).result()
    await lab.server.go_back_to(moment)
    with pytest.raises(StateLostError):
        await lab.client.retry(turn.turn_id)
    assert len(lab.ledger("pay")) == 1


async def test_a_restart_that_loses_nothing_of_a_turn_leaves_it_waiting(lab, provider):
    await lab.serve(LLM, FILES)
    provider.queue(call("pay", amount=1), say("Done"))
    approval = await lab.approval(turn := await lab.send())
    await turn._catch_up()
    await lab.server.go_back_to(lab.server.moment())

    async def was_checked():
        return b"publish_events" in await lab.history_bytes(turn)

    await eventually(was_checked)
    await lab.client.approve(approval.id)
    assert (await turn.result()).output == "Done"


async def test_the_events_of_a_turn_that_was_lost_before_it_ran_say_so(lab):
    await lab.serve("agents: {a: {}}")
    await lab.stop()
    turn = await lab.send()
    await lab.redis.delete(*await lab.redis.keys(f"*{turn.turn_id}}}*"))
    await lab.serve()
    with pytest.raises(StateLostError):
        await turn.result()
    with pytest.raises(StateLostError):
        await lab.events(turn)
