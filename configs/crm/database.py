"""Read-only access to a CRM's SQLite file."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import UTC, date, datetime, tzinfo

from steadycrew.errors import UsageError

from .inputs import Inputs
from .sample import fill

COLUMNS = {
    "contacts": "id name group target_frequency_days wechat_id wechat_id_clean",
    "contact_records": "contact_id contact_date content follow_up_date follow_up_note created_at",
    "chat_messages": "contact_id sent_at direction content",
}
RECORD_DATES = ("contact_records.contact_date", "contact_records.follow_up_date")


@contextmanager
def open_crm(inputs: Inputs) -> Iterator[sqlite3.Connection]:
    """Open the user's database, or else a sample in memory. Every query sees the same snapshot."""
    if inputs.db and not inputs.db.is_file():
        raise UsageError(f"There is no database at {inputs.db}. Correct db=, or leave it out for the sample.")
    # Not immutable=1, which would skip the rows that are still in the write-ahead log.
    address = f"{inputs.db.as_uri()}?mode=ro" if inputs.db else ":memory:"
    try:
        with closing(sqlite3.connect(address, uri=True)) as connection:
            if not inputs.db:
                fill(connection, inputs.today)
            connection.row_factory = sqlite3.Row
            connection.text_factory = lambda data: data.decode(errors="replace")
            connection.execute("BEGIN")
            if missing := _missing(connection):
                raise UsageError(
                    f"{inputs.db} lacks {', '.join(missing)}. Give db= a CRM with these tables: "
                    + "; ".join(f"{table}({', '.join(names.split())})" for table, names in COLUMNS.items())
                )
            yield connection
    except sqlite3.DatabaseError as error:
        raise UsageError(f"{inputs.db} can't be read: {error}. Give db= a readable SQLite file.") from None


def _missing(connection: sqlite3.Connection) -> list[str]:
    missing = []
    for table, names in COLUMNS.items():
        found = {row["name"].lower() for row in connection.execute(f"PRAGMA table_info({table})")}
        missing += [f"{table}.{name}" for name in names.split() if name not in found] if found else [table]
    return missing


def unreadable_dates(connection: sqlite3.Connection, *columns: str) -> dict[str, list[str]]:
    """The field of a task's data that lists which of `columns`, each table.name, have unreadable dates."""
    found = []
    for column in columns:
        values = connection.execute(f"SELECT {column} FROM {column.partition('.')[0]}")
        if any(one_line(value) and not written_day(value, UTC) for (value,) in values):
            found.append(column)
    return {"unreadable_dates_in": found} if found else {}


def one_line(value: object) -> str:
    return "" if value is None else " ".join(str(value).split())


def written_day(value: object, zone: tzinfo) -> date | None:
    """The day in a date column, which is local already unless it carries an offset."""
    moment = _moment(value, zone, zone)
    return moment.date() if moment else None


def sent_time(value: object, zone: tzinfo) -> datetime | None:
    """The local time of a `sent_at`, which is stored in UTC."""
    return _moment(value, UTC, zone)


def _moment(value: object, stored: tzinfo, zone: tzinfo) -> datetime | None:
    text = one_line(value)
    try:
        if text == "0" or (len(text) > 8 and text.replace(".", "", 1).isdigit()):
            unix = float(text)
            return datetime.fromtimestamp(unix / 1000 if unix > 1e11 else unix, zone)
        moment = datetime.fromisoformat(text.replace("/", "-"))
        return (moment if moment.tzinfo else moment.replace(tzinfo=stored)).astimezone(zone)
    except (ValueError, OverflowError, OSError):
        return None
