"""The shop's database: a SQLite file, filled with sample orders when it is first opened."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from platformdirs import user_data_path

SCHEMA = """
CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY, item TEXT NOT NULL, cents INTEGER NOT NULL);
CREATE TABLE IF NOT EXISTS refunds (
    idempotency_key TEXT PRIMARY KEY,
    order_id INTEGER NOT NULL REFERENCES orders,
    cents INTEGER NOT NULL,
    approved_by TEXT,
    made_at TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP
);
"""
SAMPLE_ORDERS = [
    (1041, "Coffee filters", 1250),
    (1042, "Espresso grinder", 12900),
    (1043, "Pour-over kettle", 7400),
    (1044, "Milk jug", 1900),
    (1045, "Espresso machine", 64900),
]


def database_path() -> Path:
    """$SUPPORT_DB, or support.db beside the local servers' data."""
    home = Path(os.environ.get("STEADYCREW_HOME") or user_data_path("steadycrew"))
    return Path(os.environ.get("SUPPORT_DB") or home / "support.db").expanduser()


@contextmanager
def transaction() -> Iterator[sqlite3.Connection]:
    path = database_path()
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path, timeout=30)) as database, database:
        database.executescript(SCHEMA)
        database.execute("BEGIN IMMEDIATE")
        if not database.execute("SELECT 1 FROM orders").fetchone():
            database.executemany("INSERT INTO orders VALUES (?, ?, ?)", SAMPLE_ORDERS)
        yield database
