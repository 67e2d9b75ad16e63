"""The contacts to write to, each with the end of their chat."""

from __future__ import annotations

import heapq
import sqlite3
from datetime import tzinfo
from typing import Any

from crm.contacts import needing_follow_up, read_contacts
from crm.database import one_line, sent_time
from crm.inputs import Inputs

_MESSAGES = 10
_MESSAGE_CHARS = 500


def find_candidates(connection: sqlite3.Connection, inputs: Inputs, limit: int) -> dict[str, Any]:
    due = needing_follow_up(read_contacts(connection, inputs), inputs.today)
    return {
        "candidates": [
            contact.follow_up_facts(inputs.today)
            | {"messages": _messages(connection, contact.id, inputs.zone)}
            for contact in due[:limit]
        ],
        "left_out": len(due[limit:]),
    }


def _messages(connection: sqlite3.Connection, contact: object, zone: tzinfo) -> list[dict[str, str]]:
    rows = connection.execute(
        "SELECT sent_at, direction, content FROM chat_messages WHERE contact_id = ?", (contact,)
    )
    # Ordered here, since SQL would compare the text of times written in different formats.
    timed = (
        (sent.timestamp(), position, sent, one_line(direction), one_line(content))
        for position, (sent_at, direction, content) in enumerate(rows)
        if (sent := sent_time(sent_at, zone)) and one_line(content)
    )
    return [
        {"sent_at": f"{sent:%Y-%m-%d %H:%M}", "direction": direction, "content": content[:_MESSAGE_CHARS]}
        for _, _, sent, direction, content in reversed(heapq.nlargest(_MESSAGES, timed))
    ]
