"""read_attachment, and attachments in retries, forks and cases."""

import base64
import json

import pytest

from steadycrew.cases.reading import read_cases
from steadycrew.errors import CrewError, GuardrailError, ModelError, TurnConflictError
from tests.evals.evaluating import failures, recorded, write_cases
from tests.support.desk import results
from tests.support.docs import example
from tests.support.provider import call, calls, fail
from tests.turns.attachments.filing import CLERK, CODE, CUSTOM, PNG, holders, md5, noise, pdf

GRAPH = "agents: {clerk: {type: graph, graph: tools:graph}}\n"


def reading(*arguments):
    return calls(*(("read_attachment", one) for one in arguments))


@pytest.mark.parametrize("crew", [CLERK, GRAPH], ids=["llm", "graph"])
async def test_an_agent_gets_each_kind_of_file_in_a_form_that_it_can_use(lab, provider, crew):
    await lab.serve(crew, CODE)
    scan = pdf("")
    files = {"notes.txt": "Größe\r\n".encode("utf-16"), "bill": pdf("Total 12", ""), "scan.pdf": scan}
    files |= {"photo.png": PNG, "sheet.xlsx": b"PK\0\0"}
    provider.queue(reading(*({"name": name} for name in [*files, "other"])), "Done")
    await lab.run(attachments=files.items())
    notes, bill, scanned, _, sheet, other = map(str, results(provider.requests[1]))
    assert notes.endswith("part 1 of 1.]\nGröße\n")
    assert bill.endswith("[Page 1]\nTotal 12\n\n[Page 2]\n(no text)")
    assert "scan" in scanned and "is no text, PDF, image or sound" in sheet and "notes.txt (id " in other
    for data in (scan, PNG):
        assert base64.b64encode(data).decode() in json.dumps(provider.requests[1].body)


async def test_a_long_text_comes_whole_in_parts_that_are_never_cut(lab, provider):
    await lab.serve(CLERK + "limits: {max_tool_result_chars: 500}", CODE)
    text = "".join(f"line {n}\n" for n in range(100)) + "x" * 500
    provider.queue(reading(*({"name": "log", "part": part} for part in range(1, 6))), "Done")
    await lab.run(attachments=[("log", text.encode())])
    *parts, beyond = results(provider.requests[1])
    assert "".join(part.partition("\n")[2] for part in parts) == text
    assert "part 1 of 4. Read on with part=2." in parts[0] and parts[0].endswith("\n")
    assert "Choose from 1 to 4" in beyond


async def test_input_guardrails_check_a_files_name_and_text(lab, provider):
    rules = "guardrails: {input: [{type: pii, action: redact}, {type: banned_words, words: [plutonium]}]}"
    await lab.serve(CLERK + rules, CODE)
    with pytest.raises(GuardrailError):
        await lab.run(attachments=[("plutonium.txt", b"x")], session_id="s")
    files = {"a.pdf": pdf("Write to ann@example.com"), "b.txt": b"plutonium", "bob@example.com": b""}
    asked = [{"name": name} for name in ("a.pdf", "b.txt", "plutonium.txt")] + [
        {"name": "a.pdf", "as_file": True}
    ]
    provider.queue(reading(*asked), "Done")
    turn = await lab.send(attachments=files.items(), session_id="s")
    warnings = [event.text for event in await lab.events(turn, "warning")]
    redacted, blocked, hidden, as_file = results(provider.requests[1])
    assert "Write to [REDACTED:email]" in redacted and "guardrail blocked the attachment" in blocked
    assert "no such attachment" in hidden and "Leave out as_file" in as_file
    assert any("redacted the attachment" in text for text in warnings)
    case = await recorded(lab, turn)
    assert "@example.com" not in provider.requests[1].text + case and "attachments are left out" in case


async def test_a_retry_and_a_fork_see_the_files_and_a_forks_copy_goes_with_the_user(lab, provider):
    await lab.serve(CLERK + "policy: {tools: {weigh: {read_only: true}}}", CODE)
    data, ann = noise(500_000), {"session_id": "s", "user_id": lab.name}
    asks = calls(("weigh", {"name": "early.bin"}), ("read_attachment", {"name": "own.txt"}))
    provider.queue(
        "Noted", fail(401), call("weigh", name="own.txt"), "Done", "Later", asks, "Done", asks, "Done"
    )
    await lab.run(attachments=[("early.bin", data)], **ann)
    turn = await lab.send(attachments=[("own.txt", b"first")], **ann)
    with pytest.raises(ModelError):
        await turn.result()
    await (await lab.client.retry(turn.turn_id)).result()
    assert results(provider.requests[-1]) == [md5(b"first")]
    await lab.run(attachments=[("own.txt", b"second")], **ann)

    for message in ("Other words", None):
        turn = await lab.client.fork(turn.turn_id, message=message)
        await turn.result()
        early, own = results(provider.requests[-1])
        assert early == md5(data) and own.endswith("\nfirst")
        assert provider.requests[-2].last.count("Other words\n\n[Attached file: own.txt]") == 1
    keys = await holders(lab, data)
    assert sorted([await lab.redis.ttl(key) > 0 for key in keys]) == [False, True, True]
    await lab.client.delete_user(lab.name)
    assert await holders(lab, data) == []


async def test_a_recorded_case_has_its_files_until_they_expire(lab):
    await lab.serve(CUSTOM, CODE)
    first = await lab.run("One", attachments=[("early", b"\0\r\n")], session_id="s")
    turn = await lab.run("Two", attachments=[("own.txt", b"a: b\n")], session_id="s")
    case = await recorded(lab, turn)
    assert "message: Two\n" in case and "base64: AA0K" in case
    await lab.redis.delete(*await lab.redis.keys(f"sc1:{{session:{lab.name}:*"))
    with pytest.raises(TurnConflictError, match="attachments are gone"):
        await lab.client.fork(first.turn_id)
    edited = "- {name: edited, message: Hi, attachments: [{name: x, text: y}], expect: {text: x=y}}\n"
    assert await failures(lab, case + edited) == ["", ""]


async def test_the_manuals_case_reads_a_file_beside_it(lab, provider):
    lab.write(CLERK, CODE | {"march.csv": "amount\n7\n"})
    provider.queue(call("read_attachment", name="march.csv"), "7")
    assert await failures(lab, example("attachments.md", "case")) == [""]
    assert results(provider.requests[1])[0].endswith("amount\n7\n")


@pytest.mark.parametrize(
    "entry, words",
    [
        ("gone.csv", "gone.csv: no such file"),
        ("{name: a, base64: '?'}", "not valid base64"),
        ("{name: a}", "give one of"),
        ("{text: a}", '"name" is missing'),
        ("{name: a, text: b, mime_type: c}", "must look like"),
    ],
)
def test_a_bad_attachment_of_a_case_is_named_with_its_line(tmp_path, entry, words):
    file = write_cases(tmp_path, f"- name: a\n  attachments: [{entry}]\n  expect: {{text: a}}")
    with pytest.raises(CrewError, match=f"cases.yaml:2.*{words}"):
        read_cases(file)
