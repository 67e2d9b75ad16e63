"""The open workflows of a stopped local Temporal, as rows of its SQLite file.

The file itself won't do: Temporal never updates the tables of a file that exists, so a later Temporal could
fail on it. These rows go into the tables that the installed Temporal has made.
"""

import base64
import gzip
import json
import sqlite3
from contextlib import closing

# Temporal also runs workflows of its own, in another namespace. They hold the machine's name.
_OURS = "namespace_id IN (SELECT id FROM namespaces WHERE name = 'default')"
_OUR_HISTORIES = f"tree_id IN (SELECT run_id FROM executions WHERE {_OURS})"
_TABLES = {
    "namespaces": "TRUE",
    "namespace_metadata": "TRUE",
    "shards": "TRUE",
    "executions": _OURS,
    "current_executions": _OURS,
    "history_tree": _OUR_HISTORIES,
    "history_node": _OUR_HISTORIES,
    "timer_info_maps": _OURS,
    "timer_tasks": "TRUE",
    "executions_visibility": "task_queue LIKE 'steadycrew.%'",
}


def _open(home):
    return closing(sqlite3.connect(home / "temporal" / "temporal.db"))


def dump(home, file):
    """No workflow may have a step under way."""
    tables = {}
    with _open(home) as database:
        for table, wanted in _TABLES.items():
            columns = [column[1] for column in database.execute(f"PRAGMA table_info({table})")]
            rows = database.execute(f"SELECT {', '.join(columns)} FROM {table} WHERE {wanted}").fetchall()
            tables[table] = {"columns": columns, "rows": rows}
    text = json.dumps(tables, default=lambda blob: {"base64": base64.b64encode(blob).decode()})
    file.write_bytes(gzip.compress(text.encode(), mtime=0))


def restore(home, file):
    """Temporal must have run in `home` once, so that its tables are there."""
    with _open(home) as database, database:
        for table, dumped in json.loads(gzip.decompress(file.read_bytes())).items():
            columns = dumped["columns"]
            database.execute(f"DELETE FROM {table}")
            database.executemany(
                f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})",
                [
                    [base64.b64decode(value["base64"]) if isinstance(value, dict) else value for value in row]
                    for row in dumped["rows"]
                ],
            )
