"""How a reader of `events()` learns that its turn has ended."""

import asyncio
import threading

import pytest

from steadycrew.client import handle
from steadycrew.errors import ModelError
from steadycrew.store.streams import readers
from tests.support.desk import DESK, TOOLS
from tests.support.provider import call, fail, say


async def test_a_worker_wakes_its_readers_for_text_and_for_the_end(lab, provider, monkeypatch):
    monkeypatch.setattr(readers, "_POLLS_PER_TICK", 0)
    monkeypatch.setattr(handle, "_CHECK_SECONDS", 600)
    monkeypatch.setattr(handle, "_CHECK_SECONDS_BEFORE_EVENTS", 600)
    await lab.serve("agents: {solo: {}}")
    provider.queue(say("one two", hold=(hold := threading.Event()), hold_after=2))
    seen = []
    async for event in (await lab.send()).events():
        seen.append(event)
        if event.type == "text":
            hold.set()
    assert "".join(event.text for event in seen if event.type == "text") == "one two"
    assert seen[-1].status == "completed"


async def test_all_readers_of_a_terminated_turn_get_done(lab, provider, monkeypatch):
    monkeypatch.setattr(handle, "_CHECK_SECONDS", 0.2)
    await lab.serve("agents: {solo: {}}")
    provider.queue(say("one two", hold=(hold := threading.Event())))
    turn = await lab.send()
    reading = asyncio.gather(*(lab.events(turn, "done") for _ in range(50)))
    await anext(turn.events())
    await lab.temporal.get_workflow_handle(turn.turn_id).terminate()
    assert [done.status for (done,) in await reading] == ["cancelled"] * 50
    hold.set()


async def test_a_reader_that_is_behind_when_its_turn_is_retried_reads_on_to_done(lab, provider, monkeypatch):
    monkeypatch.setattr(readers, "PAGE", 1)
    await lab.serve(DESK, TOOLS)
    provider.queue(call("lookup", order=1), fail(401), say("Done"))
    turn = await lab.send()
    with pytest.raises(ModelError):
        await turn.result()
    await lab.stop()
    events = turn.events()
    await anext(events)
    await lab.client.retry(turn.turn_id)

    async def read_on():
        return [event async for event in events]

    reading = asyncio.create_task(read_on())
    await lab.serve(DESK, TOOLS)
    assert (await reading)[-1].status == "completed"
