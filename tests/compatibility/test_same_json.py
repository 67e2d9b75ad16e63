"""Today's types write the JSON that earlier releases wrote, so workers of both can share a turn."""

import base64
import json

import pytest

from steadycrew.core.wire.activities import BY_NAME
from steadycrew.core.wire.plan import Outline
from steadycrew.core.wire.records import Record, parse_record
from steadycrew.core.wire.results import Postponed, StepResult
from steadycrew.core.wire.stored import Marks
from steadycrew.workflows.interpreter.state import State
from tests.compatibility import stored_fields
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
            elif "result" in (local := event.get("markerRecordedEventAttributes", {}).get("details", {})):
                if activity := BY_NAME.get(decoded(local["data"])[0]["activity_type"]):
                    (result,) = decoded(local["result"])
                    assert activity.parse_result(result).wire() == result
                    checked += 1
            elif continued := event.get("workflowExecutionContinuedAsNewEventAttributes"):
                _, carried = decoded(continued["input"])
                assert State.unpacked(carried["state"]).wire() == carried["state"]
                assert Outline.model_validate(carried["outline"]).wire() == carried["outline"]
    assert checked


@pytest.mark.parametrize("file", sorted(stored_fields.FOLDER.iterdir()), ids=lambda file: file.stem)
def test_every_stored_field_keeps_its_name_and_its_default(file):
    """Classes can be renamed, so each earlier one must be matched by some class of today, field for field."""
    today = stored_fields.stored_fields()
    # These two are now one class for each kind. Between them, those must have all of the fields.
    split = {
        "Result": [fields for kind, fields in today.items() if issubclass(kind, StepResult | Postponed)],
        "Record": [fields for kind, fields in today.items() if issubclass(kind, Record)],
    }
    for name, earlier in json.loads(file.read_text()).items():
        if name in split:
            earlier.pop("kind", None)  # Today it is computed from the class.
            assert [
                one for one in earlier.items() if not any(one in new.items() for new in split[name])
            ] == []
        else:
            assert any(all(one in new.items() for one in earlier.items()) for new in today.values()), name
