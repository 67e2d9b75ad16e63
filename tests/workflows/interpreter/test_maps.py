"""Maps: order, concurrency, errors, nesting, and width."""

import asyncio
from collections import Counter

import pytest

from steadycrew.errors import AgentError, LimitError
from tests.support.docs import example
from tests.support.lab import eventually
from tests.support.pipelines import code, on_mock, pipeline, runs
from tests.support.provider import calls, fail

MAP = "{from: start, to: a, map: true}"
FUNCTIONS = code("""
    running = 0

    async def double(state):
        "Items from turn_input's `hold_from` on wait for the gate."
        global running
        item, running = state["input"], running + 1
        note("began", item=item, running=running)
        try:
            while item >= state["turn_input"].get("hold_from", 10**9) and not is_open("gate"):
                await asyncio.sleep(0.02)
        finally:
            running -= 1
        if item == state["turn_input"].get("bad") and not is_open("gate"):
            raise ValueError("no good")
        return 2 * item

    def total(state):
        return sum(state["input"])

    def add(total, value):
        return total + value

    def is_big(message, stats):
        return message.content > 2
""")


def began(lab):
    return Counter(entry["item"] for entry in lab.ledger("began"))


async def test_items_run_a_set_number_at_a_time_and_keep_their_order(lab):
    await lab.serve(pipeline(MAP, "{id: a, concurrency: 3}", a="double"), FUNCTIONS)
    turn = await lab.send("Go", input={"items": [100, 1, 101, 2, 3, 102, 4], "hold_from": 100})
    await eventually(lambda: 102 in began(lab))
    assert 4 not in began(lab)
    lab.open_gate("gate")
    assert (await turn.result()).data == [200, 2, 202, 4, 6, 204, 8]
    assert max(entry["running"] for entry in lab.ledger("began")) == 3


@pytest.mark.parametrize(
    ("edges", "items", "expected"),
    [
        ("{from: a, to: b}, {from: b, to: c, join: true}", [1, 2], 12),
        ("{from: a, to: b}, {from: b, to: c, join: true}", [], 0),
        ("{from: a, to: b}, {from: [a, b], to: c}", [1, 2], [6, 12]),
        ("{from: a, to: b}, {from: a, to: c, join: true}", [1, 2], 6),
        (
            "{from: a, to: b}, {from: b, to: c, join: true, "
            "condition: {type: callable, predicate: steps.is_big}}",
            [0.5, 1, 2],
            12,
        ),
        (
            "{from: a, to: b, join: true, map: true}, {from: b, to: c, join: true}",
            [1, 2],
            12,
        ),
    ],
    ids=["two steps", "no items", "a join within an item", "a side branch", "a filter", "a map after a map"],
)
async def test_what_lies_between_map_and_join_runs_for_each_item(lab, edges, items, expected):
    await lab.serve(pipeline(f"{MAP}, {edges}", a="double", b="double", c="total"), FUNCTIONS)
    assert (await lab.run("Go", input={"items": items})).data == expected


async def test_after_a_map_its_step_stands_for_the_whole_list(lab):
    steps = "{id: a}, {id: b}, {id: c, prompt_template: '{{ steps.a | last }} of {{ input }}'}"
    edges = f"{MAP}, {{from: a, to: b, join: true}}, {{from: b, to: c}}"
    await lab.serve(pipeline(edges, steps, a="double", b="total", c="same"), FUNCTIONS)
    assert (await lab.run("Go", input={"items": [1, 2]})).output == "4 of 6"


async def test_a_reducer_folds_the_items(lab):
    joins = "{id: sum, inputs: [a], reducer: steps.add, initial: 100}"
    await lab.serve(pipeline(MAP, joins=joins, a="double"), FUNCTIONS)
    assert (await lab.run("Go", input={"items": [1, 2, 3]})).data == 112
    assert (await lab.run("Go", input={"items": []})).data == 100


async def test_maps_nest_and_the_step_limit_is_for_each_item(lab):
    edges = f"{MAP}, {{from: a, to: b, map: true}}, {{from: b, to: c, join: true}}"
    await lab.serve(
        pipeline(edges, rest="limits: {max_steps: 2}", a="same", b="double", c="total"), FUNCTIONS
    )
    assert (await lab.run("Go", input={"rows": [[1, 2, 3], [], [4]]})).data == [12, 0, 8]


async def test_a_failed_item_fails_the_turn_and_retry_redoes_no_other(lab):
    await lab.serve(pipeline(MAP, "{id: a, concurrency: 2}", a="double"), FUNCTIONS)
    turn = await lab.send("Go", input={"items": list(range(8)), "bad": 4})
    with pytest.raises(AgentError, match="no good"):
        await turn.result()
    lab.open_gate("gate")
    assert (await (await lab.client.retry(turn.turn_id)).result()).data == list(range(0, 16, 2))
    assert began(lab) == Counter([*range(8), 4])


async def test_the_manuals_map_collects_errors_in_their_places(lab, provider):
    await lab.serve(example("pipelines.md", "map"), **on_mock(lab))
    provider.respond = lambda request: (
        fail(400) if request.last == "?" else f'{{"stars": {len(request.last)}}}'
    )
    good, bad, best = (await lab.run("Rate", input={"reviews": ["Good", "?", "Great"]})).data
    assert (good, best) == ({"data": {"stars": 4}, "error": None}, {"data": {"stars": 5}, "error": None})
    assert (bad["data"], bad["error"]["type"]) == (None, "ModelError")


async def test_an_item_that_overruns_is_collected_as_an_error(lab):
    await lab.serve(pipeline(MAP, "{id: a, on_error: collect, member_timeout: 0.5}", a="double"), FUNCTIONS)
    (result,) = (await lab.run("Go", input={"items": [1], "hold_from": 1})).data
    assert result["error"]["type"] == "TurnTimeoutError"


async def test_an_inner_failure_is_the_outer_items_error(lab):
    edges = f"{MAP}, {{from: a, to: b, map: true}}"
    await lab.serve(pipeline(edges, "{id: a, on_error: collect}, {id: b}", a="same", b="double"), FUNCTIONS)
    results = (await lab.run("Go", input={"rows": [[1, 2], [3, 4], "text"], "bad": 3})).data
    assert [result["data"] for result in results] == [[2, 4], None, None]
    assert "needs a list" in results[2]["error"]["message"]


async def test_a_map_refuses_what_is_no_list_or_too_long(lab):
    await lab.serve(pipeline(MAP, a="same"), FUNCTIONS)
    assert (await lab.run('["p", "q"]')).data == ["p", "q"]
    with pytest.raises(AgentError, match='map into "a" needs a list'):
        await lab.run("p, q")
    with pytest.raises(LimitError, match="10,001 items"):
        await lab.run(str([0] * 10_001))
    assert sorted(runs(lab, "a")) == ["p", "q"]


async def progress_reaches(turn, finished):
    async for event in turn.events():
        if event.type == "progress" and event.finished >= finished:
            return event
    raise AssertionError("the turn ended first")


async def test_progress_is_seen_while_the_last_items_run(lab):
    await lab.serve(pipeline(MAP, a="double"), FUNCTIONS)
    turn = await lab.send("Go", input={"items": [1, 2, 3], "hold_from": 3})
    event = await asyncio.wait_for(progress_reaches(turn, 2), 30)
    assert (event.name, event.finished, event.total) == ("a", 2, 3)
    lab.open_gate("gate")
    await turn.result()


async def assert_history_is_bounded(lab, turn):
    histories = await lab.histories(turn)
    sizes = [[event.ByteSize() for event in history.events] for history in histories]
    events, total, largest = max(map(len, sizes)), max(map(sum, sizes)), max(map(max, sizes))
    print(f"{len(histories)} runs; at most {events} events, {total} bytes, and {largest} bytes in an event")
    # The sizes at which Temporal begins to warn.
    assert events < 10_240 and total < 10 * 2**20 and largest < 512 * 2**10
    assert len(histories) > 1


@pytest.mark.parametrize(
    ("width", "limits"),
    [
        (60, "{max_history_events: 100}"),
        pytest.param(2000, "{}", marks=[pytest.mark.long, pytest.mark.timeout(900)]),
    ],
)
async def test_a_wide_map_survives_a_killed_worker_and_redoes_no_finished_item(lab, width, limits):
    lab.write(pipeline(MAP, "{id: a, concurrency: 20}", rest=f"limits: {limits}", a="double"), FUNCTIONS)
    worker, half = await lab.spawn(), width // 2
    turn = await lab.send("Go", input={"items": list(range(width)), "hold_from": half})

    # Every item before the held ones is done once no call but theirs is under way.
    async def only_held_items_run():
        pending = (await lab.temporal.get_workflow_handle(turn.turn_id).describe()).raw_description
        held = [item for item in began(lab) if item >= half]
        return held and len(pending.pending_activities) == len(held)

    await eventually(only_held_items_run, 600)
    await lab.kill(worker)
    lab.open_gate("gate")
    await lab.serve()
    assert (await turn.result()).data == list(range(0, 2 * width, 2))
    redone = {item for item, times in began(lab).items() if times > 1}
    assert redone and redone <= set(range(half, half + 20))
    assert max(entry["running"] for entry in lab.ledger("began")) <= 20
    await assert_history_is_bounded(lab, turn)


@pytest.mark.long
@pytest.mark.timeout(1800)
async def test_the_widest_map_fits_temporals_limits(lab):
    await lab.serve(pipeline(MAP, "{id: a, concurrency: 40}", a="same"), FUNCTIONS)
    turn = await lab.send(str(list(range(10_000))))
    assert (await turn.result()).data == list(range(10_000))
    await assert_history_is_bounded(lab, turn)


async def test_a_wide_map_of_large_items_stays_within_what_temporal_takes_at_once(lab, provider):
    await lab.serve("""
        agents: {rate: {}}
        graph:
          steps: [{id: rate, concurrency: 80, prompt_template: "Summarise: {{ input }}"}]
          edges: [{from: start, to: rate, map: true}]
    """)
    provider.respond = lambda request: "fine"
    result = await lab.run("", input=[f"{number} " + "word " * 12_000 for number in range(80)])
    assert result.data == ["fine"] * 80


async def test_many_large_results_of_local_steps_stay_within_it_too(lab, provider):
    tool = "def fetch(page: int):\n    'Fetch.'\n    return 'é' * 10_000"
    crew = (
        "agents: {a: {tools: [tools:fetch]}}\nexecution: {local_steps: true}\nsession: {max_tokens: 1000000}"
    )
    await lab.serve(crew, {"tools.py": tool})
    provider.queue(calls(*(("fetch", {"page": page}) for page in range(90))), "Done")
    assert (await lab.run()).output == "Done"
