"""Today's types write the JSON that earlier releases wrote, so workers of both can share a turn."""

import base64
import json

import pytest

from steadycrew.core.wire.activities import BY_NAME
from steadycrew.core.wire.plan import Outline
from steadycrew.core.wire.records import parse_record
from steadycrew.core.wire.stored import Marks
from steadycrew.workflows.interpreter.state import State
from tests.compatibility.record import HERE

FOLDERS = pytest.mark.parametrize(
    "folder", sorted(file.parent for file in HERE.glob("*/redis.json")), ids=lambda folder: folder.name
)


def hashes(folder, suffix):
    dumped = json.loads((folder / "redis.json").read_text())
    return [item for key, (_, fields) in dumped.items() if key.endswith(suffix) for item in fields.items()]


def without_blanks(record):
    """Earlier code wrote some empty values in `extra`. It reads an absent one in the same way."""
    extra = {key: value for key, value in record.get("extra", {}).items() if value not in (None, [], {})}
    return {**record, "extra": extra, "result": record.get("result", {})}


def decoded(payloads):
    return [json.loads(base64.b64decode(payload["data"])) for payload in payloads["payloads"]]


@FOLDERS
def test_records_and_marks_are_written_as_they_were_read(folder):
    records = hashes(folder, ":journal")
    assert records
    for step, text in records:
        assert without_blanks(parse_record(text).wire()) == without_blanks(json.loads(text)), step
    for name, text in hashes(folder, ":marks"):
        assert not name.startswith("call:") or Marks.model_validate_json(text).wire() == json.loads(text)


@FOLDERS
def test_steps_results_and_carried_state_are_written_as_they_were_read(folder):
    checked = 0
    for file in folder.glob("*.history.json"):
        activities = {}
        for event in json.loads(file.read_text())["events"]:
            if scheduled := event.get("activityTaskScheduledEventAttributes"):
                activity = activities[event["eventId"]] = BY_NAME[scheduled["activityType"]["name"]]
                (step,) = decoded(scheduled["input"])
                assert activity.step.model_validate(step).wire() == step
            elif completed := event.get("activityTaskCompletedEventAttributes"):
                (result,) = decoded(completed["result"])
                assert activities[completed["scheduledEventId"]].parse_result(result).wire() == result
                checked += 1
            elif continued := event.get("workflowExecutionContinuedAsNewEventAttributes"):
                _, carried = decoded(continued["input"])
                assert State.unpacked(carried["state"]).wire() == carried["state"]
                assert Outline.model_validate(carried["outline"]).wire() == carried["outline"]
    assert checked
