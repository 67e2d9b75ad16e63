"""Today's code takes over the Temporal and the Redis in which a release left turns waiting."""

import base64
import importlib
import json
import re
import shutil

import pytest

import steadycrew
from steadycrew import errors, load_crew
from tests.compatibility.dump import holds
from tests.compatibility.record import HERE
from tests.compatibility.waiting import (
    AS_READ,
    CASES,
    CREW_FILES,
    CREWS,
    FINISHED,
    REDIS,
    as_read,
    finish,
    restored,
    serve,
)
from tests.support.lab import LEDGER

RECORDINGS = sorted(file.parent for file in HERE.glob(f"*/{REDIS}"))
# Plans name a verified task's functions by these paths. A graph's recorded exceptions and tool results, and
# its checkpoints, name classes by them.
STORED_PATHS = (HERE / "stored-paths.txt").read_text().split()

EACH = pytest.mark.parametrize("recording", RECORDINGS, ids=lambda folder: folder.name)


def recorded(recording, file):
    return json.loads((recording / file).read_text())


@EACH
async def test_the_stored_data_opens_whole_and_turns_end_as_their_release_would_end_them(recording, tmp_path):
    async with restored(recording, tmp_path) as lab:
        read = await as_read(lab, recorded(recording, AS_READ)["turns"])
        for kind, expected in recorded(recording, AS_READ).items():
            for name, one in expected.items():
                assert holds(read[kind][name], one), (kind, name)

        await serve(lab)
        for name, expected in recorded(recording, FINISHED).items():
            finished = await finish(lab, name, CASES[name])
            for part, value in expected.items():
                assert holds(finished[part], value), (name, part, finished[part], value)


@EACH
def test_the_crews_keep_their_versions(recording, tmp_path, monkeypatch):
    """Or else an upgrade alone would make a new version of a crew that nobody has changed."""
    monkeypatch.setenv("MOCK_PROVIDER_URL", "http://127.0.0.1:1/v1")
    folder = shutil.copytree(CREWS, tmp_path / "crews")
    (folder / "ledger.py").write_text(LEDGER)
    versions = {turn["crew"]: turn["crew_version"] for turn in recorded(recording, AS_READ)["turns"].values()}
    assert {crew: load_crew(folder / CREW_FILES[crew]).version for crew in versions} == versions


def test_each_stored_path_leads_to_its_class_or_function():
    assert stored_paths() <= set(STORED_PATHS), "These are stored too. Add them to stored-paths.txt."
    for path in STORED_PATHS:
        module, name = path.split(":")
        found = getattr(importlib.import_module(module), name)
        assert found is getattr(errors, name, getattr(steadycrew, name, found)), path
        assert found.__module__ == module, f"A worker of that release couldn't read what is stored of {path}."


def stored_paths():
    """The paths into steadycrew that the recordings' Redis holds."""
    text = "".join((recording / REDIS).read_text() for recording in RECORDINGS).replace("\\", "")
    packed = b"".join(map(base64.b64decode, re.findall(r"msgpack:([\w+/=]+)", text))).decode("latin-1")
    of_functions = re.findall(r'"(steadycrew\.[\w.]+):(\w+)"', text)
    of_exceptions = re.findall(r'"module": ?"(steadycrew\.[\w.]+)", ?"name": ?"(\w+)"', text)
    # In msgpack, a byte from A0 to BF starts a short text.
    of_objects = re.findall(r"(steadycrew\.[\w.]+)[\xa0-\xbf](\w+)", packed, re.ASCII)
    assert of_functions and of_exceptions and of_objects
    return {":".join(pair) for pair in (*of_functions, *of_exceptions, *of_objects)}
