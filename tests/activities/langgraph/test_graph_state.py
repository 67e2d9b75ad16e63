"""A graph's checkpoints and store: what lasts, for whom, and how much room it takes."""

import secrets

from langgraph.checkpoint.conformance import checkpointer_test, validate

from steadycrew.activities.langgraph.checkpointer import RedisCheckpointer
from steadycrew.store.connection import Connection
from steadycrew.store.turn.ordered import OrderedHash
from tests.support.graphs import STOCK_AGENT, approve_next, crew, gate, noted
from tests.support.provider import call, say


async def test_the_checkpointer_passes_langgraphs_conformance_suite(servers):
    connection = await Connection.open(servers.redis_url, outage_timeout=10)

    @checkpointer_test(name="RedisCheckpointer")
    async def checkpointer():
        storage = OrderedHash(connection, f"conformance:{{{secrets.token_hex(4)}}}")
        yield RedisCheckpointer(lambda: storage, blocking=None)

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
