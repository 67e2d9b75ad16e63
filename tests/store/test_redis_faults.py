"""Redis loses replies, loses its data, goes away, is a cluster, or allows only its core commands."""

import asyncio
import threading
from collections import Counter
from contextlib import aclosing

import pytest

from steadycrew.errors import NotFoundError, StateLostError
from steadycrew.store.connection import Connection
from steadycrew.worker.local.processes import HOST
from tests.support.lab import Lab, eventually
from tests.support.payments import use_waits
from tests.support.provider import call, calls, say
from tests.support.redises import LossyProxy, most_connections, own_redis, redis_cluster, subscriptions

CREW = """
agents:
  supervisor: {type: supervisor}
  clerk: {description: Pays, tools: [tools:pay, tools:look_up], return_direct: true}
  analyst:
    type: graph
    description: Pays too
    graph: tools:analyst
    tools: [tools:pay, tools:look_up]
    return_direct: true
policy:
  tools: {pay: {approval: always, cost_usd: 1}, look_up: {cost_usd: 0.25}}
  budget: {daily_limit_usd: 100, user: {limit_usd: 2.9}}
  rate_limits: [{model: "*", max_concurrent: 1, requests_per_minute: 1000, tokens_per_minute: 1000000}]
"""
FILES = {
    "tools.py": '''
    from langchain.agents import create_agent
    from ledger import note
    from steadycrew import tool_context

    def pay(amount: int):
        """Pay."""
        note("pay", amount=amount)
        return "paid"

    async def look_up():
        """Look up."""
        note("look_up")
        tool_context().slots.set("plan", "gold", tier="long_term")
        return "found"

    def analyst(model, tools):
        return create_agent(model, tools)
    '''
}


@pytest.fixture
async def redis(tmp_path):
    async with own_redis(tmp_path / "redis") as server:
        yield server


@pytest.fixture
def lab_on(servers, provider, tmp_path):
    yield lambda url: Lab(servers.temporal_address, url, provider, tmp_path)
    assert not provider.violations


async def waiting_turn(lab, agent, amount=5, **ids):
    lab.provider.queue(
        call(f"transfer_to_{agent}", task="Pay"),
        calls(("look_up", {}), ("pay", {"amount": amount})),
        say(f"The {agent} is done"),
    )
    turn = await lab.send(f"Ask the {agent}", **{"session_id": "s", "user_id": "ann"} | ids)
    return turn, await lab.approval(turn)


async def use_everything(lab):
    """Approvals, budgets, rate limits, a graph, slots, lists, a fork and deletion, with exact results."""
    client, turns = lab.client, []
    await lab.serve(CREW, FILES)
    for amount, agent in enumerate(("clerk", "analyst")):
        turn, approval = await waiting_turn(lab, agent, amount)
        assert (await client.approvals(lab.name)).items == [approval]
        assert (await client.approve(approval.id, by="ops")).confirmed
        result = await turn.result()
        assert (result.output, result.usage.model_calls) == (f"The {agent} is done", 3)
        events = await lab.events(turn)
        assert "".join(one.text for one in events if one.type == "text" and one.visible) == result.output
        counts = Counter(event.type for event in events)
        assert [counts[kind] for kind in ("tool_result", "approval", "approval_resolved", "done")] == [
            2,
            1,
            1,
            1,
        ]
        turns.append(result)

    assert [entry["amount"] for entry in lab.ledger("pay")] == [0, 1]
    assert len(lab.ledger("look_up")) == 2
    session = await client.session(lab.name, "s")
    assert session.messages == turns[0].messages + turns[1].messages
    assert (session.turns, session.slots) == (2, {"plan": "gold"})
    budget = await client.budget(lab.name)
    assert (budget.by_tool, budget.reserved_usd) == ({"look_up": 0.5, "pay": 2}, 0)
    assert budget.spent_usd == pytest.approx(sum(turn.usage.cost_usd for turn in turns))
    audited = Counter((event.tool, event.decision) for event in (await client.audit(lab.name)).items)
    assert audited == {("look_up", "allow"): 2, ("pay", "approve"): 2, ("pay", "allow"): 2}
    listed = (await client.turns(lab.name)).items
    assert [turn.turn_id for turn in listed] == [turn.turn_id for turn in reversed(turns)]

    turn, approval = await waiting_turn(lab, "clerk")
    await client.approve(approval.id, by="ops")
    await turn.result()
    assert len(lab.ledger("pay")) == 2
    assert "budget" in lab.provider.requests[-1].last

    lab.provider.queue(calls(("look_up", {}), ("pay", {"amount": 1})), say("Forked"))
    fork = await (await client.fork(turns[1].turn_id, at=2)).result()
    assert (fork.output, fork.withheld, len(lab.ledger("pay"))) == ("Forked", [], 2)
    assert (await client.request(fork.turn_id, "last")).messages[-1].text == lab.provider.requests[-1].last

    assert (await client.delete_user("ann")).turns == 4
    assert not (await client.turns(lab.name)).items
    with pytest.raises(NotFoundError):
        await client.session(lab.name, "s")


async def personal_keys(node):
    return [key for kind in ("turn", "session", "user") for key in await node.do("KEYS", f"*{{{kind}:*")]


async def test_writes_whose_replies_are_lost_take_effect_once(redis, lab_on):
    async with LossyProxy(redis) as proxy, lab_on(proxy.url) as lab:
        await use_everything(lab)
        await use_waits(lab)
    assert proxy.lost > 100
    assert not await personal_keys(redis)


async def test_after_a_failover_the_turn_goes_on_at_the_new_primary(redis, lab_on, tmp_path):
    following = ("--replicaof", HOST, redis.port, "--masterauth", redis.password)
    await redis.do("CONFIG", "SET", "repl-diskless-sync-delay", 0)
    async with (
        own_redis(tmp_path / "replica", *following) as replica,
        LossyProxy(redis) as address,
        lab_on(address.url) as lab,
    ):
        await lab.serve(CREW, FILES)
        turn, approval = await waiting_turn(lab, "clerk")
        await eventually(lambda: redis.do("WAIT", 1, 100))
        await redis.do("CONFIG", "SET", "masterauth", redis.password)
        await redis.do("FAILOVER")

        async def promoted():
            return (await replica.do("ROLE"))[0] == "master"

        await eventually(promoted)
        address.server = replica
        await lab.client.approve(approval.id, by="ops")
        assert (await turn.result()).output == "The clerk is done"
        assert len(lab.ledger("pay")) == 1


async def test_a_redis_that_refuses_writes_for_a_while_only_delays_the_turn(redis, lab_on):
    async with lab_on(redis.url) as lab:
        await lab.serve(CREW, FILES)
        turn, approval = await waiting_turn(lab, "analyst")
        await redis.do("CONFIG", "SET", "min-replicas-to-write", 1)
        decision = {"approval_id": approval.id, "decision": "approve"}
        await lab.temporal.get_workflow_handle(turn.turn_id).signal("decide", decision)

        async def refused(error):
            return f"errorstat_{error}" in await redis.do("INFO", "errorstats")

        await eventually(lambda: refused("NOREPLICAS"))
        await redis.do("CONFIG", "SET", "min-replicas-to-write", 0, "maxmemory", 1)
        sending = asyncio.create_task(lab.send(session_id="s", user_id="ann"))
        await eventually(lambda: refused("OOM"))
        lab.provider.queue("Hello")
        await redis.do("CONFIG", "SET", "maxmemory", 0)

        assert (await turn.result()).output == "The analyst is done"
        assert (await (await sending).result()).output == "Hello"
        assert len(lab.ledger("pay")) == 1


@pytest.mark.parametrize("agent", ["clerk", "analyst"])
async def test_a_turn_whose_state_is_gone_fails_and_runs_no_tool(redis, lab_on, agent):
    async with lab_on(redis.url) as lab:
        await lab.serve(CREW, FILES)
        turn, approval = await waiting_turn(lab, agent)
        await eventually(lambda: lab.ledger("look_up"))
        await redis.do("FLUSHALL")

        with pytest.raises((StateLostError, NotFoundError)):
            await lab.client.approve(approval.id, by="ops")
        with pytest.raises(StateLostError, match="Restore Redis"):
            await turn.result()
        assert not lab.ledger("pay")

        # The worker announces its crew again, and the session starts afresh.
        await eventually(lambda: redis.do("KEYS", "*registry"))
        lab.provider.reset()
        lab.provider.queue("Hello again")
        assert (await lab.run(session_id="s", user_id="ann")).output == "Hello again"


async def test_a_session_whose_messages_are_gone_is_not_taken_for_an_empty_one(redis, lab_on):
    async with lab_on(redis.url) as lab:
        await lab.serve(CREW, FILES)
        lab.provider.queue("Hello")
        await lab.run(session_id="s", user_id="ann")
        turn, approval = await waiting_turn(lab, "clerk")
        await redis.do("DEL", *await redis.do("KEYS", "*{session:*"))

        await lab.client.reject(approval.id, by="ops")
        with pytest.raises(StateLostError):
            await turn.result()


@pytest.fixture(scope="module")
async def cluster(tmp_path_factory):
    async with redis_cluster(tmp_path_factory.mktemp("cluster")) as nodes:
        yield nodes


@pytest.mark.parametrize("kind", ["one node", "cluster"])
async def test_readers_share_connections_and_may_walk_away(redis, cluster, lab_on, kind):
    nodes = cluster if kind == "cluster" else [redis]
    async with lab_on(nodes[0].url) as lab:
        await lab.serve(CREW, FILES)
        turn, approval = await waiting_turn(lab, "clerk", user_id="reader", session_id="read")
        before, joined = await most_connections(nodes), []
        staying = asyncio.create_task(lab.events(turn))

        async def read_until_decided():
            async with aclosing(turn.events()) as events:
                async for event in events:
                    if event.type == "approval":
                        joined.append(event)
                    if event.type == "approval_resolved":
                        return

        hung_up = [asyncio.create_task(lab.events(turn)) for _ in range(100)]
        satisfied = [asyncio.create_task(read_until_decided()) for _ in range(100)]
        await eventually(lambda: len(joined) == 100)
        assert await most_connections(nodes) <= before + 10
        for reader in hung_up:
            reader.cancel()
        # The model's last reply waits, so that one reader is still there when the others have gone.
        lab.provider.reset()
        lab.provider.queue(say("Paid", hold=(hold := threading.Event())))
        await lab.client.approve(approval.id, by="ops")
        await asyncio.gather(*satisfied)
        assert await subscriptions(nodes, 1)

        hold.set()
        assert (await turn.result()).output == "Paid"
        assert (await staying)[-1].type == "done"
        await eventually(lambda: subscriptions(nodes, 0))
        await lab.client.delete_user("reader")


async def test_everything_works_on_a_cluster(cluster, lab_on):
    for node in cluster:
        await node.do("CONFIG", "RESETSTAT")
    async with lab_on(cluster[0].url) as lab:
        await use_everything(lab)
        await use_waits(lab)
        checks = {check.name: check.status for check in await lab.client.doctor()}
        assert (checks["redis persistence"], checks["redis eviction"]) == ("ok", "ok")
    assert not [key for node in cluster for key in await personal_keys(node)]
    assert sum(["cmdstat_evalsha" in await node.do("INFO", "commandstats") for node in cluster]) > 1


async def test_a_turn_outlasts_the_death_of_every_node_of_a_cluster(tmp_path, lab_on):
    async with redis_cluster(tmp_path / "cluster") as nodes, lab_on(nodes[0].url) as lab:
        await lab.serve(CREW, FILES)
        turn, approval = await waiting_turn(lab, "analyst")
        reading = asyncio.create_task(lab.events(turn))
        for node in nodes:
            node.kill()
        decision = {"approval_id": approval.id, "decision": "approve"}
        await lab.temporal.get_workflow_handle(turn.turn_id).signal("decide", decision)
        for node in nodes:
            await asyncio.sleep(0.3)
            await asyncio.to_thread(node.start)

        assert (await turn.result()).output == "The analyst is done"
        assert (await reading)[-1].status == "completed"
        assert len(lab.ledger("pay")) == 1


async def core_commands_only(node):
    """The URL of a user who has no CONFIG, no INFO, no KEYS, and no command of any module."""
    groups = ("keyspace", "string", "hash", "list", "set", "sortedset", "stream", "scripting", "connection")
    rules = [*(f"+@{group}" for group in groups), "+time", "+cluster|slots", "-@dangerous", "-@admin"]
    await node.do("ACL", "SETUSER", "app", "on", ">for-tests", "~*", *rules)
    return node.url.replace("//:", "//app:")


async def test_everything_works_with_core_commands_alone(tmp_path, lab_on):
    async with own_redis(tmp_path / "redis", "--rename-command", "CONFIG", "") as redis:
        async with lab_on(await core_commands_only(redis)) as lab:
            await use_everything(lab)
            await use_waits(lab)
            checks = {check.name: check.status for check in await lab.client.doctor()}
        assert (checks["redis persistence"], checks["redis eviction"]) == ("warning", "warning")


async def test_a_cluster_that_refuses_info_is_still_known_for_one(cluster, lab_on):
    urls = [await core_commands_only(node) for node in cluster]
    async with lab_on(urls[0]) as lab:
        await lab.serve("agents: {a: {}}")
        lab.provider.queue("Hi")
        assert (await lab.run(user_id="bo")).output == "Hi"
        await lab.client.delete_user("bo")


async def test_a_cancel_is_never_lost_inside_a_command(redis):
    """If one were lost, a task that renews a lease could live on, and its step would never run again."""
    connection = await Connection.open(redis.url, outage_timeout=None)

    async def renew():
        while True:
            await connection.do("PING")

    for ticks in range(40):
        await connection.do("PING")
        renewing = asyncio.create_task(renew())
        for _ in range(ticks):
            await asyncio.sleep(0)
        renewing.cancel()
        await asyncio.wait([renewing], timeout=5)
        assert renewing.cancelled(), f"lost after {ticks} turns of the loop"
    await connection.close()
