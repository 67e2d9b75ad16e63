"""`events(follow=False)`: the events so far, with no wait for more."""

import threading

import pytest

from steadycrew import Event
from steadycrew.errors import AccessError, NotFoundError, UsageError
from steadycrew.store.turn.events import Emission
from tests.support.provider import say


async def so_far(turn, after=None):
    return [event async for event in turn.events(after, follow=False)]


async def test_the_events_so_far_come_without_waiting_for_the_end(lab, provider):
    await lab.serve("agents: {solo: {}}")
    provider.queue(say("one two", hold=(hold := threading.Event()), hold_after=1))
    turn = await lab.send(user_id="ann")
    first = await anext(turn.events())
    many = [Emission(f"note-{number}", Event(type="custom", data={"n": number})) for number in range(1100)]
    await lab.client._connections.store.turn(turn.turn_id).events.publish(many)

    early = await so_far(turn)
    assert early[0] == first and "done" not in {event.type for event in early}
    assert [event.data["n"] for event in early if event.type == "custom"] == list(range(1100))

    hold.set()
    everything = await lab.events(turn)
    assert await so_far(turn) == everything
    assert await so_far(turn, early[-1].id) == everything[len(early) :]
    assert await so_far(turn, everything[-1].id) == []
    with pytest.raises(UsageError, match="is no event id"):
        await so_far(turn, "latest")
    with pytest.raises(NotFoundError):
        await so_far(lab.client.turn("no-such-turn"))
    with pytest.raises(AccessError):
        await so_far(lab.client.turn(turn.turn_id, user_id="bob"))
