"""A graph's checkpoints and store: what lasts, for whom, and how much room it takes."""

import secrets

import pytest
from langgraph.checkpoint.conformance import checkpointer_test, validate

from steadycrew.activities.langgraph.checkpointer import RedisCheckpointer
from steadycrew.store.connection import Connection
from steadycrew.store.turn.mirror import Mirror
from steadycrew.store.turn.ordered import OrderedHash
from tests.support.graphs import STOCK_AGENT, approve_next, crew, gate, noted
from tests.support.provider import call, say


@pytest.mark.parametrize("mirrored", [False, True])
async def test_the_checkpointer_passes_langgraphs_conformance_suite(servers, mirrored):
    connection = await Connection.open(servers.redis_url, outage_timeout=10)

    @checkpointer_test(name="RedisCheckpointer")
    async def checkpointer():
        storage = OrderedHash(connection, f"conformance:{{{secrets.token_hex(4)}}}")
        mirror = Mirror(lambda: storage)
        if mirrored:
            await mirror.load([""], newest="c/")
        yield RedisCheckpointer(mirror, blocking=None)

    try:
        report = await validate(checkpointer)
    finally:
        await connection.close()
    assert [failure for result in report.results.values() for failure in result.failures] == []
    assert report.passed_all_base()
    assert report.results["prune"].passed


async def test_state_lasts_across_a_sessions_turns_and_no_further(lab, provider):
    await lab.serve(*crew(STOCK_AGENT))
    provider.queue(call("look", order=1), say("Paid"), say("Still paid"), say("Which?"))
    await lab.run("Order 1?", session_id="s")
    await lab.run("And now?", session_id="s")
    await lab.run("And now?", session_id="other")
    roles = [[message["role"] for message in request.messages] for request in provider.requests[2:]]
    assert roles == [["user", "assistant", "tool", "assistant", "user"], ["user"]]


async def test_the_store_belongs_to_the_user(lab):
    source = """
        def visit(state, *, store):
            seen = store.get(("visits",), "n")
            store.put(("visits",), "n", {"n": seen.value["n"] + 1 if seen else 1})
            return said(store.get(("visits",), "n").value["n"])

        graph = line(visit)
    """
    await lab.serve(*crew(source))
    assert [(await lab.run(user_id=user)).output for user in ("a", "a", "b")] == ["1", "2", "1"]
    await lab.client.delete_user("a")
    assert (await lab.run(user_id="a")).output == "1"


async def checkpoint_bytes(lab):
    return sum(map(len, (await lab.redis_contents(f"*{lab.name}*graph")).values()))


async def test_pruning_keeps_one_copy_of_the_state_and_all_of_a_delta_channel(lab):
    source = """
        from langgraph.channels import DeltaChannel

        def joined(state, writes):
            return [*state, *(item for write in writes for item in write)]

        class State(MessagesState):
            log: Annotated[list, DeltaChannel(joined, snapshot_frequency=17)]
            ballast: str

        def grow(state):
            return {"log": [len(state["log"])], "ballast": "x" * 100_000}

        def report(state):
            return said(state["log"])

        graph = line(grow, state=State).add_node(report)
        graph.add_conditional_edges("grow", lambda state: "grow" if len(state["log"]) % 12 else "report")
    """
    await lab.serve(*crew(source))
    for turns in (1, 2, 3):
        assert (await lab.run(session_id="s")).output == str(list(range(12 * turns)))
        assert 100_000 < await checkpoint_bytes(lab) < 200_000


async def test_pruning_spares_a_subgraph_that_is_under_way(lab):
    source = """
        def first(state): note("first")
        def pay(state): return said(refund.invoke({"order": 1}))

        steps = [(f"step{n}", lambda state: None) for n in range(9)]
        inner = line(first, pay).compile(interrupt_after=["pay"])
        graph = StateGraph(MessagesState).add_sequence([*steps, ("sub", inner)]).add_edge(START, "step0")
    """
    await lab.serve(*crew(source, gate("refund")))
    turn = await lab.send()
    await approve_next(lab, turn)
    await approve_next(lab, turn)
    assert (await turn.result()).output == "refunded 10 of 1"
    assert noted(lab) == ["first", "refund"]


def is_on_checkpoints(command):
    """A script names its hash first. Those that take all of a session's keys name another."""
    key = command[3] if command[0] == "EVALSHA" else command[1]
    return str(key).endswith((":graph", ":graph:index"))


async def test_a_superstep_reads_its_state_once_and_writes_its_node_and_its_checkpoint(lab, monkeypatch):
    requests, send = [], Connection.as_stored

    async def counted(connection, *command):
        if is_on_checkpoints(command):
            requests.append(command[0])
        return await send(connection, *command)

    source = """
        def add(state): return said(len(state["messages"]))

        graph = line(add)
        graph.add_conditional_edges("add", lambda state: "add" if len(state["messages"]) < 6 else END)
    """
    await lab.serve(*crew(source))
    monkeypatch.setattr(Connection, "as_stored", counted)
    assert (await lab.run()).output == "5"
    taking_input, supersteps, tidying = 3, 5, 2
    assert len(requests) == taking_input + 3 * supersteps + tidying
