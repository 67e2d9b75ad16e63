"""The tool query_sql. SQLite's own authorizer keeps it read-only, so no SQL is parsed here."""

from __future__ import annotations

import json
import sqlite3
import time
from contextlib import closing
from pathlib import Path

from langchain_core.tools import BaseTool, StructuredTool, ToolException

from steadycrew.core.settings.builtin_tools import BuiltinSettings

_READS = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_RECURSIVE}
_READING_PRAGMAS = {
    "table_list",
    "table_info",
    "table_xinfo",
    "index_list",
    "index_info",
    "foreign_key_list",
    "data_version",
}
# SQLite checks the time limit only between instructions. This keeps a single one from taking long to build a
# huge value.
_MAX_VALUE_BYTES = 16_000_000


def query_sql_tool(database: Path, settings: BuiltinSettings) -> BaseTool:
    def query_sql(sql: str) -> str:
        """Run one read-only SQLite query, and get JSON: columns, rows, and whether rows were left out.
        To see the tables, run: SELECT sql FROM sqlite_master

        Args:
            sql: One SELECT or WITH statement.
        """
        if not database.is_file():
            raise ToolException(f"The database {database.name} does not exist. Check the `database` setting.")
        try:
            with closing(_connect(database, settings.sql_timeout_seconds)) as connection:
                return _as_json(connection.execute(sql), settings)
        except sqlite3.Error as error:
            raise ToolException(_explain(error, settings)) from None

    return StructuredTool.from_function(query_sql, parse_docstring=True)


def _connect(database: Path, seconds: float) -> sqlite3.Connection:
    deadline = time.monotonic() + seconds
    # mode=ro is used and not immutable=1, which would miss the rows that are still in the write-ahead log.
    connection = sqlite3.connect(
        f"{database.as_uri()}?mode=ro", uri=True, timeout=seconds, isolation_level=None
    )
    connection.text_factory = lambda data: data.decode(errors="replace")
    connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, _MAX_VALUE_BYTES)
    connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
    connection.set_progress_handler(lambda: time.monotonic() > deadline, 100)
    connection.set_authorizer(_authorize)
    return connection


def _authorize(action: int, first: str | None, second: str | None, *_: str | None) -> int:
    # To open a virtual table such as json_each, SQLite asks for leave to update the schema, though it never
    # does. Denying that would fail the query, so it is ignored.
    if action == sqlite3.SQLITE_UPDATE and first == "sqlite_master":
        return sqlite3.SQLITE_IGNORE
    allowed = (
        action in _READS
        or (action == sqlite3.SQLITE_FUNCTION and second not in ("load_extension", "fts3_tokenizer"))
        or (action == sqlite3.SQLITE_PRAGMA and str(first).lower() in _READING_PRAGMAS)
    )
    return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY


def _as_json(cursor: sqlite3.Cursor, settings: BuiltinSettings) -> str:
    rows: list[list[object]] = []
    size = 0
    note = None
    for row in cursor:
        values = [f"<{len(value):,} bytes>" if isinstance(value, bytes) else value for value in row]
        size += len(json.dumps(values, ensure_ascii=False).encode())
        if len(rows) == settings.max_rows:
            note = f"Only the first {len(rows):,} rows are shown. Filter, aggregate or use OFFSET."
            break
        if size > settings.max_output_bytes:
            note = f"The rows passed {settings.max_output_bytes:,} bytes. Select less, or use substr()."
            break
        rows.append(values)
    columns = [column[0] for column in cursor.description or ()]
    result = {"columns": columns, "rows": rows, "truncated": note is not None}
    return json.dumps(result | ({"note": note} if note else {}), ensure_ascii=False)


def _explain(error: sqlite3.Error, settings: BuiltinSettings) -> str:
    code = getattr(error, "sqlite_errorcode", None)
    if code == sqlite3.SQLITE_INTERRUPT:
        return f"The query was stopped after {settings.sql_timeout_seconds:g} s. Make it cheaper."
    if code in (sqlite3.SQLITE_AUTH, sqlite3.SQLITE_READONLY) or "not authorized" in str(error):
        return "The database is read-only. Send one SELECT or WITH statement that only reads."
    return f"The query failed: {error}"
