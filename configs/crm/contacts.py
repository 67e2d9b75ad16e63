"""Each contact's interactions and open follow-up."""

from __future__ import annotations

import sqlite3
from collections import Counter
from dataclasses import dataclass, field
from datetime import date
from typing import Any

from .database import one_line, written_day
from .inputs import Inputs


@dataclass
class Contact:
    id: Any
    name: str
    group: str
    target_frequency_days: Any
    interactions: list[date] = field(default_factory=list)
    follow_up: date | None = None
    note: str = ""

    def facts(self, today: date) -> dict[str, Any]:
        last = max(self.interactions, default=None)
        return {
            "name": self.name,
            "group": self.group,
            "last_interaction": last.isoformat() if last else None,
            "days_since": (today - last).days if last else None,
        }

    def follow_up_facts(self, today: date) -> dict[str, Any]:
        assert self.follow_up
        late = (today - self.follow_up).days
        return self.facts(today) | {
            "follow_up_date": self.follow_up.isoformat(),
            "days_overdue" if late > 0 else "due_in_days": abs(late),
            "note": self.note,
        }


def read_contacts(connection: sqlite3.Connection, inputs: Inputs) -> list[Contact]:
    """An interaction is a record dated up to today. The newest record that sets a follow-up wins."""
    contacts = {
        row[0]: Contact(row[0], one_line(row[1]), one_line(row[2]) or "ungrouped", row[3])
        for row in connection.execute('SELECT id, name, "group", target_frequency_days FROM contacts')
    }
    _make_names_distinct(list(contacts.values()))
    records = connection.execute(
        "SELECT contact_id, contact_date, follow_up_date, follow_up_note FROM contact_records"
        " ORDER BY created_at"
    )
    dated = [(written_day(row[1], inputs.zone), row) for row in records]
    for day, (contact_id, _, due, note) in sorted(dated, key=lambda pair: pair[0] or date.min):
        if contact := contacts.get(contact_id):
            if day and day <= inputs.today:
                contact.interactions.append(day)
            if follow_up := written_day(due, inputs.zone):
                contact.follow_up, contact.note = follow_up, one_line(note)
    return list(contacts.values())


def needing_follow_up(contacts: list[Contact], today: date) -> list[Contact]:
    """Those overdue or due within seven days, the earliest first."""
    due = [contact for contact in contacts if contact.follow_up and (contact.follow_up - today).days <= 7]
    return sorted(due, key=lambda contact: (contact.follow_up, contact.name))


def _make_names_distinct(contacts: list[Contact]) -> None:
    """A report is checked by name, so a name can't be shared, or be mistaken for a number."""
    uses = Counter(contact.name for contact in contacts)
    groups = {contact.group.casefold() for contact in contacts if contact.group}
    for contact in contacts:
        if (
            uses[contact.name] > 1
            or contact.name.casefold() in groups
            or not any(map(str.isalpha, contact.name))
        ):
            contact.name = f"{contact.name or 'Contact'} #{contact.id}"
