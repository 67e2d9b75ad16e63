"""A wrong key, a missing one and a changed byte each give a clear error, and harm no turn."""

import asyncio
import signal
import time

import pytest

from steadycrew.core.keyring import CLEAR, VARIABLE, Keyring
from steadycrew.crew.file.environment import load_env_file
from steadycrew.errors import (
    AccessError,
    CrewError,
    EncryptionError,
    OldWorkerError,
    UsageError,
    WrongKeyError,
)
from steadycrew.store import keys
from steadycrew.worker import presence
from tests.encryption.keyed import NEW, OLD, OTHER, damage, id_of, keys_in_redis, use_keys
from tests.support.desk import DESK, TOOLS
from tests.support.lab import eventually
from tests.support.provider import call, say


async def waiting_refund(lab, **options):
    lab.provider.queue(call("refund", order=1, amount=5), say("Done"))
    turn = await lab.send(**options)
    return turn, await lab.approval(turn)


async def findings(client):
    return [(one.status, one.detail) for one in await client.doctor() if one.name == "encryption keys"]


@pytest.fixture
def impatient(monkeypatch):
    """A worker that starts doesn't wait to see whether the others are dead."""
    monkeypatch.setattr(presence, "PRESENT_SECONDS", 0.3)


async def test_a_process_without_the_key_refuses_before_it_writes_anything(lab):
    keyless = lab.client
    await keyless.crews()
    right = await use_keys(lab, OLD)
    await lab.serve(DESK, TOOLS)
    turn, approval = await waiting_refund(lab)
    await lab.stop()
    assert await findings(right) == [("ok", f"On, with the key {id_of(OLD)}.")]
    before = await lab.redis_contents()

    for client in (keyless, await use_keys(lab, OTHER)):
        for attempt in (
            client.send(lab.name, "Hello"),
            client.approve(approval.id, reason="Fine"),
            client.deliver(lab.name, "key", 1),
            client.schedule(lab.name, "daily", "Hello", cron="@daily"),
            client.turn(turn.turn_id).cancel(),
            client.turn(turn.turn_id).state(),
            client.approvals(),
            client.delete_session(lab.name, approval.session_id),
            client.new_token("clerk"),
        ):
            with pytest.raises(WrongKeyError, match=f"the key {id_of(OLD)}, and {VARIABLE}"):
                await attempt
        assert [status for status, _ in await findings(client)] == ["failed"]
    with pytest.raises(WrongKeyError):
        await lab.serve()
    refused = await lab.cli("send", lab.name, "Hello", env={VARIABLE: ""})
    assert refused.code == 1 and f"{VARIABLE} is not set here" in refused.err
    assert await lab.redis_contents() == before
    (history,) = await lab.histories(turn)
    kinds = {event.WhichOneof("attributes") for event in history.events}
    assert {kind for kind in kinds if kind.startswith("workflow_execution")} == {
        "workflow_execution_started_event_attributes"  # No signal, and no request to cancel.
    }

    await use_keys(lab, OLD)
    await lab.serve()
    await right.approve(approval.id)
    assert (await turn.result()).output == "Done" and len(lab.ledger("refund")) == 1


async def test_no_key_goes_first_until_every_live_worker_has_it(lab, provider, impatient):
    provider.respond = lambda request: say("Hello")
    await lab.serve(DESK, TOOLS)
    hasty = await use_keys(lab, OLD)
    for attempt in (lab.send, lab.serve, hasty.rotate_keys):
        with pytest.raises(WrongKeyError, match="these live workers lack it"):
            await attempt()
    assert await keys_in_redis(lab) == set() and not await lab.redis.exists(keys.KEYS_IN_USE)

    await use_keys(lab, CLEAR, OLD)
    await lab.serve()  # Beside the worker that has no key.
    await lab.run()
    assert await keys_in_redis(lab) == set()
    await lab.stop()
    await lab.serve()
    assert (await (await hasty.send(lab.name, "Hello")).result()).output == "Hello"
    assert [status for status, _ in await findings(hasty)] == ["ok", "warning", "warning"]
    with pytest.raises(WrongKeyError, match="but not on these live workers"):
        await hasty.rotate_keys()


async def test_encryption_is_refused_while_a_worker_that_predates_it_is_live(lab, impatient):
    await lab.serve(DESK, TOOLS)
    await lab.stop()
    await lab.redis.zadd(keys.crew(lab.name) + "workers", {"of-the-release": time.time() + 60})
    await use_keys(lab, OLD)
    for attempt in (lab.send, lab.serve):
        with pytest.raises(OldWorkerError, match="encryption.*of-the-release"):
            await attempt()
    assert await keys_in_redis(lab) == set()


async def test_an_old_worker_that_starts_later_is_noticed(lab):
    client = await use_keys(lab, OLD)
    await lab.serve(DESK, TOOLS)
    await lab.redis.zadd(keys.crew(lab.name) + "workers", {"of-the-release": time.time() + 60})
    with pytest.raises(OldWorkerError, match="encryption.*of-the-release"):
        await lab.send()
    await eventually(lambda: lab.redis.hexists(keys.KEYS_IN_USE, CLEAR))
    await lab.redis.zrem(keys.crew(lab.name) + "workers", "of-the-release")
    assert "may still hold data in clear" in (await findings(client))[-1][1]


async def test_a_worker_that_missed_a_new_key_leaves_the_work_to_others(lab, provider):
    provider.respond = lambda request: say("Hello")
    await use_keys(lab, OLD)
    lab.write(DESK, TOOLS)
    frozen = await lab.spawn()
    frozen.send_signal(signal.SIGSTOP)
    await lab.redis.delete(keys.crew(lab.name) + "workers", keys.crew(lab.name) + "workers:reports")
    await use_keys(lab, NEW, OLD)
    turn = await lab.send()
    frozen.send_signal(signal.SIGCONT)
    await eventually(lambda: "lacks a key" in lab.worker_log())

    async def is_reported():
        return any("lacks" in detail or "lack it" in detail for _, detail in await findings(lab.client))

    await eventually(is_reported)

    async def has_stopped_polling():
        return '"polling":false' in str(await lab.redis.hvals(keys.crew(lab.name) + "workers:reports"))

    await eventually(has_stopped_polling)
    await lab.kill(frozen, signal.SIGTERM)
    await lab.serve()
    assert (await turn.result()).output == "Hello"


async def test_a_changed_byte_fails_what_needs_it_and_nothing_else(lab, provider):
    await use_keys(lab, OLD)
    await lab.serve(DESK, TOOLS)
    provider.queue(say("Hello"))
    other = await lab.run()
    turn, approval = await waiting_refund(lab, session_id="s")
    journal = keys.turn(turn.turn_id) + "journal"
    restore = await damage(
        lab, journal, next(step for step in await lab.redis.hkeys(journal) if step != "input")
    )

    shown = await lab.cli("show", turn.turn_id)
    assert shown.code == 1 and f"{journal} that can't be read. It was changed or damaged" in shown.err
    assert (await lab.client.rotate_keys()).unreadable == [journal]
    await lab.temporal.get_workflow_handle(turn.turn_id).signal(
        "decide", {"approval_id": approval.id, "decision": "approve"}
    )
    with pytest.raises(EncryptionError, match="changed or damaged"):
        await turn.result()
    assert other.turn_id in [one.turn_id for one in (await lab.client.turns(lab.name)).items]
    assert lab.ledger("refund") == []

    await restore()
    assert (await (await lab.client.retry(turn.turn_id)).result()).output == "Done"
    assert len(lab.ledger("refund")) == 1


async def test_a_stranger_is_not_told_that_a_turn_is_damaged(lab, provider):
    client = await use_keys(lab, OLD)
    await lab.serve("agents: {a: {}}")
    provider.queue(say("Hello"))
    turn = await lab.run(tenant_id="ours")
    await damage(lab, keys.turn(turn.turn_id) + "journal", "input")
    for tenant, error in [("theirs", AccessError), ("ours", EncryptionError)]:
        with pytest.raises(error):
            await client.turn(turn.turn_id, tenant_id=tenant).result()


@pytest.mark.parametrize(("part", "field"), [("journal", "input"), ("head", "ticket")])
async def test_a_damaged_turn_does_not_hold_its_session(lab, provider, part, field):
    await use_keys(lab, OLD)
    await lab.serve(DESK, TOOLS)
    turn, approval = await waiting_refund(lab, session_id="s")
    await lab.client.turns(lab.name)
    restore = await damage(lab, keys.turn(turn.turn_id) + part, field)
    provider.reset()
    provider.respond = lambda request: say("Hello")
    await lab.temporal.get_workflow_handle(turn.turn_id).signal(
        "decide", {"approval_id": approval.id, "decision": "reject"}
    )
    assert (await lab.run(session_id="s")).output == "Hello"
    await lab.client.turns(lab.name)
    await restore()
    assert [one.status for one in (await lab.client.turns(lab.name)).items] == ["completed", "failed"]


async def test_a_session_can_be_deleted_however_damaged_it_is(lab, provider):
    await use_keys(lab, OLD)
    await lab.serve("agents: {a: {tools: [set_slot, store_memory]}}")
    provider.queue(
        call("set_slot", key="k", value="v"), call("store_memory", key="k", value="v"), say("Kept")
    )
    turn = await lab.run(session_id="s", user_id="u")
    for key in await lab.redis.keys():
        if await lab.redis.type(key) == "hash":
            for field, value in (await lab.redis.hgetall(key)).items():
                if "sce1:" in value:
                    await damage(lab, key, field)
    assert (await lab.client.turns(lab.name)).items == []
    assert (await lab.client.delete_user("u")).sessions == 1
    assert not [key for key in await lab.redis.keys() if turn.turn_id in key or "{user:" in key]


async def test_a_lost_key_can_be_given_up(lab, provider):
    provider.respond = lambda request: say("Hello")
    await use_keys(lab, OLD)
    await lab.serve(DESK, TOOLS)
    lost = await lab.run()
    for name in ("kept", "deleted"):
        await lab.client.schedule(lab.name, name, "Old", cron="@yearly", user_id=name)
    client = await use_keys(lab, NEW)
    with pytest.raises(UsageError, match="isn't lost"):
        await client.forget_key(id_of(OLD))
    await lab.stop()
    assert (await lab.cli("keys", "forget", id_of(OLD))).code == 0
    await lab.serve()
    assert (await lab.run()).output == "Hello"
    with pytest.raises(EncryptionError, match=f"the key '{id_of(OLD)}', which {VARIABLE} lacks"):
        await client.turn(lost.turn_id).state()
    assert (await client.delete_user("deleted")).schedules == 1
    assert [(one.name, one.message) for one in (await client.schedules()).items] == [("kept", "")]
    assert (await client.schedule(lab.name, "kept", "New", cron="@yearly", user_id="kept")).message == "New"


async def test_a_turn_whose_history_needs_a_dropped_key_waits_until_that_is_back(lab):
    await use_keys(lab, OLD)
    await lab.serve(DESK, TOOLS)
    turn, approval = await waiting_refund(lab)
    await lab.stop()
    await lab.client.schedule(lab.name, "yearly", "Hello", cron="@yearly")
    await (await use_keys(lab, NEW, OLD)).rotate_keys()
    needing = f"need it: turn {turn.turn_id}, schedule yearly of {lab.name}."
    status, detail = (await findings(lab.client))[-1]
    assert status == "warning" and detail.endswith(needing)
    client = await use_keys(lab, NEW)
    status, detail = (await findings(client))[-1]
    assert status == "failed" and detail.endswith(needing)
    await lab.serve()
    deciding = asyncio.create_task(client.approve(approval.id))

    async def has_failed_a_task():
        events = (await lab.histories(turn))[0].events
        return any(event.HasField("workflow_task_failed_event_attributes") for event in events)

    await eventually(has_failed_a_task)
    await lab.stop()
    await use_keys(lab, NEW, OLD)
    await lab.serve()
    await deciding
    assert (await client.turn(turn.turn_id).result()).output == "Done"


@pytest.mark.parametrize(
    "line", ['STEADYCREW_KEYS="{}', "STEADYCREW_KEYS: {}", "STEADYCREW_KEY={}", "export steadycrew_keys={}"]
)
def test_a_slip_in_the_env_file_does_not_turn_encryption_off(tmp_path, line):
    (tmp_path / ".env").write_text(line.format(OLD) + "\n")
    with pytest.raises(CrewError, match="Write it as STEADYCREW_KEYS=KEY"):
        load_env_file(tmp_path)


def test_nor_does_an_empty_or_a_misnamed_variable(tmp_path, monkeypatch):
    monkeypatch.setenv(VARIABLE, "")
    monkeypatch.setenv("STEADYCREW_KEY", OLD)
    with pytest.raises(UsageError, match="Name it STEADYCREW_KEYS"):
        Keyring.from_environment()
    (tmp_path / ".env").write_text(f"# STEADYCREW_KEYS={NEW}\r\n{VARIABLE} = '{OLD}, {NEW}'\r\n")
    load_env_file(tmp_path)
    assert Keyring.from_environment().ids == [id_of(OLD), id_of(NEW), CLEAR]
