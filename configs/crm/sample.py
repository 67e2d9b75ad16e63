"""Make a CRM of made-up people, with every defect that crm-qa looks for.

Usage: python configs/crm/sample.py crm.db
"""

from __future__ import annotations

import argparse
import random
import sqlite3
from contextlib import closing
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

SCHEMA = """
CREATE TABLE contacts (
    id INTEGER PRIMARY KEY, name TEXT, "group" TEXT, target_frequency_days INTEGER,
    wechat_id TEXT, wechat_id_clean TEXT);
CREATE TABLE contact_records (
    contact_id INTEGER, contact_date TEXT, content TEXT, follow_up_date TEXT, follow_up_note TEXT,
    created_at TEXT);
CREATE TABLE chat_messages (contact_id INTEGER, sent_at TEXT, direction TEXT, content TEXT);
"""

_GIVEN = "Ada Ben Cleo Dev Elif Finn Gita Hugo Ines Jon Kira Leo Mina Noor Omar Pia Quinn Rosa"
_NAMES = [f"{given} {family}" for family in ("Sample", "Example") for given in _GIVEN.split()] + [
    f"示例{stem}" for stem in "甲乙丙丁"
]
_GROUPS = (("friends", 21), ("colleagues", 30), ("family", 7), ("friends", 14), ("clients", 45))
# Days since each contact's last interaction. Those past the end of the list have none.
_SILENCES = [0, 1, 2, 3, 4, 1, 6, 8, 9, 11, 13, 15, 18, 21, 24, 27, 30, 31, 36, 42, 47, 55, 63, 70, 84, 96]
_SILENCES += [110, 125, 140, 170, 200, 260, 310, 365, 12, 5, 16, 58]
# A contact's number: days until the follow-up, and its note.
_FOLLOW_UPS = {
    14: (-12, "Send the reading list"),
    20: (-3, "Ask how the move went"),
    8: (0, "Confirm the lunch booking"),
    37: (2, "问一下新工作的情况"),
    11: (7, ""),
    3: (20, "Plan the birthday dinner"),
}
_CHATS = (
    ("Caught up about work", "How is the new project going?", "Busy, but we ship next month."),
    ("Talked about books", "Did you finish that novel?", "Last night! What should I read next?"),
    ("Made weekend plans", "Up for a hike some weekend?", "Yes, once the rain stops."),
    ("Swapped recipes", "I tried your dumpling recipe.", "And? Did they hold together?"),
    ("Talked about flats", "Any luck with the flat hunt?", "We have another viewing soon."),
    ("Arranged lunch", "Lunch near the station some time?", "Gladly. You pick the place."),
)
_CHINESE_CHATS = (
    ("聊了近况", "最近忙什么呢？", "刚换了工作，还在适应。"),
    ("约了吃饭", "有空一起吃个饭吧。", "好呀，等我忙完这阵。"),
)


class _Writer:
    def __init__(self, connection: sqlite3.Connection, today: date) -> None:
        self.execute = connection.execute
        self.today = today

    def day(self, ago: int) -> str:
        return (self.today - timedelta(ago)).isoformat()

    def record(self, contact: int, day: str, content: str, due: str | None = None, note: str = "") -> None:
        row = (contact, day, content, due, note, f"{day} 18:00:00")
        self.execute("INSERT INTO contact_records VALUES (?, ?, ?, ?, ?, ?)", row)

    def chat(self, contact: int | None, sent_at: str, direction: str, content: str) -> None:
        self.execute("INSERT INTO chat_messages VALUES (?, ?, ?, ?)", (contact, sent_at, direction, content))


def fill(connection: sqlite3.Connection, today: date, seed: int = 1) -> None:
    """Create the tables in an empty database. The seed changes the history, never the defects."""
    connection.executescript(SCHEMA)
    writer = _Writer(connection, today)
    chance = random.Random(seed)
    for number, name in enumerate(_NAMES, 1):
        group, frequency = _GROUPS[number % len(_GROUPS)]
        handle = f"wxid_sample{number:02}"
        row = (number, name, group, frequency, handle, handle)
        writer.execute("INSERT INTO contacts VALUES (?, ?, ?, ?, ?, ?)", row)
        if number <= len(_SILENCES):
            _write_history(writer, number, _CHATS if name.isascii() else _CHINESE_CHATS, chance)
    _plant_defects(writer)
    connection.commit()


def _write_history(
    writer: _Writer, contact: int, chats: tuple[tuple[str, str, str], ...], chance: random.Random
) -> None:
    def pick(size: int) -> int:
        # Only random() is promised to give the same numbers in every version of Python.
        return int(chance.random() * size)

    ago = _SILENCES[contact - 1]
    first = pick(len(chats))
    for visit in range(2 + pick(5)):
        summary, question, answer = chats[(first + visit) % len(chats)]
        day, hour = writer.day(ago), 6 + pick(6)
        writer.chat(contact, f"{day} {hour:02}:{pick(30):02}:00", "out", question)
        writer.chat(contact, f"{day} {hour:02}:{30 + pick(30)}:00", "in", answer)
        if visit == 0 and contact in _FOLLOW_UPS:
            days, note = _FOLLOW_UPS[contact]
            writer.record(contact, day, summary, writer.day(-days), note)
        else:
            writer.record(contact, day, summary)
        ago += 5 + pick(30)


def _plant_defects(writer: _Writer) -> None:
    add = "INSERT INTO contacts VALUES (?, ?, NULL, NULL, ?, ?)"
    # Imported twice; the third differs until it is cleaned.
    writer.execute(add, (41, "Sam Sample", "wxid_sample01", "wxid_sample01"))
    writer.execute(add, (42, "Tara Sample", "wxid_sample02", "wxid_sample02"))
    writer.execute(add, (43, "Sam Example", "WXID_Sample03", "wxid_sample03"))
    for unnamed in range(44, 49):
        handle = f"wxid_sample{unnamed}"
        writer.execute(add, (unnamed, handle, handle, handle))
    writer.execute("UPDATE contacts SET wechat_id_clean = NULL WHERE id BETWEEN 25 AND 30")
    for ago in range(40, 53):
        writer.chat(901, f"{writer.day(ago)} 09:00:00", "in", "From a contact who was deleted")
    for ago in range(40, 44):
        writer.record(902, writer.day(ago), "About a contact who was deleted")
    for ago in range(7):
        writer.chat(None, f"{writer.day(ago)} 10:00:00", "in", "From an unknown sender")
    for never_recorded in (39, 44):
        writer.chat(never_recorded, f"{writer.day(9)} 10:00:00", "in", "Nice to meet you")
    for minute in range(3):
        writer.chat(2, f"{writer.day(1)} 12:0{minute}:00", "in", "")
    writer.record(5, writer.day(-365), "The year was mistyped")
    writer.record(6, "1970-01-01", "The date was lost in an import")
    writer.record(7, writer.day(6), "")
    writer.record(9, writer.day(9), " ")
    writer.record(10, writer.day(500), "Met in person")
    writer.record(40, writer.day(0), "Met for the first time")


def main() -> None:
    parser = argparse.ArgumentParser(description="Make a sample CRM with planted defects.")
    parser.add_argument("path", type=Path, help="the SQLite file to create")
    parser.add_argument("--today", type=date.fromisoformat, default=datetime.now(UTC).date())
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    if arguments.path.exists():
        parser.error(f"{arguments.path} exists. Delete it, or choose another path.")
    arguments.path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(arguments.path)) as connection:
        fill(connection, arguments.today, arguments.seed)
    print(f"Wrote a sample CRM to {arguments.path}")


if __name__ == "__main__":
    main()
