"""A background write can still be on its way to Redis when its task is cancelled."""

import asyncio
import contextlib
import threading

import pytest

from steadycrew.activities.calls.renewal import renewing
from steadycrew.errors import ModelUnavailableError
from steadycrew.store.turn.step_journal import StepJournal
from tests.support.provider import say

STREAMER = """
import asyncio
from steadycrew import BaseAgent

class Streamer(BaseAgent):
    async def process(self, state, config=None):
        raise NotImplementedError

    async def astream_process(self, state, config=None):
        yield {"chunk_type": "token", "delta": "Paid"}, None
        await asyncio.sleep(0.05)
"""


async def test_a_failure_counts_even_if_its_started_mark_arrives_after_it(lab, provider, monkeypatch):
    mark, held, delivered = StepJournal.mark, [], []
    may_end = [threading.Event() for _ in range(3)]

    async def started_arrives_last(journal, call, marks):
        if marks.started:
            held.append(marks)
            may_end[len(delivered)].set()
            return
        await mark(journal, call, marks)
        while held:
            delivered.append(held.pop())
            await mark(journal, call, delivered[-1])

    monkeypatch.setattr(StepJournal, "mark", started_arrives_last)
    await lab.serve("agents: {a: {}}")
    provider.queue(*(say("The dose is 1", finish="abort", hold=event, hold_after=1) for event in may_end))
    turn = await lab.send()
    with pytest.raises(ModelUnavailableError, match="failed 3 times"):
        await turn.result()
    assert len(provider.requests) == len(delivered) == 3
    assert ["abort" in event.reason for event in await lab.events(turn, "retry")] == [True, True]


async def test_an_agents_last_text_goes_out_only_once_it_is_marked_as_started(lab, monkeypatch):
    mark, publish, tries, order = StepJournal.mark, StepJournal.publish, [], []

    async def first_never_arrives(journal, call, marks):
        tries.append(call)
        if len(tries) == 1:
            await asyncio.Event().wait()
        await mark(journal, call, marks)
        order.append("started" if marks.started else "ended")

    async def noted(journal, emissions):
        order.extend(one.event.text for one in emissions if one.event.type == "text")
        await publish(journal, emissions)

    monkeypatch.setattr(StepJournal, "mark", first_never_arrives)
    monkeypatch.setattr(StepJournal, "publish", noted)
    await lab.serve("agents: {a: {type: custom, handler: 'desk:Streamer'}}", {"desk.py": STREAMER})
    assert (await lab.run()).output == "Paid"
    assert order == ["started", "Paid"]


async def test_a_permit_is_not_renewed_after_its_block_has_ended():
    began, order = asyncio.Event(), []

    async def renew():
        began.set()
        with contextlib.suppress(asyncio.CancelledError):  # As redis-py does, before Python 3.12.
            await asyncio.Event().wait()
        await asyncio.sleep(0.01)
        order.append("renewed")
        raise asyncio.CancelledError

    async with renewing(renew, 0.01):
        await began.wait()
    order.append("released")
    assert order == ["renewed", "released"]
