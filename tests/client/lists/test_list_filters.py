"""The lists against a filter that reads everything, on made-up data that no index has seen being written."""

from functools import partial
from itertools import product

import pytest

from benchmarks.list_data import RARE_ERROR, RARE_TOOL, Made
from steadycrew.client.access import NO_TENANT, Viewer
from steadycrew.errors import UsageError
from steadycrew.store import keys
from tests.client.lists.reading import commands_so_far, every_page, store_of
from tests.support.lab import Lab
from tests.support.redises import redis_cluster

VIEWERS = [
    {},
    {"tenant_id": "acme"},
    {"tenant_id": NO_TENANT},
    {"user_id": "ann"},
    {"user_id": "ann", "tenant_id": "globex"},
]


@pytest.fixture
async def made(lab):
    made = Made(lab.name)
    await made.add(store_of(lab), 48)
    return made


def combinations(**choices):
    """Each viewer, with every way to leave each filter out or to give it one of its values."""
    for viewer, *values in product(VIEWERS, *([None, *values] for values in choices.values())):
        yield viewer, {name: value for name, value in zip(choices, values, strict=True) if value}


def has(item, fields):
    return all(getattr(item, name) == value for name, value in fields.items())


async def test_turns_under_every_filter(lab, made):
    span = {"since": made.time_of(4), "until": made.time_of(30)}
    statuses = ["queued", "running", "waiting", "completed", "failed", "cancelled"]
    filters = combinations(status=statuses, error=["ModelError"], session_id=["of-ann"], span=[span])
    for viewer, wanted in filters:
        times = wanted.pop("span", {})
        expected = [
            turn.ticket.turn_id
            for turn in reversed(made.turns)
            if Viewer(**viewer).may_see(turn.ticket)
            and wanted.get("status") in (None, turn.status)
            and wanted.get("error") in (None, turn.error)
            and wanted.get("session_id") in (None, turn.ticket.session_id)
            and (
                not times or span["since"].timestamp() <= turn.ticket.created_at <= span["until"].timestamp()
            )
        ]
        found = await every_page(partial(lab.client.turns, lab.name, **viewer, **wanted, **times), 7)
        assert [turn.turn_id for turn in found] == expected, (viewer, wanted, times)


async def test_audit_events_under_every_filter_in_both_directions(lab, made):
    # Events 7, 17 and 27 have times far from their places in the log, and 7 and 17 cross these bounds.
    span = {"since": made.time_of(2), "until": made.time_of(24)}
    turn = next(event.turn_id for event in made.events[5:] if event.session_id == "of-ann")
    choices = {"agent": ["support"], "tool": ["refund"], "decision": ["allow"], "session_id": ["of-ann"]}
    cases = [*combinations(turn_id=[turn], span=[span], **choices)]
    cases += [({}, {"span": {end: made.time_of(at)}}) for end in span for at in (-400, -100, 3, 5, 20, 29)]
    for viewer, wanted in cases:
        times = wanted.pop("span", {})
        expected = [
            event
            for event in made.events
            if Viewer(**viewer).may_see(event)
            and has(event, wanted)
            and times.get("since", event.time) <= event.time <= times.get("until", event.time)
        ]
        read = partial(lab.client.audit, lab.name, **viewer, **wanted, **times)
        assert await every_page(read, 7) == expected, (viewer, wanted, times)
        assert await every_page(partial(read, newest_first=True), 7) == expected[::-1], (
            viewer,
            wanted,
            times,
        )


async def test_approvals_and_sessions_under_every_filter(lab, made):
    one = made.approvals[0]
    choices = {"turn_id": [one.turn_id], "session_id": [one.session_id], "tool": ["refund"], "kind": ["tool"]}
    for viewer, wanted in combinations(**choices):
        expected = [one for one in made.approvals if Viewer(**viewer).may_see(one) and has(one, wanted)]
        assert await every_page(partial(lab.client.approvals, lab.name, **viewer, **wanted), 3) == expected

    latest = {(turn.ticket.tenant_id or "", turn.ticket.session_id): turn.ticket for turn in made.turns}
    in_order = sorted(latest, key=lambda key: (latest[key].created_at, ":".join(key)), reverse=True)
    for viewer in VIEWERS:
        found = await every_page(partial(lab.client.sessions, lab.name, **viewer), 3)
        expected = [key for key in in_order if Viewer(**viewer).may_see(latest[key])]
        assert [(one.tenant_id or "", one.session_id) for one in found] == expected


async def test_a_cursor_of_the_first_release_still_works_and_a_false_one_is_refused(lab, made):
    ticket = made.turns[3].ticket
    page = await lab.client.turns(lab.name, cursor=f"{ticket.created_at!r}:{ticket.turn_id}")
    assert [turn.turn_id for turn in page.items] == [turn.ticket.turn_id for turn in made.turns[2::-1]]
    assert (await lab.client.audit(lab.name, cursor=made.events[-2].id)).items == made.events[-1:]
    for read in (lab.client.turns, lab.client.sessions, lab.client.approvals, lab.client.audit):
        with pytest.raises(UsageError, match="is no cursor"):
            await read(lab.name, cursor="nonsense")


async def test_what_an_earlier_release_changes_later_is_followed(lab, made):
    crew, client = keys.crew(lab.name), lab.client
    await store_of(lab).lists(lab.name).catch_up()
    # It deletes one turn and stores another late, which leaves the count and both ends of the list alike.
    deleted, late = (
        made.turns[9].ticket,
        made.turns[30].ticket.model_copy(update={"turn_id": f"{lab.name}-late"}),
    )
    for key in ("turns", "expiring"):
        await lab.redis.zrem(crew + key, deleted.turn_id)
    await lab.redis.delete(keys.turn(deleted.turn_id) + "head", f"{crew}audit:{deleted.turn_id}")
    await lab.redis.hset(
        keys.turn(late.turn_id) + "head", mapping={"ticket": late.dumps(), "status": "queued"}
    )
    await lab.redis.zadd(crew + "turns", {late.turn_id: late.created_at})
    # It retries a failed turn, which completes.
    retried = made.turns[0].ticket.turn_id
    await lab.redis.hset(keys.turn(retried) + "head", "status", "completed")
    await lab.redis.zincrby(crew + "expiring", 1000, retried)

    assert late.turn_id in [turn.turn_id for turn in (await client.turns(lab.name, status="queued")).items]
    assert (await client.turns(lab.name, status="completed")).items[-1].turn_id == retried
    assert deleted.turn_id not in str(await lab.redis_contents(crew + "index:*"))
    by_session = await client.audit(lab.name, session_id=deleted.session_id)
    assert deleted.turn_id not in [event.turn_id for event in by_session.items]
    assert len((await client.audit(lab.name, turn_id=deleted.turn_id)).items) == 1

    await made.add(store_of(lab), 10)
    assert len(await every_page(partial(client.turns, lab.name), 50)) == 58
    assert (await client.audit(lab.name)).items[-10:] == made.events[-10:]
    assert (await client.approvals(lab.name)).items[-1] == made.approvals[-1]


async def test_a_session_whose_turns_expired_before_there_were_indexes_is_listed(lab, made):
    ticket = next(turn.ticket for turn in made.turns if turn.ticket.session_id.startswith("session-"))
    await lab.redis.delete(keys.turn(ticket.turn_id) + "head")
    await lab.redis.zrem(keys.crew(lab.name) + "turns", ticket.turn_id)
    oldest = (await lab.client.sessions(lab.name)).items[-1]
    assert (oldest.session_id, oldest.title) == (ticket.session_id, "Hi")


async def test_such_sessions_are_found_on_every_node_of_a_cluster(servers, tmp_path):
    async with (
        redis_cluster(tmp_path / "cluster") as nodes,
        Lab(servers.temporal_address, nodes[0].url, None, tmp_path) as lab,
    ):
        made, redis = Made(lab.name), store_of(lab).connection
        await made.add(store_of(lab), 40)
        await redis.do("DEL", keys.crew(lab.name) + "turns")
        # Enough other keys that the search takes several steps on each node.
        await redis.many([("SET", f"other:{number}", 1) for number in range(9000)])
        found = {(one.tenant_id, one.session_id) for one in (await lab.client.sessions(lab.name)).items}
        assert found == {(turn.ticket.tenant_id, turn.ticket.session_id) for turn in made.turns}


async def test_the_work_of_redis_for_a_page_does_not_grow_with_the_list(lab):
    client, made, ann = lab.client, Made(lab.name), {"user_id": "ann", "tenant_id": "acme"}
    reads = [
        partial(client.turns, status="completed", **ann),
        partial(client.turns, status="failed", tenant_id="acme"),
        partial(client.turns, status="waiting", tenant_id="globex"),
        partial(client.turns, error=RARE_ERROR),
        partial(client.turns, session_id="of-bob", **ann),
        partial(client.audit, tool=RARE_TOOL, newest_first=True),
        partial(client.audit, agent="billing", tool="lookup"),
        partial(client.audit, tool="refund", decision="deny", **ann),
        partial(client.audit, until=made.time_of(40), newest_first=True),
        partial(client.sessions, user_id="ann"),
        partial(client.approvals, tenant_id="globex"),
    ]

    async def work(read):
        await read(lab.name, limit=3)
        before = await commands_so_far(lab)
        await read(lab.name, limit=3)
        return await commands_so_far(lab) - before

    await made.add(store_of(lab), 250)
    among_few = [await work(read) for read in reads]
    await made.add(store_of(lab), 1250)
    for read, few in zip(reads, among_few, strict=True):
        assert await work(read) <= few * 1.2, read.keywords
