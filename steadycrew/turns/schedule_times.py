"""Putting a cron line into Temporal's terms, so that it means what it means to Debian's cron.

Temporal reads cron lines too, but differs in three ways. A day must match both the day of the month and the
day of the week. A time that the clocks skip is dropped. And a time that they repeat may fire twice.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import takewhile
from operator import gt
from typing import NamedTuple
from zoneinfo import ZoneInfo

from cronsim import CronSim
from temporalio.client import ScheduleCalendarSpec, ScheduleIntervalSpec, ScheduleRange, ScheduleSpec

from steadycrew.core.settings.schedules import ScheduleSettings

# The changes of the clocks are dealt with one by one, this far ahead and up to this many times in all.
_YEARS_AHEAD, _MOST_FIXES = 20, 1000
_DAY = timedelta(days=1)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class _Fix(NamedTuple):
    """An instant at which to fire, around a change of the clocks, and any local time at which not to."""

    fire_at: datetime
    in_place_of: datetime | None = None


def spec_of(settings: ScheduleSettings, now: datetime) -> ScheduleSpec:
    if settings.cron is None:
        return ScheduleSpec(intervals=[ScheduleIntervalSpec(timedelta(seconds=settings.every_seconds or 0))])
    zone = ZoneInfo(settings.timezone or "UTC")
    fixes = [fix for day in _days_of_changes(zone, now) for fix in _fixes(settings.cron, day, zone)]
    fixes = list(dict.fromkeys(fixes))[:_MOST_FIXES]
    return ScheduleSpec(
        calendars=_calendars(settings.cron),
        # Intervals count from the epoch, in real time. So each of these names an instant, and comes round
        # again only after fifty years. A calendar couldn't tell the two halves of a repeated hour apart.
        intervals=[ScheduleIntervalSpec(fix.fire_at - _EPOCH) for fix in fixes],
        skip=[_calendar_of(fix.in_place_of) for fix in fixes if fix.in_place_of],
        time_zone_name=zone.key,
    )


def _fixes(line: str, day: datetime, zone: ZoneInfo) -> Iterator[_Fix]:
    # A line with a star for its minute or hour follows real time, through a skipped or a repeated hour.
    has_fixed_times = not any(field.startswith("*") for field in line.split()[:2])
    skips_days = line.split()[2:] != ["*"] * 3
    for local in _times_around(line, day, zone):
        first, second = _readings(local, zone)
        if first == second and skips_days and gt(*_readings(local.replace(hour=0, minute=0), zone)):
            yield _Fix(first)  # When Temporal looks for the next day, it misses one with no midnight.
        elif first > second and has_fixed_times:  # The clocks skip it, so it fires once they have changed.
            yield _Fix(_change_between(second, first, zone))
        elif first < second and has_fixed_times:
            # A skip goes by the local time, and so removes both. The first comes back a second later.
            yield _Fix(first + timedelta(seconds=1), in_place_of=local)


def _readings(local: datetime, zone: ZoneInfo) -> list[datetime]:
    """The instant of a local time by the offset before a change of the clocks, and by the one after it."""
    return [local.replace(tzinfo=zone, fold=fold).astimezone(UTC) for fold in (0, 1)]


def _calendars(line: str) -> list[ScheduleCalendarSpec]:
    cron = CronSim(line, _EPOCH)
    any_day = ScheduleCalendarSpec(
        minute=_ranges(cron.minutes), hour=_ranges(cron.hours), month=_ranges(cron.months), comment=line
    )
    days, weekdays = _ranges(cron.days), _ranges(day % 7 for day in cron.weekdays if isinstance(day, int))
    if cron.day_and:
        return [replace(any_day, day_of_month=days, day_of_week=weekdays)]
    return [replace(any_day, day_of_month=days), replace(any_day, day_of_week=weekdays)]


def _ranges(values: Iterable[int]) -> list[ScheduleRange]:
    ranges: list[ScheduleRange] = []
    for value in sorted(set(values)):
        start = ranges.pop().start if ranges and ranges[-1].end == value - 1 else value
        ranges.append(ScheduleRange(start, value))
    return ranges


def _calendar_of(local: datetime) -> ScheduleCalendarSpec:
    parts = {
        "year": local.year,
        "month": local.month,
        "day_of_month": local.day,
        "hour": local.hour,
        "minute": local.minute,
    }
    return replace(ScheduleCalendarSpec(), **{name: _ranges([value]) for name, value in parts.items()})  # type: ignore[arg-type]


def _days_of_changes(zone: ZoneInfo, now: datetime) -> Iterator[datetime]:
    """The start of each 24 hours within which the zone's clocks change."""
    for number in range(-1, _YEARS_AHEAD * 366):
        day = now + number * _DAY
        if day.astimezone(zone).utcoffset() != (day + _DAY).astimezone(zone).utcoffset():
            yield day


def _times_around(line: str, day: datetime, zone: ZoneInfo) -> Iterator[datetime]:
    """The times on the wall clock that the line names, whether or not the clock will show them."""
    start = day.astimezone(zone).replace(tzinfo=None) - _DAY
    return takewhile(lambda time: time < start + 3 * _DAY, CronSim(line, start))


def _change_between(before: datetime, after: datetime, zone: ZoneInfo) -> datetime:
    while before.astimezone(zone).utcoffset() != after.astimezone(zone).utcoffset():
        before += timedelta(minutes=1)
    return before
