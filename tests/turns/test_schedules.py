"""Schedules, on Temporal's own scheduler."""

import asyncio
import re
from datetime import UTC, datetime, timedelta
from itertools import pairwise, takewhile
from zoneinfo import ZoneInfo

import pytest
from cronsim import CronSim
from temporalio.api.workflowservice.v1 import ListScheduleMatchingTimesRequest
from temporalio.client import ScheduleBackfill, ScheduleOverlapPolicy

from steadycrew import Worker, load_crew
from steadycrew.errors import AccessError, CrewError, LimitError, NotFoundError, TurnConflictError, UsageError
from steadycrew.turns.schedules import Schedules
from tests.support.lab import eventually

CODE = {
    "agents.py": """
    from ledger import note
    from steadycrew import Wait, tool_context

    def clerk(state):
        call = tool_context()
        note("ran", turn=call.turn_id, message=state["user_message"], tenant=call.tenant_id, **call.context)
        return Wait("go") if state["user_message"] == "Wait" else "Done"
    """
}
CREW = "agents: {clerk: {type: custom, handler: agents:clerk}}\n"
YEARLY = "0 7 1 1 *"
NEXT_YEAR = datetime(datetime.now(UTC).year + 1, 1, 1, tzinfo=UTC)


@pytest.fixture(autouse=True)
async def no_schedule_is_left(lab):
    yield
    await lab.stop()
    for entry in await lab.client._connections.store.schedules(lab.name).all():
        await lab.client._connections.schedules.delete(entry)


async def listed(lab, **caller):
    return {one.name: one for one in (await lab.client.schedules(lab.name, **caller)).items}


async def until(lab, holds):
    async def check():
        found = await listed(lab)
        return holds(found) and (found,)

    return (await eventually(check))[0]


async def test_each_time_fires_once_with_three_workers_of_two_versions(lab):
    old = "schedules: {tick: {every_seconds: 2, message: Old}, gone: {cron: '@yearly', message: Old}}"
    await lab.serve(CREW + old, CODE)
    await lab.serve()
    new = "schedules: {tick: {every_seconds: 2, message: 'New ${X}', tenant_id: 7, context: {a: 1}}}"
    crew = await lab.serve(CREW + new, CODE)
    await lab.serve(CREW + old, CODE)  # One more of the old version, which starts last and changes nothing.

    def ran():
        return [entry for entry in lab.ledger() if entry["message"] != "Old"]

    await eventually(lambda: len(ran()) >= 4)
    tick = await lab.client.pause_schedule(lab.name, "tick")
    assert list(await listed(lab)) == ["tick"] and tick.from_file
    assert {(one["message"], one["tenant"], one["a"]) for one in ran()} == {("New ${X}", "7", 1)}
    times = [datetime.fromisoformat(one["turn"][-20:]).timestamp() for one in ran()]
    gaps = [(later - earlier) / 2 for earlier, later in pairwise(times)]
    assert min(gaps) == 1 and sum(gaps) - len(gaps) <= tick.skipped
    assert {(await lab.client.turn(one["turn"]).result()).crew_version for one in ran()} == {crew.version}


@pytest.mark.parametrize("zone", ["Europe/Paris", "America/New_York", "Australia/Sydney", "America/Santiago"])
async def test_temporal_has_the_times_of_debians_cron_through_a_year(lab, zone):
    await lab.serve(CREW, CODE)
    for line in (
        "0 7 * * 1-5",
        "30 2 * * *",
        "0,45 0-2,23 * * *",
        "0 7 1,15 * MON",
        "15 */12 * * 7",
        "15 */12 * * *",
    ):
        schedule = await lab.client.schedule(lab.name, f"s{abs(hash(line))}", "Go", cron=line, timezone=zone)
        times = []
        for start in (NEXT_YEAR + timedelta(days=73 * part) for part in range(5)):
            request = ListScheduleMatchingTimesRequest(namespace="default", schedule_id=schedule.id)
            request.start_time.FromDatetime(start)
            request.end_time.FromDatetime(start + timedelta(days=73))
            answer = await lab.temporal.workflow_service.list_schedule_matching_times(request)
            times += [time.ToDatetime(UTC).replace(second=0) for time in answer.start_time]
        cron = (time.astimezone(UTC) for time in CronSim(line, NEXT_YEAR.astimezone(ZoneInfo(zone))))
        end = NEXT_YEAR + timedelta(days=365)
        assert times == sorted(set(takewhile(lambda time, end=end: time <= end, cron))), line


async def test_one_turn_runs_on_each_day_on_which_the_clocks_change(lab):
    crew = """timezone: America/New_York\nschedules:
      skipped: {cron: '30 2 * * *', message: Spring}
      twice: {cron: '30 1 * * *', message: Autumn}"""
    await lab.serve(CREW + crew, CODE)
    for name, month, earliest in (("skipped", 3, 8), ("twice", 11, 1)):
        first = NEXT_YEAR.replace(month=month, day=earliest)
        sunday = first + timedelta(days=6 - first.weekday())
        schedule = await lab.client.pause_schedule(lab.name, name)
        await lab.temporal.get_schedule_handle(schedule.id).backfill(
            ScheduleBackfill(sunday, sunday + timedelta(days=1), ScheduleOverlapPolicy.ALLOW_ALL)
        )
    await eventually(lambda: len(lab.ledger()) >= 2)
    assert [one.runs for one in (await listed(lab)).values()] == [1, 1]
    assert {(one["message"], one["turn"][-9:]) for one in lab.ledger()} == {
        ("Spring", "07:00:00Z"),
        ("Autumn", "05:30:01Z"),
    }


async def test_a_turn_that_waits_has_later_ones_skipped_visibly_and_none_piles_up(lab):
    await lab.serve(CREW, CODE)
    await lab.stop()
    await lab.client.schedule(lab.name, "tick", "Wait", every_seconds=1)
    await until(lab, lambda found: found["tick"].skipped >= 2)
    await lab.serve()
    tick = await lab.client.pause_schedule(lab.name, "tick")
    with pytest.raises(TurnConflictError, match=f'still running turn "{tick.running}"'):
        await lab.client.trigger_schedule(lab.name, "tick")
    table = (await lab.cli("schedules", "--crew", lab.name)).out
    assert "paused" in table and re.search(rf"{tick.running} \((queued|running|waiting)\)", table)
    await lab.client.deliver(lab.name, "go")
    await lab.client.turn(tick.running).result()
    assert tick.runs == len(lab.ledger()) == 1
    triggered = await lab.cli("schedule", "trigger", lab.name, "tick")
    await lab.client.turn(triggered.out.strip()).result()
    assert f"{triggered.out.strip()} (completed)" in (await lab.cli("schedules", "--crew", lab.name)).out


async def test_a_pause_outlasts_a_change_and_a_spell_under_a_version_without_the_schedule(lab):
    await lab.serve(CREW, CODE)
    for message in ("One", "Two"):
        crew = load_crew(
            lab.write(CREW + f"schedules: {{report: {{cron: '{YEARLY}', message: {message}}}}}", CODE)
        )
        async with Worker(crew, **lab.addresses):
            assert (await listed(lab))["report"].paused == (message == "Two")
            await lab.client.pause_schedule(lab.name, "report")
        await until(lab, lambda found: not found)
    await lab.serve()
    await lab.serve(CREW + f"schedules: {{report: {{cron: '{YEARLY}', message: Three}}}}", CODE)
    report = (await listed(lab))["report"]
    assert (report.message, report.paused, report.next_runs) == ("Three", True, [])
    assert (await lab.client.resume_schedule(lab.name, "report")).next_runs[0].hour == 7


async def test_a_deleted_users_schedule_in_the_file_comes_back_paused(lab):
    await lab.serve(
        CREW + f"schedules: {{own: {{cron: '{YEARLY}', message: Go, user_id: {lab.name}}}}}", CODE
    )
    assert (await lab.client.delete_user(lab.name)).schedules == 1 and await listed(lab) == {}
    await lab.serve()
    assert (await listed(lab))["own"].paused


async def test_a_deploy_that_was_cut_off_halfway_is_repaired(lab, monkeypatch):
    await lab.serve(CREW + f"schedules: {{old: {{cron: '{YEARLY}', message: Go}}}}", CODE)
    broken = load_crew(lab.write(CREW + f"schedules: {{new: {{cron: '{YEARLY}', message: Go}}}}", CODE))
    with monkeypatch.context() as patch:
        patch.setattr(Schedules, "put", None)
        async with Worker(broken, **lab.addresses):
            assert await listed(lab) == {}
    await until(lab, lambda found: list(found) == ["old"])


async def test_a_trial_changes_no_schedule(lab):
    crew = load_crew(lab.write(CREW + "schedules: {tick: {every_seconds: 1, message: Go}}", CODE))
    crew.plan = crew.plan.edited(trial=True)
    async with Worker(crew, **lab.addresses):
        assert await listed(lab) == {}


async def test_schedules_are_named_within_a_tenant_and_go_with_their_user(lab):
    await lab.serve(CREW + f"schedules: {{own: {{cron: '{YEARLY}', message: Go}}}}", CODE)
    await lab.stop()
    user = {"user_id": lab.name, "tenant_id": "acme"}
    await lab.client.schedule(lab.name, "digest", "Old", cron=YEARLY, **user)
    await lab.client.schedule(lab.name, "digest", "Theirs", cron=YEARLY, user_id=lab.name, tenant_id="globex")
    assert (
        await lab.client.schedule(lab.name, "digest", "Mine", every_seconds=10**6, **user)
    ).message == "Mine"
    with pytest.raises(TurnConflictError, match="another user"):
        await lab.client.schedule(lab.name, "digest", "Go", cron=YEARLY, user_id="other", tenant_id="acme")
    with pytest.raises(TurnConflictError, match="the crew file"):
        await lab.client.schedule(lab.name, "own", "Go", cron=YEARLY)
    with pytest.raises(AccessError):
        await lab.client.delete_schedule(lab.name, "digest", user_id="other", tenant_id="acme")
    with pytest.raises(UsageError, match="Name the tenant"):
        await lab.client.pause_schedule(lab.name, "digest")
    with pytest.raises(NotFoundError, match='Did you mean "own"'):
        await lab.client.pause_schedule(lab.name, "owns")
    assert [one.message for one in (await listed(lab, **user)).values()] == ["Mine"]
    first = await lab.client.schedules(lab.name, limit=2)
    assert [one.name for one in (await lab.client.schedules(lab.name, cursor=first.next_cursor)).items] == [
        "own"
    ]

    await lab.client.trigger_schedule(lab.name, "digest", **user)  # No worker is there to open its turn.
    with pytest.raises(UsageError, match="only within a tenant"):
        await lab.client.delete_user(lab.name)
    deleted = await lab.client.delete_user(lab.name, tenant_id="acme")
    assert (deleted.schedules, deleted.histories) == (1, 1)
    await lab.serve()
    await lab.run()
    assert [one.message for one in (await lab.client.schedules(lab.name)).items] == ["Theirs", "Go"]
    assert [entry["message"] for entry in lab.ledger()] == ["Hello"]


BAD = [
    ("cron: '0 7 * *'", "no cron line. Give five fields"),
    ("cron: '0 25 * * *'", "bad hour. The fields take 0-59, 0-23"),
    ("cron: '@daily', timezone: UTC+2", "Use a name such as"),
    ("cron: '0 0 30 2 *'", "bad day-of-month"),
    ("cron: '0 0 L * *'", "uses L"),
    ("cron: '0 0 * * 1#2'", "uses L"),
    ("cron: '@daily', timezone: Europe/Pariss", 'Did you mean "Europe/Paris"'),
    ("every_seconds: 0.5", "whole number"),
    ("cron: '@daily', every_seconds: 5", "either cron or every_seconds"),
    ("timezone: UTC", "either cron or every_seconds"),
    ("cron: '@daily', user_id: ' '", "not blank"),
]


@pytest.mark.parametrize(("written", "message"), BAD)
def test_a_bad_schedule_is_an_error_with_its_line(lab, written, message):
    schedules = f"schedules:\n  fine: {{cron: '@daily', message: Go}}\n  bad: {{{written}, message: Go}}"
    with pytest.raises(CrewError) as refused:
        load_crew(lab.write(CREW + schedules, CODE))
    (problem,) = refused.value.details["problems"]
    assert "crew.yaml:4: schedules.bad" in problem and message in problem


def test_a_timezone_that_moves_no_time_gets_a_warning(lab):
    schedules = "schedules: {daily: {every_seconds: 86400, timezone: Europe/Paris, message: Go}}"
    (warning,) = load_crew(lab.write(CREW + schedules, CODE)).warnings
    assert "schedules.daily.timezone" in warning and "Use cron" in warning


async def test_the_client_refuses_a_bad_schedule_and_stores_nothing(lab):
    await lab.serve(CREW, CODE)
    attempts = [
        lab.client.schedule(lab.name, "a", "Go", cron="soon"),
        lab.client.schedule(lab.name, "a", "Go", cron=YEARLY, timezone="Mars"),
        lab.client.schedule(lab.name, "a", cron=YEARLY),
        lab.client.schedule(lab.name, "a b", "Go", cron=YEARLY),
        lab.client.schedule(lab.name, "a", "Go", cron=YEARLY, input=object()),
        lab.client.schedule(lab.name, "a", "x" * 300_000, cron=YEARLY),
    ]
    errors = await asyncio.gather(*attempts, return_exceptions=True)
    assert [type(error) for error in errors] == [*[UsageError] * 5, LimitError]
    assert await lab.redis.exists(f"sc1:{{crew:{lab.name}}}:schedules") == 0
