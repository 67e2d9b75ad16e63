"""Today's code takes over the schedules and the unsent notifications that a release left."""

import json

import pytest
from google.protobuf.json_format import ParseDict
from temporalio.api.workflowservice.v1 import CreateScheduleRequest

from steadycrew import local_servers
from tests.compatibility.dump import holds, restore
from tests.compatibility.record import HERE
from tests.compatibility.record_automation import CREW, FILES, NAME
from tests.support.lab import Lab
from tests.support.receiver import SECRET, Receiver


@pytest.mark.parametrize("file", sorted(HERE.glob("*/automation.json")), ids=lambda file: file.parent.name)
async def test_schedules_and_notifications_go_on(file, provider, tmp_path, monkeypatch):
    recorded, receiver = json.loads(file.read_text()), Receiver()
    monkeypatch.setenv("HOOK_URL", receiver.url)
    monkeypatch.setenv("HOOK_SECRET", SECRET)
    async with (
        receiver.listening(),
        local_servers(tmp_path) as servers,
        Lab(servers.temporal_address, servers.redis_url, provider, tmp_path) as lab,
    ):
        await restore(lab.redis, recorded["redis"])
        for name, schedule in recorded["schedules"].items():
            request = {"namespace": "default", "schedule_id": name, "request_id": name, "schedule": schedule}
            await lab.temporal.workflow_service.create_schedule(ParseDict(request, CreateScheduleRequest()))
        await lab.serve(CREW, FILES, scripted=True)
        assert holds(
            [one.model_dump(mode="json") for one in (await lab.client.schedules(NAME)).items],
            recorded["listed"],
        )

        queue = f"steadycrew-notify.{NAME}"
        await lab.temporal.execute_workflow(
            "NotifyWorkflow", recorded["notification"], id="again", task_queue=queue
        )
        assert holds(receiver.taken, [recorded["posted"]])
        for one in recorded["listed"]:
            turn_id = (await lab.client.trigger_schedule(NAME, one["name"])).turns[-1]
            assert (await lab.client.turn(turn_id).result()).output == one["message"]
