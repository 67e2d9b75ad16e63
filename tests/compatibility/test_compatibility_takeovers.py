"""What an earlier release's workers leave in Redis about the steps that they are running."""

import json

import pytest

from steadycrew.core.wire import facts
from steadycrew.errors import TurnCancelledError
from steadycrew.store import Store, keys
from steadycrew.store.crew.pulses import Pulse
from steadycrew.store.turn.leases import Lease
from tests.compatibility.dump import restore
from tests.compatibility.record import HERE
from tests.compatibility.record_takeovers import CREW_NAME

STEP = "1-a/1"


@pytest.mark.parametrize("file", sorted(HERE.glob("*/in-flight.json")), ids=lambda file: file.parent.name)
async def test_pulses_setbacks_and_stops_are_understood(lab, file):
    await restore(lab.redis, json.loads(file.read_text()))
    store = await Store.connect(lab.addresses["redis"], outage_timeout=5)
    try:
        pulse = Pulse(store.connection, CREW_NAME, "later")
        await pulse.beat([], [])
        assert [one.turn_id for one in await pulse.beat([], [])] == ["running"]

        setback = await store.turn("failed").journal.recall(facts.setback(STEP, 0))
        assert setback.error.type == "AgentError" and "no good" in setback.error.message

        await lab.redis.hset(keys.turn("cancelled") + "head", "status", "running")  # As before its commit.
        with pytest.raises(TurnCancelledError):
            await Lease("cancelled", STEP).take(store.connection, [])
    finally:
        await store.close()
