"""Which edits `--reload` notices, and what loading them does to the crew's modules. No server is needed."""

import importlib
import os
import sqlite3
import sys
import textwrap
import time
from functools import partial

import pytest

from steadycrew import load_crew
from steadycrew.errors import CrewError
from steadycrew.worker.open_crews import OpenCrews
from steadycrew.worker.reloading.watched import WatchedCrew
from tests.support.projects import SAYS, own_environment, write_project  # noqa: F401

FILES = {
    "crew.yaml": "python_path: [../common]\nagents: {clerk: {prompt_file: clerk.md, tools: [tools:price]}}",
    "clerk.md": "Be brief.",
    "script.yaml": "clerk: [{say: Hello}]",
    "tools.py": (
        "from helpers import rates\nimport reloaded_tax\n\ndef price() -> int:\n"
        '    """The price."""\n    import late\n    return rates.BASE + reloaded_tax.TAX + late.FEE\n'
    ),
    "helpers/rates.py": "BASE = 100",
    "late.py": "FEE = 1",
    "../common/reloaded_tax.py": "TAX = 10",
}


def save(path, text):
    """As most editors do: under another name, which is then renamed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.tmp")
    draft.write_text(text)
    os.replace(draft, path)


def edited(watched):
    return {path.name for path in watched.edits()}


async def accept(crew):
    """Stands for the worker."""


def price(crew):
    return crew.code.resolve("tools:price")()


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    yield
    for name in [name for name in sys.modules if name.startswith("reloaded_")]:
        del sys.modules[name]


@pytest.fixture
def watched(tmp_path):
    for name, text in FILES.items():
        save(tmp_path / "shop" / name, text)
    time.sleep(0.01)  # A file's clock may be coarser than ours.
    return WatchedCrew(partial(load_crew, tmp_path / "shop", scripted=True))


async def test_every_file_of_a_crew_counts_and_nothing_else_in_its_folder_does(watched):
    folder, first = watched.crew.folder, watched.crew
    assert price(first) == 111
    for name in (
        "notes.md",
        "report.json",
        "work/made.py",
        ".clerk.md.swp",
        "clerk.md~",
        "__pycache__/a.pyc",
    ):
        save(folder / name, "x")
    sqlite3.connect(folder / "ledger.db").execute("CREATE TABLE refunds (cents)").connection.close()
    assert edited(watched) == set()

    for name, text, holds in [
        ("clerk.md", "Be kind.", lambda crew: "Be kind." in crew.plan.dumps()),
        ("script.yaml", "clerk: [{say: Howdy}]", lambda crew: "Howdy" in crew.plan.dumps()),
    ]:
        save(folder / name, text)
        assert edited(watched) == {name}
        await watched.reload(accept)
        assert holds(watched.crew) and edited(watched) == set()
    # No Python has changed, so the modules keep their state.
    assert watched.crew.code.resolve("tools:price") is first.code.resolve("tools:price")

    for text, noticed in [("Know this.", "knowledge"), ("Know that.", "react_core.md")]:
        save(folder / "knowledge/clerk/react_core.md", text)
        assert edited(watched) == {noticed}
        await watched.reload(accept)
        assert text in watched.crew.plan.dumps()

    version = watched.crew.version
    for name, text, total in [
        ("helpers/rates.py", "BASE = 200", 211),
        ("late.py", "FEE = 2", 212),
        # These have one size and most likely one second, which is all that Python's bytecode cache compares.
        ("../common/reloaded_tax.py", "TAX = 20", 222),
        ("../common/reloaded_tax.py", "TAX = 30", 232),
    ]:
        (folder / name).write_text(text)
        assert edited(watched) == {os.path.basename(name)}
        await watched.reload(accept)
        assert (price(watched.crew), watched.crew.version) == (total, version)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("crew.yaml", "agents: [", "crew.yaml:1"),
        ("script.yaml", "clerc: []", 'Did you mean "clerk"'),
        ("clerk.md", None, "no such file. Create it"),
        ("tools.py", None, 'there is no module "tools"'),
        ("late.py", "FEE = (", "late.py:1: SyntaxError"),
        ("helpers/rates.py", "1 / 0", r"ZeroDivisionError.*\(rates.py:1\)"),
        ("../common/reloaded_tax.py", "raise SystemExit(1)", "fails to import"),
    ],
)
async def test_a_broken_edit_leaves_the_old_version_whole_until_it_is_mended(watched, name, text, message):
    old, file = watched.crew, watched.crew.folder / name
    assert price(old) == 111
    modules = dict(sys.modules)
    file.unlink() if text is None else save(file, text)
    with pytest.raises(CrewError, match=message):
        await watched.reload(accept)
    assert (watched.crew, watched.is_broken, edited(watched), price(old)) == (old, True, set(), 111)
    assert all(sys.modules[name] is module for name, module in modules.items())

    save(file, FILES[name])
    assert edited(watched) == {file.name}
    await watched.reload(accept)
    assert (watched.crew.version, watched.is_broken, price(watched.crew)) == (old.version, False, 111)


async def test_writing_the_module_that_an_edit_lacked_loads_it(watched):
    folder = watched.crew.folder
    save(folder / "helpers/rates.py", "from tables.eu import BASE")
    with pytest.raises(CrewError, match="No module named 'tables'"):
        await watched.reload(accept)
    time.sleep(0.01)
    save(folder / "tables/eu.py", "BASE = 300")
    assert edited(watched) == {"eu.py"}
    await watched.reload(accept)
    assert price(watched.crew) == 311


async def test_a_replaced_crew_closes_the_plug_ins_that_were_made_for_it_and_no_others(tmp_path):
    code = """
        from steadycrew import AgentMiddleware

        closed = []

        class Pool(AgentMiddleware):
            def __init__(self, label="made"):
                self.label = label

            def close(self):
                closed.append(self.label)

        shared = Pool("shared")

        def echo(state):
            return "Hi"
    """
    save(tmp_path / "own.py", textwrap.dedent(code))
    crew_file = "middleware: [own:Pool, own:shared]\nagents: {a: {type: custom, handler: own:echo}}"
    save(tmp_path / "crew.yaml", crew_file)
    old, new, crews = load_crew(tmp_path), load_crew(tmp_path), OpenCrews()
    await crews.open(old)
    await crews.open(new)
    await crews.close(old)
    closed = new.code.resolve("own:closed")
    assert closed == ["made"]
    await crews.close_all()
    assert sorted(closed) == ["made", "made", "shared"]


async def test_a_langgraph_project_is_imported_anew_under_its_real_names(tmp_path):
    graph = SAYS + "from reloaded_app import words\ngraph = says(words.TEXT).compile()"
    files = {"src/reloaded_app/graph.py": graph, "src/reloaded_app/words.py": "TEXT = 'one'"}
    folder = write_project(tmp_path / "app", {"graphs": {"a": "./src/reloaded_app/graph.py:graph"}}, files)
    watched = WatchedCrew(partial(load_crew, folder))

    def reply():
        crew = watched.crew
        return crew.graph(crew.plan.nodes["a"]).invoke({"messages": []})["messages"][-1].text

    for text in ("two", "six"):
        save(folder / "src/reloaded_app/words.py", f"TEXT = '{text}'")
        await watched.reload(accept)
        assert reply() == text
    save(folder / "src/reloaded_app/words.py", "TEXT = missing")
    with pytest.raises(CrewError, match="NameError"):
        await watched.reload(accept)
    assert reply() == importlib.import_module("reloaded_app.words").TEXT == "six"
    save(folder / "langgraph.json", "{}")
    save(folder / "crew.yaml", "policy: {}")
    assert edited(watched) == {"langgraph.json", "crew.yaml"}
