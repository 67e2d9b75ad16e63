"""Run the checks on a database."""

from __future__ import annotations

import sqlite3
from collections import Counter, defaultdict
from datetime import date
from typing import Any

from crm.database import one_line, sent_time, written_day
from crm.inputs import Inputs

from .checks import CHECKS

_SAMPLES = 3


class _Tally:
    def __init__(self, today: date) -> None:
        self.today = today
        self.counts: Counter[str] = Counter()
        self.samples: dict[str, list[str]] = defaultdict(list)

    def add(self, check: str, sample: str) -> None:
        self.counts[check] += 1
        if len(self.samples[check]) < _SAMPLES and sample not in self.samples[check]:
            self.samples[check].append(sample)

    def check_day(self, day: date | None, sample: str) -> None:
        if day is None:
            self.add("unreadable_dates", sample)
        elif day > self.today:
            self.add("future_dates", sample)
        elif day.year < 2000:
            self.add("dates_before_2000", sample)


def scan(connection: sqlite3.Connection, inputs: Inputs) -> tuple[dict[str, int], list[dict[str, Any]]]:
    """The number of rows in each table, and a finding for each check."""
    tally = _Tally(inputs.today)
    contacts = _scan_contacts(connection, tally)
    chat_days = _scan_chats(connection, inputs, contacts, tally)
    _scan_records(connection, inputs, contacts, chat_days, tally)
    summary = {
        table: connection.execute(f"SELECT count(*) FROM {table}").fetchone()[0]
        for table in ("contacts", "contact_records", "chat_messages")
    }
    return summary, [
        {
            "check": key,
            "severity": check.severity,
            "count": tally.counts[key],
            "description": check.chinese if inputs.language == "zh" else check.english,
            "samples": tally.samples[key],
        }
        for key, check in CHECKS.items()
    ]


def _scan_contacts(connection: sqlite3.Connection, tally: _Tally) -> set[Any]:
    contacts = set()
    uses: Counter[tuple[str, str]] = Counter()
    for contact, *texts in connection.execute("SELECT id, name, wechat_id, wechat_id_clean FROM contacts"):
        contacts.add(contact)
        name, handle, clean = map(one_line, texts)
        uses.update([("duplicate_wechat_id", handle), ("duplicate_clean_id", clean)])
        if name and name in (handle, clean):
            tally.add("unchanged_names", name)
        if handle and not clean:
            tally.add("missing_clean_id", handle)
    for (check, handle), count in uses.items():
        if handle and count > 1:
            tally.add(check, handle)
    return contacts


def _scan_chats(
    connection: sqlite3.Connection, inputs: Inputs, contacts: set[Any], tally: _Tally
) -> dict[Any, set[int]]:
    chat_days: dict[Any, set[int]] = {}
    for contact, sent_at, content in connection.execute(
        "SELECT contact_id, sent_at, content FROM chat_messages"
    ):
        sent = sent_time(sent_at, inputs.zone)
        day = sent.date() if sent else None
        sample = _row("message", contact, day)
        tally.check_day(day, sample)
        if not one_line(content):
            tally.add("empty_chats", sample)
        if not one_line(contact):
            tally.add("chats_without_contact", sample)
        elif contact not in contacts:
            tally.add("orphan_chats", sample)
        else:
            chat_days.setdefault(contact, set()).update([day.toordinal()] if day else [])
    return chat_days


def _scan_records(
    connection: sqlite3.Connection,
    inputs: Inputs,
    contacts: set[Any],
    chat_days: dict[Any, set[int]],
    tally: _Tally,
) -> None:
    recorded = set()
    for contact, written, content in connection.execute(
        "SELECT contact_id, contact_date, content FROM contact_records"
    ):
        recorded.add(contact)
        day = written_day(written, inputs.zone)
        sample = _row("record", contact, day)
        tally.check_day(day, sample)
        if not one_line(content):
            tally.add("empty_records", sample)
        if contact not in contacts:
            tally.add("orphan_records", sample)
        elif (
            day
            and (days := chat_days.get(contact))
            and days.isdisjoint(day.toordinal() + n for n in (-1, 0, 1))
        ):
            tally.add("records_far_from_chats", sample)
    for contact in chat_days:
        if contact not in recorded:
            tally.add("chats_without_record", f"contact #{contact}")


def _row(kind: str, contact: object, day: date | None) -> str:
    return kind + (f" of contact #{contact}" if one_line(contact) else "") + (f" on {day}" if day else "")
