"""A schedule as it is written, in a crew file or in a call of `Client.schedule`."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Annotated, Any, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from cronsim import CronSim, CronSimError
from pydantic import AfterValidator, ConfigDict, model_validator

from steadycrew.core.base import Content, Json, jsonable
from steadycrew.core.settings.sections import Count, Period, Setting
from steadycrew.core.suggestions import nearest

_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_FORM = 'Give five fields: minute, hour, day of the month, month and day of the week, as in "0 7 * * 1-5"'
_VALUES = (
    "The fields take 0-59, 0-23, a day that the month has, 1-12 or JAN-DEC, and 0-7 or SUN-SAT, and a range"
    " goes upwards"
)
# The fields that are `Client.send`'s own arguments.
SENT = {"message", "session_id", "user_id", "tenant_id", "input", "context", "max_steps"}


def check_timezone(zone: str) -> str:
    try:
        ZoneInfo(zone)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        hint = nearest(zone, available_timezones())
        is_offset = any(character.isdigit() for character in zone)
        hint = hint if "Did you" in hint and not is_offset else " Use a name such as Europe/Paris."
        raise ValueError(f'there is no time zone "{zone:.80}".{hint}') from None
    return zone


def _cron(written: str) -> str:
    line = _SHORTHANDS.get(written.strip().lower(), " ".join(written.split()))
    if len(line.split()) != 5:
        raise ValueError(f'"{written:.80}" is no cron line. {_FORM}')
    try:
        parsed = CronSim(line, datetime.now(UTC))
    except CronSimError as error:
        raise ValueError(f'"{written:.80}" has a {str(error).lower()}. {_VALUES}') from None
    if not all(isinstance(day, int) and day >= 0 for day in (*parsed.days, *parsed.weekdays)):
        raise ValueError(f'"{written:.80}" uses L, W or #, which Temporal has no form for. Name the days')
    return line


def _whole(seconds: float) -> float:
    if seconds % 1:
        raise ValueError("give a whole number of seconds")
    return seconds


class ScheduleSettings(Setting):
    """When to start a turn, and what to send. Give either `cron` or `every_seconds`.

    `timezone` is that of `cron`. By default it is the crew's.
    """

    model_config = ConfigDict(coerce_numbers_to_str=True)

    cron: Annotated[str, AfterValidator(_cron)] | None = None
    every_seconds: Annotated[Period, AfterValidator(_whole)] | None = None
    timezone: Annotated[str, AfterValidator(check_timezone)] | None = None
    message: Content = ""
    session_id: str | None = None
    user_id: str | None = None
    tenant_id: str | None = None
    input: Annotated[Any, AfterValidator(jsonable)] = None
    context: Annotated[Json, AfterValidator(jsonable)] = {}
    max_steps: Count | None = None

    @model_validator(mode="after")
    def _one_timing(self) -> Self:
        if (self.cron is None) == (self.every_seconds is None):
            raise ValueError("give either cron or every_seconds")
        return self
