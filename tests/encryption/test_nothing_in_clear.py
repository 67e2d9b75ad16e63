"""With a key, no content is readable in either server."""

import importlib
import json

import pytest
import temporalio.worker
from temporalio.api.common.v1 import Payload

from steadycrew import local_servers
from steadycrew.core.keyring import CLEAR, Keyring
from steadycrew.core.wire.stored import Owner
from steadycrew.errors import EncryptionError, UsageError
from steadycrew.store import keys
from steadycrew.store.encryption.places import place_of, places_in
from steadycrew.store.sealing.sealed import has_marks, seal, unseal
from steadycrew.turns.codec import key_of
from tests.compatibility.dump import dump
from tests.encryption.every_feature import CREW, MARKER, OWNER, read_everything, use_every_feature
from tests.encryption.keyed import NEW, OLD, files_with, id_of, keys_in_redis, spellings, use_keys
from tests.support.desk import DESK, TOOLS, results
from tests.support.docs import example
from tests.support.lab import Lab
from tests.support.provider import call, fail, say


def payloads_in(message):
    if isinstance(message, Payload):
        yield message
    elif hasattr(message, "ListFields"):
        for field, value in message.ListFields():
            if field.name != "search_attributes":
                yield from payloads_in(value)
    elif not isinstance(message, str | bytes | int | float):
        for part in message.values() if hasattr(message, "values") else message:
            yield from payloads_in(part)


async def test_a_marker_sent_through_every_feature_is_in_no_file_of_either_server(provider, tmp_path):
    home = tmp_path / "servers"
    async with (
        local_servers(home) as servers,
        Lab(servers.temporal_address, servers.redis_url, provider, tmp_path) as lab,
    ):
        await use_keys(lab, OLD)
        await use_every_feature(lab, CREW.replace("limits: {", "limits: {max_history_events: 50, "))
        assert len(await lab.histories(lab.client.turn("paying"))) > 1
        read = await read_everything(lab.client, lab.name)
        assert all(MARKER in json.dumps(part) for part in read.values())
        (session,) = read["session"]
        assert all(MARKER in str(session[part]) for part in ("summary", "slots", "memories", "messages"))

        # The search does find what is meant to stay readable, in both servers.
        assert {file.relative_to(home).parts[0] for file in files_with("counting", home)} >= {
            "redis",
            "temporal",
        }
        assert files_with(MARKER, home) == set()

        # Compressed content would escape that search, so each value and each payload is checked as well.
        assert (await lab.client.rotate_keys()).rewritten == 0
        async for run in lab.temporal.list_workflows():
            history = await lab.temporal.get_workflow_handle(run.id, run_id=run.run_id).fetch_history()
            readable = [one.data for one in payloads_in(history.events) if key_of(one) == CLEAR]
            # The SDK's own notes of local activities and patches.
            assert [one for one in readable if not (b'"activity_id"' in one or b'"deprecated"' in one)] == []

        # A rotation must know each place that holds content, or it would leave older data there in clear.
        for key, (kind, value) in (await dump(lab.redis)).items():
            fields = value.items() if kind == "hash" else [("", json.dumps(value))]
            sealed = [field for field, stored in fields if "sce1:" in stored]
            assert [field for field in sealed if not place_of(field, places_in(key))] == [], key
    assert files_with(MARKER, home) == set()


async def test_what_was_stored_in_clear_opens_under_a_key_and_is_encrypted_by_a_rotation(lab):
    await use_every_feature(lab)
    await lab.stop()
    before, in_clear = await read_everything(lab.client, lab.name), await dump(lab.redis)
    lives = {key: await lab.redis.ttl(key) > 0 for key in in_clear}

    client = await use_keys(lab, OLD)
    assert await read_everything(client, lab.name) == before
    assert (await client.rotate_keys()).unreadable == []
    assert await read_everything(client, lab.name) == before
    contents = str(await lab.redis_contents()).encode()
    assert not any(one in contents for one in spellings(MARKER))
    assert {key: await lab.redis.ttl(key) > 0 for key in in_clear} == lives

    # The failed turn replaces its exchange, whose size a script has to read.
    bank = lab.folder / "bank.py"
    bank.write_text(bank.read_text().replace(f'raise ValueError("{MARKER}")', 'return "Mended"'))
    await lab.serve()
    lab.provider.respond = lambda request: say("Done")
    assert (await (await client.retry("failing")).result()).output == "Done"
    session = await client.session(lab.name, "s")
    meta = keys.session(Owner(crew=lab.name, **OWNER)) + "meta"
    assert await lab.redis.hget(meta, "messages") == str(len(session.messages))
    await lab.stop()

    before = await read_everything(client, lab.name)
    assert (await (await use_keys(lab, CLEAR, OLD)).rotate_keys()).retired == [id_of(OLD)]
    assert await keys_in_redis(lab) == set()
    assert await read_everything(await use_keys(lab), lab.name) == before


async def test_a_plain_signal_still_decides(lab, provider):
    await use_keys(lab, OLD)
    await lab.serve(DESK, TOOLS)
    provider.queue(call("refund", order=1, amount=5), say("Done"))
    turn = await lab.send()
    decision = {"approval_id": (await lab.approval(turn)).id, "decision": "approve", "by": "in-clear"}
    await lab.temporal.get_workflow_handle(turn.turn_id).signal("decide", decision)
    await turn.result()
    assert lab.ledger("refund")[0]["approver"] == "in-clear"
    assert b"in-clear" in await lab.history_bytes(turn)


async def test_a_parent_workflow_needs_no_key(lab, provider, tmp_path, monkeypatch):
    name = lab.name.replace("-", "_")
    (tmp_path / f"{name}.py").write_text(example("operations.md", "child"))
    monkeypatch.syspath_prepend(tmp_path)
    complaint = importlib.import_module(name).Complaint
    await use_keys(lab, OLD)
    await lab.serve(DESK, TOOLS)
    provider.queue(call("lookup", order=1), say("Sorry"), fail(400, message="No such model"))
    async with temporalio.worker.Worker(lab.temporal, task_queue=name, workflows=[complaint]):
        for number, outcome in enumerate(["Sorry", "Passed to a person after ModelError"]):
            options = {"args": [lab.name, "Late"], "id": f"{name}-{number}", "task_queue": name}
            assert await lab.temporal.execute_workflow(complaint, **options) == outcome
    failed, completed = (await lab.client.turns(lab.name)).items
    assert b"order" not in await lab.history_bytes(completed)
    parent = await lab.temporal.get_workflow_handle(f"{name}-1").fetch_history()
    assert failed.error.message in parent.to_json().replace('\\"', '"')


@pytest.mark.parametrize("ring", [(), (OLD,)], ids=["no key", "a key"])
async def test_text_that_looks_encrypted_stays_text(lab, provider, ring):
    text = seal(Keyring([NEW]), "secret") + "\x01sce1:" + "x" * 600
    await use_keys(lab, *ring)
    tools = {"tools.py": f'def read() -> str:\n    "Read."\n    return {text!r}\n'}
    crew = "agents: {a: {tools: [tools:read, store_memory]}}\nlimits: {max_tool_result_chars: 500}"
    await lab.serve(crew, tools)
    provider.queue(call("read"), call("store_memory", key=text[:150], value="v"), say("Read"), say("Again"))
    turn = await lab.run(session_id="s", user_id="u")
    assert results(provider.requests[1])[0].startswith(text[:400])
    assert text in [message.content for message in turn.messages]
    assert text in [message.content for message in (await lab.client.session(lab.name, "s")).messages]
    assert (await lab.run(user_id="u")).output == "Again" and text[:150] in provider.requests[-1].text


def test_no_changed_byte_goes_unnoticed():
    keyring = Keyring([OLD])
    stored = "stamp|" + seal(keyring, "An account, 15 B", '{"count":2}')
    assert unseal(keyring, stored) == "stamp|An account, 15 B"
    for place in range(len("stamp|"), len(stored)):
        for other in {"A", ":", "\x01", "é", ""} - {stored[place]}:
            changed = stored[:place] + other + stored[place + 1 :]
            assert has_marks(changed)
            try:
                assert unseal(keyring, changed) == "stamp|An account, 15 B"  # base64 has spare bits.
            except EncryptionError:
                continue


@pytest.mark.parametrize(
    "entry",
    [OLD[:-1], OLD[:-1] + "01"[OLD[-1] == "0"], f'"{OLD}"', "a-long-passphrase"],
    ids=["cut", "changed", "quoted", "a phrase"],
)
def test_a_malformed_key_is_refused_and_not_shown(entry):
    with pytest.raises(UsageError, match="Entry 2 of STEADYCREW_KEYS.*steadycrew keys new") as refusal:
        Keyring([NEW, entry])
    assert entry[-12:] not in refusal.value.message
