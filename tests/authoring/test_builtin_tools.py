import asyncio
import json
import sqlite3
from contextlib import closing, suppress

import psutil
import pytest
from langchain_core.tools import ToolException

from steadycrew.authoring.builtin_tools import NAMES, builtin_tool
from steadycrew.core.settings.builtin_tools import BuiltinSettings
from steadycrew.errors import CrewError


@pytest.fixture
def tool(tmp_path):
    def build(name, **settings):
        return builtin_tool(name, BuiltinSettings(root="root", database="my data#1.db", **settings), tmp_path)

    return build


@pytest.fixture
def database(tmp_path):
    """Stays open, so that its rows stay in the write-ahead log."""
    with closing(sqlite3.connect(tmp_path / "my data#1.db")) as connection:
        connection.executescript("PRAGMA journal_mode=WAL; CREATE TABLE t(n); INSERT INTO t VALUES (1), (2)")
        yield connection


def test_every_name_builds_a_described_tool(tool):
    for name in NAMES:
        assert tool(name).name == name
        assert all(argument["description"] for argument in tool(name).args.values())


def test_a_missing_setting_or_unknown_name_fails_at_load(tmp_path):
    with pytest.raises(CrewError, match="Set `database`"):
        builtin_tool("query_sql", BuiltinSettings(), tmp_path)
    with pytest.raises(CrewError, match="read_file"):
        builtin_tool("read", BuiltinSettings(), tmp_path)


def test_writing_makes_folders_and_keeps_permissions(tool, tmp_path):
    tool("write_file").invoke({"path": "a/b.txt", "content": "old"})
    file = tmp_path / "root/a/b.txt"
    file.chmod(0o600)
    tool("write_file").invoke({"path": "./a/b.txt", "content": "你好"})
    assert tool("read_file").invoke({"path": "a/b.txt"}) == "你好"
    assert file.stat().st_mode & 0o777 == 0o600
    assert list(file.parent.iterdir()) == [file]


@pytest.mark.parametrize("name", ["read_file", "write_file"])
@pytest.mark.parametrize(
    "path",
    ["../root2/x", "{tmp}/root2/x", "{tmp}/root/ok", "link", "out/x", "dangling", "loop/../link", "twisted"]
    + [".env", ".git/config", "alias", "", ".", "a\0b"],
)
def test_files_outside_the_root_or_hidden_are_refused(tool, tmp_path, name, path):
    root = tmp_path / "root"
    files = [tmp_path / "root2/x", root / ".env", root / ".git/config", root / "ok"]
    for file in files:
        file.parent.mkdir(exist_ok=True)
        file.write_text("kept")
    links = {"link": "../root2/x", "out": "../root2", "dangling": "../root2/new", "alias": ".env"}
    for link, target in (links | {"loop": "loop", "twisted": "loop/../link"}).items():
        (root / link).symlink_to(target)
    with pytest.raises(ToolException):
        tool(name).invoke({"path": path.format(tmp=tmp_path), "content": "changed"})
    assert {file.read_text() for file in files} == {"kept"}
    assert not (tmp_path / "root2/new").exists()


def test_files_have_a_size_limit(tool):
    tool("write_file").invoke({"path": "a", "content": "12345"})
    for name in ("read_file", "write_file"):
        with pytest.raises(ToolException, match="^a: .*limit of 4"):
            tool(name, max_file_bytes=4).invoke({"path": "a", "content": "12345"})


@pytest.mark.parametrize(
    "sql, rows",
    [
        ("WITH x AS (SELECT n FROM t) SELECT sum(n) FROM x;", [[3]]),
        ("SELECT 'drop table', x'0001'", [["drop table", "<2 bytes>"]]),
        ("SELECT value FROM json_each('[7]')", [[7]]),
        ("SELECT name FROM pragma_table_info('t')", [["n"]]),
    ],
)
def test_queries_read_rows_still_in_the_log(tool, database, sql, rows):
    assert json.loads(tool("query_sql").invoke({"sql": sql}))["rows"] == rows


@pytest.mark.parametrize(
    "sql",
    [
        "DELETE FROM t",
        "WITH x AS (SELECT 1) INSERT INTO t SELECT * FROM x",
        "SELECT 1; DROP TABLE t",
        "CREATE TEMP TABLE u(n)",
        "UPDATE sqlite_master SET name = 'u'",
        "ATTACH '{tmp}/other.db' AS other",
        "VACUUM INTO '{tmp}/other.db'",
        "PRAGMA journal_mode=DELETE",
    ],
)
def test_anything_but_reading_is_refused(tool, database, tmp_path, sql):
    with pytest.raises(ToolException):
        tool("query_sql").invoke({"sql": sql.format(tmp=tmp_path)})
    assert database.execute("SELECT count(*) FROM t").fetchone() == (2,)
    assert not (tmp_path / "other.db").exists()


def test_queries_have_row_size_and_time_limits(tool, database):
    endless = "WITH RECURSIVE c(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM c) SELECT {} FROM c"
    for limit in ({"max_rows": 2}, {"max_output_bytes": 7}):
        result = json.loads(tool("query_sql", **limit).invoke({"sql": endless.format("n")}))
        assert result["rows"] == [[1], [2]] and result["truncated"]
    assert not json.loads(tool("query_sql", max_rows=2).invoke({"sql": "SELECT n FROM t"}))["truncated"]
    with pytest.raises(ToolException, match="stopped after 0.1 s"):
        tool("query_sql", sql_timeout_seconds=0.1).invoke({"sql": endless.format("count(*)")})


def test_a_missing_database_is_not_created(tool, tmp_path):
    with pytest.raises(ToolException, match="does not exist"):
        tool("query_sql").invoke({"sql": "SELECT 1"})
    assert not list(tmp_path.iterdir())


def test_a_command_gets_the_root_and_a_clean_environment(tool, tmp_path, monkeypatch):
    monkeypatch.setenv("MADE_UP_KEY", "hidden")
    result = tool("run_bash").invoke({"command": 'pwd; cat; echo "key=$MADE_UP_KEY" >&2; exit 3'})
    assert result == f"Exit code 3\n{tmp_path / 'root'}\nkey=\n"


async def test_output_is_capped(tool):
    result = await tool("run_bash", max_output_bytes=4).ainvoke({"command": "yes | head -c 1000004"})
    assert result == "Exit code 0\ny\ny\n\n[1,000,000 more bytes not shown]"


@pytest.mark.parametrize("ending", ["exit", "timeout", "cancel"])
async def test_children_end_with_the_command(tool, tmp_path, ending):
    command = "sleep 20 & echo $! > new; mv new pid" + ("" if ending == "exit" else "; wait")
    bash = tool("run_bash", bash_timeout_seconds=1 if ending == "timeout" else 15)
    call = asyncio.create_task(bash.ainvoke({"command": command}))
    async with asyncio.timeout(10):
        while not (tmp_path / "root/pid").exists():
            await asyncio.sleep(0.02)
        if ending == "cancel":
            call.cancel()
        (result,) = await asyncio.gather(call, return_exceptions=True)
        with suppress(psutil.NoSuchProcess):
            child = psutil.Process(int((tmp_path / "root/pid").read_text()))
            while child.status() != psutil.STATUS_ZOMBIE:
                await asyncio.sleep(0.02)
    assert isinstance(
        result, {"exit": str, "timeout": ToolException, "cancel": asyncio.CancelledError}[ending]
    )
