"""With every retention set nothing is left of a turn, and until then a delete finds all that is."""

import asyncio
import re
from contextlib import suppress
from datetime import date

import pytest

from steadycrew import load_crew
from steadycrew.errors import CrewError, NotFoundError
from steadycrew.store import keys
from steadycrew.turns.crew_info import info_from_plan
from steadycrew.turns.histories import Histories
from steadycrew.worker import upkeep
from steadycrew.worker.trimming import passes
from steadycrew.worker.trimming.indexes import IndexTrimmer
from tests.compatibility.dump import restore
from tests.support.docs import example
from tests.support.lab import Lab, eventually
from tests.support.redises import redis_cluster

CREW = """
agents: {a: {tools: [tools:pay, tools:remember, ask_user]}}
policy:
  tools: {pay: {cost_usd: 1}}
  budget: {turn: {limit_usd: 5}, limit_usd: %d}
"""
FILES = {
    "tools.py": '''
    from steadycrew import tool_context

    def pay():
        """Pay."""
        return "paid"

    async def remember(seconds: float):
        """Remember."""
        await tool_context().session.store_memory("likes", "tea", ttl_seconds=seconds)
        return "remembered"
    ''',
    "script.yaml": """
    a:
      - {when: '^pay$', call: {pay: {}}}
      - {when: '^ask$', call: {ask_user: {question: 'Why?'}}}
      - {when: '^remember$', call: {remember: {seconds: 1000}}}
      - {when: '^briefly$', call: {remember: {seconds: 0.1}}}
      - {after: '*', when: '.+', say: '\\g<0>'}
      - {say: Hello}
    """,
}
BRIEF = "limits: {retention_seconds: 1}\nsession: {ttl_seconds: 0.5}\n"
EVERY = "retention: {audit_seconds: 0.5, spend_seconds: 0.5, history_seconds: 0.1, version_seconds: 0.1}\n"
# What a crew has however little it has done. The reports are those of today and of this month.
FIXED = re.compile(
    r"pulses(:activities)?|registry|workers(:reports)?|"
    r"versions(:served)?|newest|namespace|swept|trimmed|schedules:version|plan:\w+"
    r"|index:progress|account:crew:\w+|audit|reports(:trimmed)?|report:.*|tenants:watched"
)


@pytest.fixture(autouse=True)
def _quick_upkeep(monkeypatch):
    monkeypatch.setattr(upkeep, "_EVERY_SECONDS", 0.1)
    monkeypatch.setattr(passes, "_PAUSE_PER_WORK", 0)


async def serve(lab, yaml):
    return await lab.serve(yaml, FILES, scripted=True)


async def left(*nodes):
    """The kinds of keys that there are, other than the fixed ones."""
    names = [key.partition("}:")[2] for node in nodes for key in await node.keys()]
    return {re.sub(r"[0-9a-f]{16}", "ID", name) for name in names if not FIXED.fullmatch(name)}


async def settles_at(lab, kinds, *nodes):
    async def has_settled():
        return await left(*nodes or [lab.redis]) == kinds

    with suppress(AssertionError):  # The next line says what is left.
        await eventually(has_settled, 20)
    assert await left(*nodes or [lab.redis]) == kinds


async def trim_now(lab, crew):
    await passes.trim(lab.client._connections.store, lab.temporal, crew)


async def every_kind_of_turn(lab):
    owners = [{"tenant_id": tenant, "user_id": user} for tenant in (None, "a:b}") for user in (None, "ü*:")]
    await asyncio.gather(*(lab.run(text, **owner) for text in ("Hi", "pay", "briefly") for owner in owners))
    odd_id = f"{lab.name} \"'\\%_ü),"
    asking, queued = [await lab.send("ask", session_id="s", turn_id=odd_id + str(n)) for n in range(2)]
    await lab.approval(asking)
    await asking.cancel()
    await lab.client.answer((await lab.approval(queued)).id, "Because")
    await lab.client.deliver(lab.name, "key", "value")
    original = await lab.send("pay", **owners[-1])
    await original.result()
    await (await lab.client.fork(original.turn_id)).result()


async def test_with_every_retention_set_nothing_is_left_though_no_more_turns_come(lab):
    await serve(lab, CREW % 5 + "limits: {retention_seconds: 2}\nsession: {ttl_seconds: 0.5}\n" + EVERY)
    await every_kind_of_turn(lab)
    await settles_at(lab, set())
    assert await lab.redis.xlen(f"sc1:{{crew:{lab.name}}}:audit") == 0
    assert (await lab.client.budget(lab.name, by="tenant")).spent_usd == 5
    assert "budget of $5.00 has $5.00 spent" in (await lab.run("pay")).output


@pytest.mark.long
async def test_nothing_is_left_in_a_cluster(servers, provider, tmp_path):
    class Node:
        def __init__(self, node):
            self.keys = lambda: node.do("KEYS", "*")

    async with (
        redis_cluster(tmp_path / "cluster") as nodes,
        Lab(servers.temporal_address, nodes[0].url, provider, tmp_path) as lab,
    ):
        await serve(lab, CREW % 9 + "limits: {retention_seconds: 3}\nsession: {ttl_seconds: 1}\n" + EVERY)
        await lab.client.set_tenant_limit(lab.name, "a:b}", limit_usd=9)
        await every_kind_of_turn(lab)
        own = {"tenant-limits", "tenant-limits:revision", "account:tenant:ID"}
        await settles_at(lab, own, *map(Node, nodes))


async def test_a_delete_finds_whatever_is_still_kept(side_by_side):
    async def after_trimming(lab, settings, message, yaml=CREW % 5):
        crew = await serve(lab, yaml + settings)
        odd_id = f"{lab.name} \"'\\%_ü),"
        turn = await lab.run(message, turn_id=odd_id, session_id="s", user_id=lab.name, tenant_id="acme")

        async def has_expired():
            return not await lab.redis.exists(keys.turn(turn.turn_id) + "head")

        await eventually(has_expired)
        for _ in range(3):  # Each pass may free the next index.
            await trim_now(lab, crew)
        return lab.client

    async def history(lab):
        client = await after_trimming(lab, BRIEF + "retention: {audit_seconds: 0.1}", "pay")
        assert not (await client.audit(lab.name)).items
        assert (await client.delete_user(lab.name, tenant_id="acme")).histories == 1

    async def audit_event(lab):
        client = await after_trimming(lab, BRIEF + "retention: {history_seconds: 0.1}", "pay")
        assert (await client.delete_session(lab.name, "s")).audit_events_stripped == 1

    async def memory(lab):
        client = await after_trimming(lab, BRIEF + EVERY, "remember")
        assert (await client.delete_session(lab.name, "s")).memories == 1

    async def session(lab):
        client = await after_trimming(lab, "limits: {retention_seconds: 1}\n" + EVERY, "pay")
        assert not await lab.redis.keys(f"*{lab.name}*trail*")
        assert (await client.delete_user(lab.name, tenant_id="acme")).sessions == 1

    async def own_store(lab):
        own = "session: {ttl_seconds: 0.5, store: 'steadycrew.testing:InMemorySessionStore'}\n"
        client = await after_trimming(lab, "limits: {retention_seconds: 1}\n" + own + EVERY, "pay")
        assert (await client.delete_user(lab.name, tenant_id="acme")).turns == 1

    async def sessions_budget(lab):
        limited = (CREW % 5).replace("{turn: {limit_usd: 5}", "{session: {limit_usd: 1}")
        client = await after_trimming(lab, BRIEF + EVERY, "pay", limited)
        await client.delete_session(lab.name, "s")
        assert (await lab.run("pay", session_id="s", tenant_id="acme")).output == "paid"

    await side_by_side(history, audit_event, memory, session, own_store, sessions_budget)


async def test_a_new_setting_applies_to_older_data_but_spares_a_version_in_use(lab):
    unused = await serve(lab, CREW % 7)
    await lab.stop()
    used = await serve(lab, CREW % 8)
    turn = await lab.run("pay", session_id="old")
    prefix = f"sc1:{{crew:{lab.name}}}:"
    reports = {f"{prefix}report:{period}": ["hash", {"total": "5"}] for period in ("2020-01", "2020-01-31")}
    await restore(lab.redis, reports)
    await trim_now(lab, used)
    assert len((await lab.client.audit(lab.name)).items) == 1
    assert (await lab.client.budget(lab.name, "2020-01")).spent_usd > 0
    await lab.stop()

    newest = await serve(lab, CREW % 8 + BRIEF + EVERY)

    async def is_trimmed():
        gone = [*reports, f"{prefix}audit:{turn.turn_id}", f"{prefix}plan:{unused.version}"]
        return not await lab.redis.exists(*gone) and not (await lab.client.sessions(lab.name)).items

    await eventually(is_trimmed)
    (served,) = (await lab.client.crews()).items
    assert [one.version for one in served.versions] == [newest.version, used.version]
    assert (await lab.client.request(turn.turn_id, "last")).messages
    with pytest.raises(NotFoundError, match="no longer kept"):
        await lab.client.budget(lab.name, "2020-01", by="tenant")


async def test_an_earlier_version_trims_nothing_while_a_later_one_is_served_or_restarts(lab):
    workers = lab.client._connections.store.workers(lab.name)
    earlier = await serve(lab, CREW % 5 + EVERY)
    await lab.stop()
    await serve(lab, CREW % 5)
    await lab.run("pay")
    await lab.stop()
    await serve(lab, CREW % 5 + EVERY)
    assert await workers.newest() == earlier.version
    await asyncio.sleep(1)
    assert len((await lab.client.audit(lab.name)).items) == 1


async def test_a_months_report_is_kept_until_all_of_it_is_old(lab):
    await serve(lab, CREW % 5)
    await lab.run("pay", tenant_id="acme", user_id="ann")
    reports = lab.client._connections.store.reports(lab.name)
    old = {reports.key(period): ["hash", {"total": "5"}] for period in ("2020-02", "2020-02-28")}
    await restore(lab.redis, old)
    await reports.trim(date(2020, 2, 28))
    assert await lab.redis.keys("*:report:2020*") == [reports.key("2020-02")]
    assert len((await lab.client.budget(lab.name, by="user")).rows) == 1
    await reports.trim(date(9000, 1, 1))
    assert await lab.redis.keys("*}:report*") == [f"{reports.periods_key}:trimmed"]


async def test_a_tenant_that_sends_a_turn_during_a_pass_stays_listed(lab):
    await serve(lab, CREW % 5)
    await asyncio.gather(lab.run(tenant_id="idle"), lab.run(tenant_id="back"))
    await lab.stop()
    crews = lab.client._connections.store.crews
    watch = await crews.watch_tenants(lab.name)
    await (await lab.send(tenant_id="back")).cancel()
    await crews.forget_tenants(lab.name, watch, ["idle", "back"])
    assert await crews.tenants(lab.name) == ["back"]


async def test_a_tenant_that_an_earlier_client_brought_back_during_a_pass_is_listed_again(lab):
    crew = await serve(lab, CREW % 5)
    await lab.run(session_id="s", tenant_id="acme")
    await lab.redis.srem(keys.crew(lab.name) + "tenants", "acme")  # Such a client doesn't end the watch.
    await trim_now(lab, crew)
    assert (await lab.client.delete_session(lab.name, "s")).sessions == 1


async def test_a_fork_that_a_new_tenant_makes_during_a_pass_is_deleted_with_its_original(lab):
    crew = await serve(lab, CREW % 5)

    class Overtaken(IndexTrimmer):
        async def _trim_users(self):
            await super()._trim_users()
            original = await lab.run(session_id="s", tenant_id="new")
            await (await lab.client.fork(original.turn_id)).result()

    await Overtaken(lab.client._connections.store, crew, Histories(lab.temporal, lab.name, None)).run()
    assert (await lab.client.delete_session(lab.name, "s")).sessions == 2


async def test_a_trimmed_version_cannot_be_named_and_the_one_that_clients_go_by_stays(lab):
    store = lab.client._connections.store
    earlier = [load_crew(lab.write(CREW % limit, FILES)).plan for limit in (6, 7)]
    newest = await serve(lab, CREW % 5 + EVERY)
    # A worker of the first release announces its version whether or not that is the newest.
    await store.crews.announce(info_from_plan(earlier[0]))
    for plan in earlier:
        await store.workers(lab.name).register(plan, 0)
    store.crews.cache_plan(earlier[1])
    await trim_now(lab, newest)
    await lab.client.deliver(lab.name, "key", "value")
    with pytest.raises(NotFoundError, match="Leave it out"):
        await lab.send(crew_version=earlier[1].version)


def test_only_a_retention_that_is_set_changes_the_version(lab):
    def plan(settings):
        return load_crew(lab.write("agents: {a: {}}\n" + settings)).plan

    assert "audit_seconds" not in plan("").model_dump_json()
    assert plan("retention: {audit_seconds: null}").version == plan("").version
    assert plan(example("retention.md", "settings")).retention.audit_seconds == 90 * 86400
    with pytest.raises(CrewError, match="audit_seconds"):
        plan("retention: {audit_seconds: 0}")
