"""A worker takes what it can serve, and the rest waits in Temporal."""

import asyncio
import contextlib
from collections import Counter
from types import SimpleNamespace

import pytest
from temporalio.api.enums.v1 import TimeoutType

from steadycrew.activities.capacity import Capacity
from steadycrew.errors import UsageError
from steadycrew.worker.admission import _WorkflowTaskSlots
from tests.support.lab import eventually
from tests.support.provider import call, say

CREW = "agents: {a: {tools: [shop:work]}}"
FILES = {
    "shop.py": '''
    import asyncio
    from ledger import is_open, note
    from steadycrew import tool_context

    async def work():
        """Work."""
        note("began", tenant=tool_context().tenant_id, worker=tool_context().resources)
        while not is_open("done"):
            await asyncio.sleep(0.02)
        await asyncio.sleep(0.05)
    '''
}


def call_once(request):
    return say("Done") if request.messages[-1]["role"] == "tool" else call("work")


async def queued(lab, turns):
    """How many of the turns have a step that waits in the task queue."""
    described = await asyncio.gather(
        *(lab.temporal.get_workflow_handle(one.turn_id).describe() for one in turns)
    )
    pending = [activity for one in described for activity in one.raw_description.pending_activities]
    return sum(not activity.last_worker_identity for activity in pending)


async def until_queued(lab, turns, count):
    """At least. A quick start that has got a place runs on while the activity to take it over is queued."""

    async def is_so():
        return await queued(lab, turns) >= count

    await eventually(is_so)


async def test_a_worker_whose_loop_lags_takes_only_a_few_steps(lab, provider, monkeypatch):
    lag = [1.0]

    async def measure(capacity):
        while True:
            capacity.lag = lag[0]
            await asyncio.sleep(0.01)

    monkeypatch.setattr(Capacity, "_measure", measure)
    monkeypatch.setattr("steadycrew.activities.capacity._FEW_STEPS", 3)
    provider.respond = call_once
    await lab.serve(CREW, FILES)
    turns = [await lab.send()]
    await eventually(lambda: lab.ledger("began"))
    turns += [await lab.send() for _ in range(6)]

    await until_queued(lab, turns, 4)
    assert len(lab.ledger("began")) <= 3
    lag[0] = 0.0
    await eventually(lambda: len(lab.ledger("began")) == 7)
    lab.open_gate("done")
    assert {(await turn.result()).output for turn in turns} == {"Done"}


@pytest.mark.parametrize(
    ("lag", "is_sticky", "cached", "has_local_steps", "own", "other"),
    [
        (0, False, 1000, False, 24, 1),
        (1, False, 1000, False, 8, 16),
        (0, True, 1000, False, 24, 1),
        (1, True, 1000, False, 24, 1),
        (0, False, 2, False, 1, 1),
        (0, True, 10, False, 9, 1),
        (0, False, 1000, True, 99, 1),
    ],
)
def test_polls_of_one_kind_take_a_limited_number_of_turns_and_leave_room_for_the_other(
    lag, is_sticky, cached, has_local_steps, own, other
):
    slots = _WorkflowTaskSlots(SimpleNamespace(lag=lag), cached, has_local_steps=has_local_steps)

    def given(kind):
        return sum(bool(slots.try_reserve_slot(SimpleNamespace(is_sticky=kind))) for _ in range(200))

    assert (given(is_sticky), given(not is_sticky)) == (own, other)


async def test_a_second_worker_takes_what_the_first_has_no_room_for(lab, provider):
    provider.respond = call_once
    lab.write(CREW, FILES)

    async def serve(name):
        await lab.serve(worker={"max_concurrent_steps": 3, "lifespan": lambda: contextlib.nullcontext(name)})

    await serve("first")
    turns = [await lab.send() for _ in range(6)]
    await eventually(lambda: len(lab.ledger("began")) == 3)
    await serve("second")
    await eventually(lambda: len(lab.ledger("began")) == 6)
    assert Counter(entry["worker"] for entry in lab.ledger("began")) == {"first": 3, "second": 3}
    lab.open_gate("done")
    assert {(await turn.result()).output for turn in turns} == {"Done"}


async def test_a_tenant_does_not_wait_for_anothers_backlog(lab, provider):
    provider.respond = call_once
    await lab.serve(CREW, FILES, worker={"max_concurrent_steps": 1})
    turns = [await lab.send(tenant_id="big")]
    await eventually(lambda: lab.ledger("began"))
    turns += [await lab.send(tenant_id=tenant) for tenant in [*["big"] * 19, "small" * 40]]
    await until_queued(lab, turns[1:], 20)

    lab.open_gate("done")
    await asyncio.gather(*(turn.result() for turn in turns))
    assert [entry["tenant"] for entry in lab.ledger("began")].index("small" * 40) < 10


async def test_turns_that_overlap_are_not_evicted_midway_by_a_worker_with_no_cache(lab, provider):
    provider.respond = call_once
    await lab.serve(CREW, FILES, worker={"max_cached_turns": 0})
    turns = [await lab.send() for _ in range(6)]
    await eventually(lambda: len(lab.ledger("began")) == 6)
    lab.open_gate("done")
    assert {(await turn.result()).output for turn in turns} == {"Done"}

    events = [event for turn in turns for run in await lab.histories(turn) for event in run.events]
    timeouts = {event.workflow_task_timed_out_event_attributes.timeout_type for event in events}
    assert TimeoutType.TIMEOUT_TYPE_START_TO_CLOSE not in timeouts


@pytest.mark.parametrize(
    "option", [{"max_concurrent_steps": 0}, {"max_cached_turns": -1}, {"drain_seconds": float("inf")}]
)
async def test_a_number_that_is_out_of_range_is_refused_by_its_flag(lab, option):
    with pytest.raises(UsageError, match=f"--{min(option).replace('_', '-')}"):
        await lab.serve("agents: {a: {}}", worker=option)
