"""The attachments that a release stored are still read, under the same ids."""

import json

import pytest

from tests.compatibility.attachments.record import FILES, OWNER, first_turn
from tests.compatibility.dump import restore
from tests.compatibility.record import HERE


@pytest.mark.parametrize("file", sorted(HERE.glob("*/attachments.json")), ids=lambda file: file.parent.name)
async def test_stored_attachments_are_read_by_the_client_and_by_a_later_turn(file, lab):
    recorded = json.loads(file.read_text())
    await lab.redis.delete(*recorded["redis"])
    await restore(lab.redis, recorded["redis"])
    assert await first_turn(lab) == recorded["output"]
    for name, data in FILES:
        assert (await lab.client.attachment("filing", "filed", name)).data == data
    later = await lab.client.send("filing", "Again", **OWNER)
    assert (await later.result()).output == recorded["output"]
