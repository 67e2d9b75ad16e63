"""A worker stands still or is cut off for longer than its leases last, and another one takes over."""

import asyncio
import signal
from urllib.parse import urlsplit

import pytest

from steadycrew.core.wire.protocol import CommitRequest
from steadycrew.errors import AgentError, ModelError
from steadycrew.turns import commit as closing
from steadycrew.worker.local.processes import free_ports
from tests.support.lab import eventually, health
from tests.support.provider import call, calls, fail, say
from tests.support.proxy import Proxy

SHOP = '''
    import asyncio, ctypes, os, signal, time
    from typing import Annotated

    from langgraph.graph import START, MessagesState, StateGraph
    from ledger import count, is_open, note, wait_for
    from pydantic import AfterValidator
    from steadycrew import Wait

    def held(amount):
        """Runs once a step has begun, and before its call has."""
        if is_open("hold") and "FREEZES" in os.environ and not count("held"):
            note("held")
            os.kill(os.getpid(), signal.SIGSTOP)
        return amount

    def pay(amount: Annotated[int, AfterValidator(held)]) -> str:
        "Pay."
        note("pay", amount=amount)
        return "paid"

    def remit() -> Wait:
        "Pay, and wait for the bank."
        held(0)
        return Wait("bank")

    def chain(tools):
        def first(state):
            held(0)

        def second(state):
            return {"messages": [("ai", tools[0].invoke({"amount": 1}))]}

        def third(state):
            tools[0].invoke({"amount": 2})

        return StateGraph(MessagesState).add_sequence([first, second, third]).add_edge(START, "first")

    async def slow():
        "Wait for the bank."
        note("slow")
        while not is_open("bank"):
            await asyncio.sleep(0.05)

    async def blocking(state):
        note("blocking")
        time.sleep(7)
        return "unblocked"

    def crunch():
        "Keep the GIL, as C code can, for longer than any lease or heartbeat lasts."
        wait_for("crunch")
        ctypes.PyDLL(None).sleep(9)

    async def blocking_and_failing(state):
        await blocking(state)
        raise ValueError("no good")
'''


async def freeze_until_taken_over(lab, frozen, begin, taken_over):
    lab.open_gate("hold")
    await begin()
    await eventually(lambda: lab.ledger("held"))
    await lab.serve()
    try:
        await eventually(taken_over, 90)
    finally:
        frozen.send_signal(signal.SIGCONT)
    await asyncio.sleep(3)


async def it_does_not_make_the_call_that_another_has_recorded(lab):
    lab.write(
        "agents: {a: {tools: [shop:pay]}}\npolicy: {tools: {pay: {approval: always}}}", {"shop.py": SHOP}
    )
    frozen = await lab.spawn(env={"FREEZES": "1"})
    lab.provider.queue(call("pay", amount=90), call("pay", amount=1), say("Done"))
    turn = await lab.send()
    approval = await lab.approval(turn)
    decision = {"approval_id": approval.id, "decision": "approve"}

    await freeze_until_taken_over(
        lab,
        frozen,
        lambda: lab.temporal.get_workflow_handle(turn.turn_id).signal("decide", decision),
        lambda: len(lab.provider.requests) == 2,
    )

    await lab.client.reject((await lab.approval(turn)).id)
    assert (await turn.result()).output == "Done"
    assert lab.ledger("pay") == [{"what": "pay", "amount": 90}]


async def its_wait_for_a_call_whose_result_was_supplied_counts_no_second_call(lab):
    crew = "agents: {a: {tools: [shop:remit, ask_user]}}\npolicy: {tools: {remit: {approval: always}}}"
    lab.write(crew, {"shop.py": SHOP})
    frozen = await lab.spawn(env={"FREEZES": "1"})
    lab.provider.queue(call("remit"), call("ask_user", question="More?"), say("Done"))
    turn = await lab.send()
    decision = {"approval_id": (await lab.approval(turn)).id, "decision": "approve"}

    async def supplied():
        for approval in (await turn.state()).approvals:
            if approval.kind == "unknown_outcome":
                await lab.client.approve(approval.id, by="ops", value="paid")
        return len(lab.provider.requests) == 2

    handle = lab.temporal.get_workflow_handle(turn.turn_id)
    await freeze_until_taken_over(lab, frozen, lambda: handle.signal("decide", decision), supplied)

    await lab.client.answer((await lab.approval(turn)).id, "No")
    assert (await turn.result()).usage.tool_calls == 2
    assert "remit has finished after all" in (await lab.events(turn, "warning"))[-1].text


async def it_does_not_set_a_graph_back(lab):
    crew = """
        agents: {a: {type: graph, graph: "shop:chain", tools: [shop:pay]}}
        policy: {tools: {pay: {approval: "args.amount == 2"}}}
    """
    lab.write(crew, {"shop.py": SHOP})
    frozen, turn = await lab.spawn(env={"FREEZES": "1"}), lab.client.turn(f"{lab.name}-turn")

    async def waits():
        return (await turn.state()).approvals

    await freeze_until_taken_over(lab, frozen, lambda: lab.send(turn_id=turn.turn_id), waits)

    await lab.client.approve((await lab.approval(turn)).id)
    assert (await turn.result()).output == "paid"
    assert [entry["amount"] for entry in lab.ledger("pay")] == [1, 2]


async def test_a_worker_that_wakes_after_another_took_over_does_no_harm(side_by_side):
    """Each of these waits about 25 seconds, while the frozen worker's open polls swallow the step."""
    await side_by_side(
        it_does_not_make_the_call_that_another_has_recorded,
        its_wait_for_a_call_whose_result_was_supplied_counts_no_second_call,
        it_does_not_set_a_graph_back,
    )


async def it_still_finishes(lab):
    lab.write("agents: {a: {type: custom, handler: 'shop:blocking'}}", {"shop.py": SHOP})
    await asyncio.gather(lab.spawn(), lab.spawn())
    assert (await lab.run()).output == "unblocked"
    assert len(lab.ledger("blocking")) == 1


async def its_busy_worker_does_not_run_it_twice_when_given_it_again(lab):
    lab.write("agents: {a: {type: custom, handler: 'shop:blocking_and_failing'}}", {"shop.py": SHOP})
    await lab.spawn()
    with pytest.raises(AgentError, match="no good"):
        await lab.run()
    assert len(lab.ledger("blocking")) == 1


async def no_neighbour_is_repeated_while_it_keeps_the_gil(lab):
    lab.write("agents: {a: {tools: [shop:slow, shop:crunch]}}", {"shop.py": SHOP})
    await lab.spawn()
    lab.provider.queue(calls(("crunch", {}), *[("slow", {})] * 5), say("Done"))
    turn = await lab.send()
    await eventually(lambda: len(lab.ledger("slow")) == 5)
    await lab.serve()
    lab.open_gate("crunch")
    await anext(event async for event in turn.events() if event.type == "tool_result")
    lab.open_gate("bank")
    assert (await turn.result()).output == "Done"
    assert [event.attempt for event in await lab.events(turn, "tool_call")] == [1] * 6


async def test_a_step_may_keep_its_worker_busy_for_longer_than_a_lease(side_by_side):
    await side_by_side(
        it_still_finishes,
        its_busy_worker_does_not_run_it_twice_when_given_it_again,
        no_neighbour_is_repeated_while_it_keeps_the_gil,
    )


async def one_cut_off_from_redis_leaves_the_work_to_others_and_comes_back(lab):
    url, (port,) = urlsplit(lab.addresses["redis"]), free_ports(1)
    lab.write("agents: {a: {}}")
    lab.provider.respond = lambda request: "Hello"
    async with Proxy(url.port) as proxy:
        await lab.spawn(
            "--health", port, env={"REDIS_URL": url.geturl().replace(str(url.port), str(proxy.port))}
        )
        proxy.black_hole()
        taken_by_it = [await lab.send() for _ in range(3)]
        await eventually(lambda: "cut off from Redis" in lab.worker_log())
        assert await health(port) == {"temporal": True, "redis": False, "polling": False}

        await lab.serve()
        assert [(await turn.result()).output for turn in taken_by_it] == ["Hello"] * 3

        async def silent():
            checks = await lab.client.doctor()
            return [one for one in checks if lab.name in one.name and "cut off from Redis" in one.detail]

        assert [check.status for check in await eventually(silent)] == ["warning"]

        await lab.stop()
        proxy.heal()
        assert (await lab.run()).output == "Hello"
        assert all((await health(port)).values())
    assert len(lab.provider.requests) == 4


async def a_call_goes_on_when_all_are_cut_off_from_redis(lab):
    url = urlsplit(lab.addresses["redis"])
    async with Proxy(url.port) as proxy:
        lab.addresses["redis"] = url.geturl().replace(str(url.port), str(proxy.port))
        lab.write("agents: {a: {tools: [shop:slow]}}", {"shop.py": SHOP})
        for _ in range(3):
            await lab.serve()
        lab.provider.queue(call("slow"), say("Done"))
        turn = await lab.send()
        await eventually(lambda: lab.ledger("slow"))
        proxy.cut()
        await asyncio.sleep(9)
        proxy.heal()
        await asyncio.sleep(5)
        lab.open_gate("bank")
        assert (await turn.result()).output == "Done"
        assert len(lab.ledger("slow")) == 1
        await lab.stop()


async def doctor_shows_one_that_is_cut_off_from_temporal(lab):
    lab.write("agents: {a: {}}")

    async def failures():
        checks = await lab.client.doctor()
        return [one.detail for one in checks if lab.name in one.name and one.status == "failed"]

    async with Proxy(int(lab.addresses["temporal"].rpartition(":")[2])) as proxy:
        lab.addresses["temporal"] = f"127.0.0.1:{proxy.port}"
        await lab.serve()
        assert not await failures()
        proxy.cut()
        assert "cut off from Temporal" in (await eventually(failures))[0]
        proxy.heal()
        await lab.stop()


async def test_workers_that_are_cut_off_lose_no_work_and_are_noticed(side_by_side):
    await side_by_side(
        one_cut_off_from_redis_leaves_the_work_to_others_and_comes_back,
        a_call_goes_on_when_all_are_cut_off_from_redis,
        doctor_shows_one_that_is_cut_off_from_temporal,
    )


async def test_a_commit_that_is_left_over_from_before_a_retry_changes_nothing(lab, provider):
    await lab.serve(
        "agents: {a: {tools: [shop:pay]}}\npolicy: {tools: {pay: {approval: always}}}", {"shop.py": SHOP}
    )
    provider.queue(fail(401), call("pay", amount=1), say("Done"))
    turn, store = await lab.send(session_id="s"), lab.client._connections.store
    with pytest.raises(ModelError):
        await turn.result()
    failed = await store.turn(turn.turn_id).head()
    approval = await lab.approval(await lab.client.retry(turn.turn_id))

    # First replay the whole commit. Then replay each of its writes alone, as a worker would that had frozen
    # halfway through it.
    stale = CommitRequest(turn=turn.turn_id, status="failed", error=failed.error, epoch=0)
    await closing.commit(store, stale)
    await closing._commit_session(store, failed, stale, None)
    await closing._end_turn(store, failed, stale)

    assert (await lab.client.approvals(lab.name)).items == [approval]
    await lab.client.approve(approval.id)
    assert (await turn.result()).output == "Done"
    assert (await lab.client.session(lab.name, "s")).messages[-1].text == "Done"
