"""The indexes follow real turns through their lives."""

import threading

import pytest

from steadycrew.client.lists import open_turns
from steadycrew.errors import ModelError
from steadycrew.store import keys
from steadycrew.store.index.entries import Span
from steadycrew.store.lists import inbox
from steadycrew.store.turn.approvals import Approvals
from steadycrew.store.turn.head import TurnData
from tests.client.lists.reading import store_of
from tests.support.desk import DESK, TOOLS
from tests.support.lab import eventually
from tests.support.provider import call, fail, say

STATUSES = ("queued", "running", "waiting", "completed", "failed", "cancelled")
WAITING_TOOL = '''
    def ship():
        """Ship it."""
        from steadycrew import Wait
        return Wait("shipped")
'''


async def filed_under(lab):
    """The statuses that the index has turns under, with none of the corrections that a reader makes."""
    index = store_of(lab).lists(lab.name).turns
    await index.catch_up()
    return [one for one in STATUSES if await index.positions({"status": [one]}, Span(), 1, newest_first=True)]


async def comes_to(lab, *statuses):
    async def is_there():
        return await filed_under(lab) == [*statuses]

    await eventually(is_there, 10)


async def test_a_turn_is_filed_under_each_status_that_it_passes_through(lab, provider):
    await lab.serve(
        DESK.replace("tools:ponder", "tools:ship"),
        {"tools.py": TOOLS["tools.py"] + WAITING_TOOL},
    )
    provider.queue(fail(401), call("refund", order=666, amount=1), call("ship"))
    turn = await lab.send(session_id="s")
    with pytest.raises(ModelError):
        await turn.result()
    assert await filed_under(lab) == ["failed"]

    await lab.client.retry(turn.turn_id)
    approval = await lab.approval(turn)
    await comes_to(lab, "waiting")
    await lab.client.approve(approval.id)
    await comes_to(lab, "running")
    behind = await lab.send(session_id="s")
    assert await filed_under(lab) == ["queued", "running"]
    lab.open_gate("finish")
    await comes_to(lab, "queued", "waiting")

    # The turn's next model call is held until the index has it as running again.
    is_filed = threading.Event()
    provider.respond = lambda _: is_filed.wait(10) and say("Done")
    await lab.client.deliver(lab.name, "shipped")
    await comes_to(lab, "queued", "running")
    is_filed.set()
    await behind.result()
    assert await filed_under(lab) == ["completed"]


async def test_terminated_turns_are_listed_as_cancelled_however_many_newer_ones_are_open(lab, monkeypatch):
    monkeypatch.setattr(open_turns, "_CHECKED_TURNS", 2)
    await lab.serve("agents: {a: {}}")
    await lab.stop()
    oldest, *_, newest = [await lab.send() for _ in range(5)]

    async def cancelled():
        return [turn.turn_id for turn in (await lab.client.turns(lab.name, status="cancelled")).items]

    await lab.temporal.get_workflow_handle(newest.turn_id).terminate()
    assert await cancelled() == [newest.turn_id]
    await lab.temporal.get_workflow_handle(oldest.turn_id).terminate()

    async def has_both():
        return await cancelled() == [newest.turn_id, oldest.turn_id]

    await eventually(has_both, 10)
    assert len((await lab.client.turns(lab.name, status="queued")).items) == 3


async def test_every_open_turn_is_checked_while_a_worker_of_an_earlier_release_is_live(lab, monkeypatch):
    monkeypatch.setattr(open_turns, "_CHECKED_TURNS", 2)
    await lab.serve("agents: {a: {}}")
    await lab.stop()
    oldest, *_ = [await lab.send() for _ in range(4)]
    assert await filed_under(lab) == ["queued"]

    await lab.redis.zadd(keys.crew(lab.name) + "workers", {"earlier": 2**40})
    await lab.redis.hset(keys.turn(oldest.turn_id) + "head", "status", "running")
    (running,) = (await lab.client.turns(lab.name, status="running")).items
    assert running.turn_id == oldest.turn_id


async def test_a_turn_that_is_filed_just_before_its_commit_ends_is_filed_again(lab, provider, monkeypatch):
    end, seen = TurnData.end, []

    async def end_after_filing(*arguments):
        seen.extend(await filed_under(lab))
        return await end(*arguments)

    monkeypatch.setattr(TurnData, "end", end_after_filing)
    await lab.serve("agents: {a: {}}")
    provider.queue(say("Done"))
    await lab.run()
    assert (seen, await filed_under(lab)) == (["running"], ["completed"])


async def test_an_approval_is_listed_however_long_its_worker_took_to_store_it(lab, provider, monkeypatch):
    ask = Approvals.ask

    async def ask_after_filing(*arguments):
        await store_of(lab).lists(lab.name).inbox.catch_up()
        return await ask(*arguments)

    monkeypatch.setattr(Approvals, "ask", ask_after_filing)
    monkeypatch.setattr(inbox, "_LEFTOVER_SECONDS", 0)
    await lab.serve(DESK, TOOLS)
    provider.queue(call("refund", order=1, amount=1))
    turn = await lab.send()
    await comes_to(lab, "waiting")
    assert [one.turn_id for one in (await lab.client.approvals(lab.name)).items] == [turn.turn_id]


async def test_an_entry_in_the_inbox_whose_turn_is_gone_is_removed(lab):
    key = keys.crew(lab.name) + "inbox"
    await lab.redis.zadd(key, {f"{lab.name}-gone.1": 1})
    await store_of(lab).lists(lab.name).inbox.catch_up()
    assert not await lab.redis_contents(keys.crew(lab.name) + "*inbox*")


async def test_entries_go_when_turns_and_sessions_expire_though_nobody_lists_them(lab, provider):
    await lab.serve("agents: {a: {}}\nlimits: {retention_seconds: 1}\nsession: {ttl_seconds: 1}")
    provider.queue(say("Done"))
    await lab.run(session_id="s", user_id="ann", tenant_id="acme")
    assert [(one.title, one.turns) for one in (await lab.client.sessions(lab.name)).items] == [("Hello", 1)]

    async def are_gone():
        return not await lab.redis_contents(keys.crew(lab.name) + "index:[st]*")

    await eventually(are_gone, 10)
    assert not (await lab.client.sessions(lab.name)).items


async def test_deleting_a_user_leaves_only_the_entries_of_audit_events_and_none_under_the_user(lab, provider):
    await lab.serve(DESK, TOOLS)
    provider.queue(call("lookup", order=1), call("refund", order=1, amount=1))
    owner = {"user_id": lab.name, "tenant_id": "acme"}
    await lab.approval(await lab.send(session_id="s", **owner))
    await store_of(lab).lists(lab.name).catch_up()

    await lab.client.delete_user(**owner)
    index = keys.crew(lab.name) + "index:"
    assert not await lab.redis_contents(index + "[sti]*")
    assert {entry[0] for entry in await lab.redis.zrange(index + "audit", 0, -1)} == {"c", "t", "r"}
    assert not (await lab.client.audit(lab.name, **owner)).items
    assert len((await lab.client.audit(lab.name, tenant_id="acme")).items) == 1
