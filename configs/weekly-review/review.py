"""The week's figures."""

from __future__ import annotations

import sqlite3
from collections import Counter
from datetime import date, timedelta
from typing import Any

from crm.contacts import needing_follow_up, read_contacts
from crm.inputs import Inputs

_STALEST = 15
_FOLLOW_UPS = 20


def review(connection: sqlite3.Connection, inputs: Inputs) -> dict[str, Any]:
    today = inputs.today
    monday = today - timedelta(today.weekday())
    contacts = read_contacts(connection, inputs)
    met = [contact for contact in contacts if contact.interactions]
    days = [day for contact in met for day in contact.interactions]
    stale = [contact for contact in met if (today - max(contact.interactions)).days > 30]
    stale.sort(key=lambda contact: (max(contact.interactions), contact.name))
    follow_ups = [contact.follow_up_facts(today) for contact in needing_follow_up(contacts, today)]
    overdue = sum("days_overdue" in follow_up for follow_up in follow_ups)
    return {
        "week_start": monday.isoformat(),
        "metrics": {
            "total_contacts": len(contacts),
            "week_interactions": sum(day >= monday for day in days),
            "week_contacts": sum(max(contact.interactions) >= monday for contact in met),
            "streak": _streak(set(days), today),
            "month_contacts": sum(max(contact.interactions) >= today.replace(day=1) for contact in met),
            "new_contacts_this_week": sum(min(contact.interactions) >= monday for contact in met),
            "chat_messages_total": connection.execute("SELECT count(*) FROM chat_messages").fetchone()[0],
            "contact_records_total": connection.execute("SELECT count(*) FROM contact_records").fetchone()[0],
            "active_30d": len(met) - len(stale),
            "stale_30d": len(stale),
            "never_interacted": len(contacts) - len(met),
            "follow_up_overdue": overdue,
            "follow_up_due_7d": len(follow_ups) - overdue,
        },
        "stalest": [
            contact.facts(today) | {"target_frequency_days": contact.target_frequency_days}
            for contact in stale[:_STALEST]
        ],
        "follow_ups": follow_ups[:_FOLLOW_UPS],
        "groups": dict(Counter(contact.group for contact in contacts).most_common()),
    }


def _streak(days: set[date], today: date) -> int:
    # Today isn't over, so it can't have broken the streak yet.
    last = today if today in days else today - timedelta(1)
    length = 0
    while last - timedelta(length) in days:
        length += 1
    return length
