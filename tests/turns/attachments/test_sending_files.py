"""Sending attachments: what is stored, what is refused, and how long they last."""

import base64
import json
from unittest import mock

import pytest

from steadycrew import Attachment
from steadycrew.activities.sessions import turn_steps
from steadycrew.client import attachments
from steadycrew.core import limits
from steadycrew.core.attachments.stored import uploads_of
from steadycrew.core.wire.stored import Pin
from steadycrew.errors import (
    AccessError,
    LimitError,
    NotFoundError,
    OldWorkerError,
    ServerError,
    SessionBusyError,
    TurnConflictError,
    UsageError,
)
from steadycrew.turns import queue
from tests.support.desk import results
from tests.support.docs import example
from tests.support.lab import eventually
from tests.support.provider import call
from tests.turns.attachments.filing import CLERK, CODE, CUSTOM, holders, md5, noise

ANN = {"session_id": "s", "user_id": "ann"}


async def test_a_file_is_stored_once_read_by_later_turns_and_deleted_with_its_session(
    lab, provider, tmp_path
):
    await lab.serve(CLERK, CODE)
    data = noise(2_000_000)
    (tmp_path / "invoice.pdf").write_bytes(data)
    provider.queue(call("weigh", name="invoice.pdf"), "Done", "Noted", call("weigh_later"), "Done")
    first = await lab.send("Check it", attachments=[tmp_path / "invoice.pdf"], **ANN)
    await first.result()
    await lab.run("", attachments=[("copy.bin", data), Attachment("empty", b"", "Text/Plain; x=y")], **ANN)
    await lab.run("And now?", **ANN)

    assert (
        "Check it\n\n[Attached file: invoice.pdf]\n(application/pdf, 2,000,000" in provider.requests[0].last
    )
    assert results(provider.requests[1]) == [md5(data)]
    assert json.loads(results(provider.requests[-1])[-1]) == [
        ["invoice.pdf", "application/pdf", len(data), md5(data)],
        ["copy.bin", "application/octet-stream", len(data), md5(data)],
        ["empty", "text/plain", 0, md5(b"")],
    ]
    assert max(len(json.dumps(one.body)) for one in provider.requests) < 5000
    assert len(await lab.history_bytes(first)) < 20_000
    assert len(str(await lab.redis_contents(f"*{first.turn_id}*"))) < 20_000
    assert len(await holders(lab, data)) == 1

    assert (await lab.client.attachment(lab.name, "s", "invoice.pdf", user_id="ann")).data == data
    with pytest.raises(AccessError):
        await lab.client.attachment(lab.name, "s", "invoice.pdf", user_id="bob")
    with pytest.raises(NotFoundError, match="no attachment 'other'"):
        await lab.client.attachment(lab.name, "s", "other")
    await lab.client.delete_session(lab.name, "s")
    assert await holders(lab, data) == []


async def test_a_turn_sees_earlier_files_of_any_name_and_no_later_ones(lab):
    await lab.serve(CUSTOM, CODE)
    await lab.stop()
    sent = [
        [("a.txt", b"1"), ("a.txt", b"2"), ("a.txt", b"2")],
        [("../Größe\n\u200c.txt", b"3")],
        [("a.txt", b"1")],
    ]
    turns = [await lab.send(attachments=files, **ANN) for files in sent]
    listed = await lab.client.attachments(lab.name, "s")
    assert [(await lab.client.attachment(lab.name, "s", one.id)).data for one in listed] == [
        b"1",
        b"2",
        b"3",
        b"1",
    ]
    await lab.serve()
    assert [(await turn.result()).output for turn in turns] == [
        "a.txt=1 a.txt=2",
        "a.txt=1 a.txt=2 .._Größe \u200c.txt=3",
        "a.txt=2 .._Größe \u200c.txt=3 a.txt=1",
    ]
    assert await lab.client.attachments(lab.name, "s") == listed
    assert (await lab.run(session_id="other")).output == "none"


async def test_a_turn_that_an_earlier_worker_opened_leaves_the_sessions_files_listed(lab, monkeypatch):
    await lab.serve(CUSTOM, CODE)
    await lab.run(attachments=[("a.txt", b"1")], **ANN)
    with monkeypatch.context() as earlier:
        earlier.setattr(turn_steps, "Pin", lambda attachments, **fields: Pin(**fields))
        await lab.run(attachments=[Attachment("b.txt", b"2", inline=True)], **ANN)
    assert (await lab.run(**ANN)).output == "a.txt=1 b.txt=2"


@pytest.mark.parametrize(
    "given, error, words",
    [
        ("a.txt", UsageError, "Give a list"),
        (("a.txt", b"x"), UsageError, "one pair"),
        ([b"x"], UsageError, "can't be a bytes"),
        ([("a.txt", "x")], UsageError, "must be bytes"),
        ([("", b"x")], UsageError, "not empty"),
        ([("n" * 256, b"x")], LimitError, "255 characters"),
        (["no/such.pdf"], UsageError, "no such file"),
        (["."], UsageError, "is a folder"),
        ([Attachment("a", b"x", "text\nplain")], UsageError, "must look like"),
        ([Attachment("a.xlsx", b"PK\0", inline=True)], UsageError, "can't be shown"),
        ([(str(n), b"") for n in range(1001)], LimitError, "1,000 attachments"),
    ],
)
def test_a_bad_attachment_is_refused_with_its_reason(given, error, words):
    with pytest.raises(error, match=words):
        uploads_of(given)


async def test_a_refused_send_stores_nothing(lab, monkeypatch):
    await lab.serve(CUSTOM + "session: {on_busy: reject}", CODE)
    await lab.stop()
    kept, refused = noise(100), noise(101)
    own, files = {"turn_id": f"{lab.name}-1", **ANN}, [("b.bin", refused)]
    await lab.send(attachments=[("a.bin", kept)], **own)
    await lab.send(attachments=[("a.bin", kept)], **own)
    for other in (files, [("a.bin", refused)], [("b.bin", kept)], []):
        with pytest.raises(TurnConflictError):
            await lab.send(attachments=other, **own)
    with pytest.raises(SessionBusyError):
        await lab.send(attachments=files, **ANN)
    with pytest.raises(AccessError):
        await lab.send(attachments=files, session_id="s", user_id="bob")
    await lab.temporal.start_workflow("Other", id=f"{lab.name}-2", task_queue="nobody")
    with pytest.raises(TurnConflictError):
        await lab.send(attachments=files, turn_id=f"{lab.name}-2")
    monkeypatch.setattr(limits, "ATTACHMENTS_BYTES", 100)
    with pytest.raises(LimitError, match="b.bin takes the message over"):
        await lab.send(attachments=files)
    monkeypatch.undo()
    await lab.redis.zadd(f"sc1:{{crew:{lab.name}}}:workers", {"old-worker": 2**40})
    with pytest.raises(OldWorkerError, match="stored attachments.*old-worker"):
        await lab.send(attachments=files)
    await lab.send(attachments=[Attachment("a.txt", b"shown", inline=None)])
    assert (len(await holders(lab, kept)), await holders(lab, refused)) == (1, [])


async def test_a_full_session_takes_only_content_that_it_has(lab, monkeypatch):
    await lab.serve(CUSTOM, CODE)
    monkeypatch.setattr(limits, "SESSION_ATTACHMENTS_BYTES", 5)
    await lab.run(attachments=[("a", b"1234")], **ANN)
    with pytest.raises(LimitError, match="Start a new session"):
        await lab.send(attachments=[("b", b"56")], **ANN)
    assert (await lab.run(attachments=[("c", b"1234")], **ANN)).output == "a=1234 c=1234"


@pytest.mark.parametrize("is_given_up", [False, True])
async def test_a_send_that_was_cut_off_is_finished_by_sending_it_again(lab, monkeypatch, is_given_up):
    await lab.serve(CUSTOM, CODE)
    sent = {"attachments": [("a", b"whole")], "turn_id": lab.name}
    outage = mock.patch.object(attachments, "put", side_effect=ServerError("Redis is away."))
    with outage, pytest.raises(ServerError, match="send it again"):
        await lab.send(**sent)
    if is_given_up:
        monkeypatch.setattr(queue, "_TIME_TO_START", 0)
        assert (await lab.client.turn(lab.name).state()).status == "failed"
        monkeypatch.undo()
    turn = await lab.send(**sent)
    if is_given_up:
        await lab.client.retry(lab.name)
    assert (await turn.result()).output == "a=whole"


async def test_files_expire_with_their_session_or_else_their_turn(side_by_side):
    async def with_the_session(lab):
        await lab.serve(CUSTOM + "session: {ttl_seconds: 1}", CODE)
        await lab.run(attachments=[("a", lab.name.encode())], **ANN)
        await expires(lab)

    async def with_the_turn(lab):
        await lab.serve(CUSTOM + "session: {enabled: false}\nlimits: {retention_seconds: 600}", CODE)
        first = await lab.run(attachments=[("a", lab.name.encode())], **ANN)
        assert (first.output, (await lab.run(**ANN)).output) == (f"a={lab.name}", "none")
        assert (await lab.client.attachment(lab.name, "s", "a")).data == lab.name.encode()
        (key,) = await holders(lab, lab.name.encode())
        assert first.turn_id in key and 0 < await lab.redis.ttl(key) <= 600

    async def expires(lab):
        async def is_gone():
            return not await holders(lab, lab.name.encode())

        await eventually(is_gone, 10)

    await side_by_side(with_the_session, with_the_turn)


async def test_no_file_stays_in_a_session_that_the_crews_own_store_knows_as_anothers(lab):
    own = {"own.py": "from steadycrew.testing import InMemorySessionStore\nstore = InMemorySessionStore()"}
    await lab.serve(CUSTOM + "session: {store: own:store}", CODE | own)
    await lab.run(**ANN)
    await lab.redis.delete(*await lab.redis.keys(f"sc1:{{session:{lab.name}:*"))
    with pytest.raises(AccessError):
        await lab.run(attachments=[("a", noise(102))], session_id="s", user_id="bob")
    assert await holders(lab, noise(102)) == []


async def test_the_manuals_example_and_the_command_line(lab, provider, tmp_path):
    await lab.serve(example("attachments.md", "crew"), {"tools.py": example("attachments.md", "tool")})
    file, code = tmp_path / "march.csv", {}
    file.write_text("amount\n1.5\n2\n")
    exec(example("attachments.md", "send"), code)
    provider.queue(*[call("total", name="march.csv"), "Done"] * 3)
    await code["ask"](lab.client, lab.name, str(file))
    for command in (("send", lab.name, "Sum"), ("run", lab.folder)):
        assert (await lab.cli(*command, "--file", file)).code == 0
    assert [results(request) for request in provider.requests[1::2]] == [["3.5"]] * 3
    bodies = json.dumps([request.body for request in provider.requests])
    assert "1.5" not in bodies and base64.b64encode(file.read_bytes()).decode() not in bodies
