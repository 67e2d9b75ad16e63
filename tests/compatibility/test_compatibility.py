import json

import pytest
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer

from steadycrew import load_crew, local_servers
from steadycrew.errors import NotFoundError, TurnConflictError
from steadycrew.workflows import TurnWorkflow
from steadycrew.workflows.notify import NotifyWorkflow
from tests.compatibility.dump import holds, restore
from tests.compatibility.record import HERE, OWNER
from tests.compatibility.surface import surface
from tests.support.lab import Lab


def test_the_public_api_is_the_pinned_one():
    pinned, now = set((HERE / "public-api.txt").read_text().splitlines()), set(surface())
    assert not pinned - now, "Programs rely on these."
    assert not now - pinned, "These would be public for good. If that is meant, add them to public-api.txt."


@pytest.mark.parametrize(
    "file", sorted(HERE.glob("*/*.history.json")), ids=lambda file: f"{file.parent.name}/{file.name}"
)
async def test_a_recorded_history_replays(file):
    history = WorkflowHistory.from_json(file.name.partition(".")[0], file.read_text())
    assert (
        await Replayer(workflows=[TurnWorkflow, NotifyWorkflow]).replay_workflow(history)
    ).replay_failure is None


def test_the_crew_keeps_its_version():
    """Or else an upgrade alone would make a new version of a crew that nobody has changed."""
    turns = json.loads((HERE / "v1" / "as-read.json").read_text())["turns"]
    assert load_crew(HERE / "crew", scripted=True).version == turns["edited"]["crew_version"]


async def check_forks(client, read):
    """An earlier release's turn is forked from its start, or refused with the reason."""
    refusals = {"graph": 'the state that the graph of "counter" began with'} if "requests" not in read else {}
    for name in ["edited", "rejected", "map", "graph", *(name for name in read["turns"] if "fork" in name)]:
        if name in refusals:
            with pytest.raises(TurnConflictError, match=refusals[name]):
                await client.fork(name)
            continue
        fork, turn = await (await client.fork(name)).result(), read["turns"][name]
        assert (fork.output, fork.slots, fork.withheld) == (turn["output"], turn["slots"], []), name
        assert fork.usage.tool_calls == 0
    if "requests" not in read:
        with pytest.raises(TurnConflictError, match="Fork it from its start"):
            await client.fork("edited", at="last")
        with pytest.raises(NotFoundError, match="kept no requests"):
            await client.request("edited", "last")


@pytest.mark.parametrize(
    "folder", sorted(file.parent for file in HERE.glob("*/redis.json")), ids=lambda folder: folder.name
)
async def test_stored_data_opens_whole_and_goes_on(folder, tmp_path):
    read = json.loads((folder / "as-read.json").read_text())
    async with (
        local_servers(tmp_path) as servers,
        Lab(servers.temporal_address, servers.redis_url, None, tmp_path) as lab,
    ):
        lab.name, lab.folder, client = "compatibility", HERE / "crew", lab.client
        await restore(lab.redis, json.loads((folder / "redis.json").read_text()))
        for name, turn in read["turns"].items():
            assert holds((await client.turn(name).state()).model_dump(mode="json"), turn), name
            assert (await lab.events(client.turn(name)))[-1].status == turn["status"]
        assert holds((await client.session(lab.name, **OWNER)).model_dump(mode="json"), read["session"])
        assert holds((await client.audit(lab.name)).model_dump(mode="json"), read["audit"])
        assert holds(
            (await client.budget(lab.name, read["budget"]["period"])).model_dump(mode="json"), read["budget"]
        )

        for sent in read.get("requests", ()):
            assert holds((await client.request(sent["turn_id"], sent["step"])).model_dump(mode="json"), sent)

        await lab.serve(scripted=True)
        await check_forks(client, read)
        retried = await (await client.retry("failed")).result()
        assert (retried.output, retried.usage.model_calls) == ("mended", 2)
        counting = await lab.send("count", **OWNER)
        await client.approve((await lab.approval(counting)).id, value=2)
        counted = await counting.result()
        assert (counted.output, counted.slots) == ("The count is 7", {"language": "French"})
