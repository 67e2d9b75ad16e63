"""Putting a cron line into Temporal's terms, so that it means what it means to Debian's cron.

Temporal reads cron lines too, but differs in three ways. A day must match both the day of the month and the
day of the week. A time that the clocks skip is dropped. And a time that they repeat may fire twice.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import takewhile
from zoneinfo import ZoneInfo

from cronsim import CronSim
from temporalio.client import ScheduleCalendarSpec, ScheduleIntervalSpec, ScheduleRange, ScheduleSpec

from steadycrew.core.settings.schedules import ScheduleSettings

# The changes of the clocks are dealt with one by one, this far ahead.
_YEARS_AHEAD = 20
_DAY = timedelta(days=1)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
# An interval that is this long comes round only once.
_ONCE = timedelta(days=200 * 365)


def spec_of(settings: ScheduleSettings, now: datetime) -> ScheduleSpec:
    if settings.cron is None:
        return ScheduleSpec(intervals=[ScheduleIntervalSpec(timedelta(seconds=settings.every_seconds or 0))])
    zone = ZoneInfo(settings.timezone or "UTC")
    calendars, instants, skipped = _calendars(settings.cron), list[datetime](), []
    # A line with a star for its minute or hour follows real time, and so runs through a repeated hour.
    has_fixed_times = not any(field.startswith("*") for field in settings.cron.split()[:2])
    for day in _days_of_changes(zone, now) if has_fixed_times else ():
        for local in _times_around(settings.cron, day, zone):
            first, second = (local.replace(tzinfo=zone, fold=fold).astimezone(UTC) for fold in (0, 1))
            if first > second:  # The clocks skip it, so it fires as soon as they have changed.
                instants.append(_change_between(second, first, zone))
            elif first < second:
                # A skip goes by the local time, and so removes both. The first comes back a second later.
                skipped.append(_calendar_of(local))
                instants.append(first + timedelta(seconds=1))
    intervals = [ScheduleIntervalSpec(_ONCE, instant - _EPOCH) for instant in dict.fromkeys(instants)]
    return ScheduleSpec(calendars=calendars, intervals=intervals, skip=skipped, time_zone_name=zone.key)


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
