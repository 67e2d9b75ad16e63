"""Compiling what a crew does with nobody watching: its `schedules`, and its webhooks under `notify`."""

from __future__ import annotations

from urllib.parse import urlsplit

from steadycrew.core.base import changed
from steadycrew.core.errors import MissingKeyError, UsageError
from steadycrew.core.requests import check_request, unstored_request
from steadycrew.core.settings.notify import EventType
from steadycrew.core.settings.schedules import SENT, ScheduleSettings
from steadycrew.crew.file.schema import name_fault
from steadycrew.crew.file.source import CrewSource


def schedules_of(source: CrewSource, timezone: str) -> dict[str, ScheduleSettings]:
    for name, schedule in source.file.schedules.items():
        if fault := name_fault(name):
            source.problems.add(("schedules", name), fault)
        if schedule.every_seconds and schedule.timezone:
            source.problems.warn(
                ("schedules", name, "timezone"),
                "this doesn't move the times of every_seconds, which are in UTC. Use cron for local times.",
            )
        try:
            request = unstored_request(schedule.model_dump(include=SENT))
            check_request("scheduled", request, takes_input=source.file.pse is not None)
        except UsageError as error:
            source.problems.add(("schedules", name), error.message)
    return {
        name: changed(one, timezone=one.timezone or timezone) for name, one in source.file.schedules.items()
    }


def webhooks_of(source: CrewSource) -> dict[str, list[EventType]]:
    events: dict[str, list[EventType]] = {}
    for index, webhook in enumerate(source.file.notify):
        try:
            url = source.environment.expand_secrets(webhook.url).strip()
        except MissingKeyError:  # Reading the file has reported that.
            continue
        if url and not _is_http(url):
            source.problems.add(
                ("notify", index, "url"), "this must be an address such as https://host/path."
            )
        elif url:
            events[webhook.id] = list(dict.fromkeys([*events.get(webhook.id, []), *webhook.events]))
    return events


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
