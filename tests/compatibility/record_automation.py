"""Record schedules and a notification: python -m tests.compatibility.record_automation NAME

automation.json                 the crew's data in Redis, its schedules in Temporal, and a notification
notification.history.json       that notification's workflow
"""

import asyncio
import json
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

from google.protobuf.json_format import MessageToDict

from steadycrew import local_servers
from tests.compatibility import dump
from tests.compatibility.record import HERE, without_machine
from tests.compatibility.record_waiting import save
from tests.support.lab import Lab, eventually
from tests.support.receiver import SECRET, Receiver

NAME = "automation"
CREW = """
name: automation
model: scripted
agents: {clerk: {}}
schedules:
  yearly: {cron: "0 7 1 1 *", timezone: Europe/Paris, message: From the file, tenant_id: acme}
notify: [{url: "${HOOK_URL}", secret_env: HOOK_SECRET}]
"""
FILES = {"script.yaml": "clerk: [{when: (.+), say: '\\1'}]"}


async def record(lab, folder, receiver):
    await lab.serve(CREW, FILES, scripted=True)
    await lab.client.schedule(NAME, "own", "From the client", cron="@yearly", user_id="u", context={"a": 1})
    await lab.client.pause_schedule(NAME, "yearly")
    await (await lab.client.send(NAME, "Hello", turn_id="told", user_id="u")).result()
    ((_, name, posted),) = await eventually(lambda: receiver.attempts)
    notification = lab.temporal.get_workflow_handle(name)
    await notification.result()
    history = await notification.fetch_history()
    (folder / "notification.history.json").write_text(without_machine(history.to_json()) + "\n")
    await lab.stop()
    listed = (await lab.client.schedules(NAME)).items
    described = {one.id: await lab.temporal.get_schedule_handle(one.id).describe() for one in listed}
    recorded = {
        "redis": await dump.dump(lab.redis),
        "schedules": {name: MessageToDict(one.raw_description.schedule) for name, one in described.items()},
        "listed": [one.model_dump(mode="json", exclude={"next_runs"}) for one in listed],
        "notification": json.loads(
            history.events[0].workflow_execution_started_event_attributes.input.payloads[0].data
        ),
        "posted": posted,
    }
    save(folder / "automation.json", recorded)


async def main(folder):
    folder.mkdir(exist_ok=True)
    receiver = Receiver()
    os.environ.update(HOOK_URL=receiver.url, HOOK_SECRET=SECRET)
    with tempfile.TemporaryDirectory() as home, mock.patch("socket.gethostname", lambda: "recorder"):
        async with (
            receiver.listening(),
            local_servers(home) as servers,
            Lab(servers.temporal_address, servers.redis_url, mock.Mock(), Path(home)) as lab,
        ):
            await record(lab, folder, receiver)


if __name__ == "__main__":
    asyncio.run(main(HERE / sys.argv[1]))
