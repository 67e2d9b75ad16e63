"""What earlier releases stored, in clear or encrypted, opens under a key."""

import json

import pytest
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer

from steadycrew.core.keyring import Keyring
from steadycrew.turns.codec import with_encryption
from steadycrew.workflows import TurnWorkflow
from tests.compatibility.dump import holds, restore
from tests.compatibility.record import HERE, OWNER
from tests.encryption.every_feature import read_everything
from tests.encryption.keyed import NEW, id_of, keys_in_redis, use_keys


async def test_the_first_releases_data_opens_under_a_key_and_after_a_rotation(lab):
    read = json.loads((HERE / "v1" / "as-read.json").read_text())
    lab.name, lab.folder = "compatibility", HERE / "crew"
    await restore(lab.redis, json.loads((HERE / "v1" / "redis.json").read_text()))
    client = await use_keys(lab, NEW)

    async def check_opens_whole():
        for name, turn in read["turns"].items():
            assert holds((await client.turn(name).state()).model_dump(mode="json"), turn), name
            assert (await lab.events(client.turn(name)))[-1].status == turn["status"]
        assert holds((await client.session(lab.name, **OWNER)).model_dump(mode="json"), read["session"])
        assert holds((await client.audit(lab.name)).model_dump(mode="json"), read["audit"])

    await check_opens_whole()
    assert "French" in str(await lab.redis_contents())
    assert (await client.rotate_keys()).unreadable == []
    assert "French" not in str(await lab.redis_contents())
    await check_opens_whole()

    await lab.serve(scripted=True)
    counting = await lab.send("count", **OWNER)
    await client.approve((await lab.approval(counting)).id, value=2)
    counted = await counting.result()
    assert (counted.output, counted.slots) == ("The count is 7", {"language": "French"})


@pytest.mark.parametrize("file", sorted(HERE.glob("*/encrypted.json")), ids=lambda file: file.parent.name)
async def test_encrypted_data_opens_whole_and_its_histories_replay(lab, file):
    recorded = json.loads(file.read_text())
    # The recording's Temporal is gone, so the note of its namespace is left out.
    await restore(lab.redis, {key: one for key, one in recorded["redis"].items() if "}:namespace" not in key})
    client = await use_keys(lab, NEW, recorded["key"])
    assert holds(await read_everything(client, "encrypted"), recorded["read"])
    assert len(await client._connections.store.key_use.retired()) == 1
    assert (await client.rotate_keys()).retired == [id_of(recorded["key"])]
    assert await keys_in_redis(lab) == {id_of(NEW)}
    assert holds(await read_everything(await use_keys(lab, NEW), "encrypted"), recorded["read"])

    converter = with_encryption(lab.temporal, Keyring([recorded["key"]]), None).data_converter
    histories = sorted(file.parent.glob("*.encrypted.json"))
    assert histories
    for history in histories:
        parsed = WorkflowHistory.from_json(history.name.partition(".")[0], history.read_text())
        await Replayer(workflows=[TurnWorkflow], data_converter=converter).replay_workflow(parsed)
