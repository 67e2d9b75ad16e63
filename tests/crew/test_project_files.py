"""Loading a folder with a langgraph.json: its paths, its variables, its faults, and a crew file beside it."""

import json

import pytest

from steadycrew import Worker, load_crew
from steadycrew.errors import CrewError
from tests.support.projects import SAYS, own_environment, write_project  # noqa: F401

ONE = {"dependencies": ["."], "graphs": {"desk": "./graph.py:graph"}}
HELLO = {"graph.py": SAYS + "graph = says('hello')"}
WORD = "WORD = 'found'"


def graph_file(first_line):
    return f"{SAYS}\n{first_line}\ngraph = says(WORD)"


def reply(crew, agent=None):
    graph = crew.graph(crew.plan.nodes[agent or crew.plan.entry])
    return graph.invoke({"messages": []})["messages"][-1].text


def package(folder, first_line):
    return {
        f"{folder}/__init__.py": "",
        f"{folder}/words.py": WORD,
        f"{folder}/graph.py": graph_file(first_line),
    }


BY_NAME = """
import importlib
from desk import words
WORD = importlib.import_module("desk.words") is words and words.WORD
"""
LAYOUTS = {
    "flat": ("./graph.py", ["."], {"graph.py": graph_file("from words import WORD"), "words.py": WORD}),
    "no ./ and no dependencies": ("graph.py", [], {"graph.py": graph_file(WORD)}),
    "src": ("./src/desk/graph.py", ["."], package("src/desk", "from desk.words import WORD")),
    "a relative import": ("./src/desk/graph.py", ["."], package("src/desk", "from .words import WORD")),
    "an import by name": ("./src/desk/graph.py", ["."], package("src/desk", BY_NAME)),
    "src as a package": ("./src/graph.py", ["."], package("src", "from src.words import WORD")),
    "src with no __init__.py": (
        "./src/desk/graph.py",
        ["."],
        {"src/desk/graph.py": graph_file("from desk.words import WORD"), "src/desk/words.py": WORD},
    ),
    "a package as a dependency": (
        "./desk/graph.py",
        ["./desk"],
        package("desk", "from desk.words import WORD"),
    ),
    "a package in another folder": (
        "lib/desk/graph.py",
        [],
        package("lib/desk", "from desk.words import WORD"),
    ),
    "a library beside the project": (
        "./graph.py",
        [".", "../library", "langchain_openai"],
        {"graph.py": graph_file("from common import WORD"), "../library/src/common.py": WORD},
    ),
    "a file outside the project": ("../other/flow.py", ["."], {"../other/flow.py": graph_file(WORD)}),
    "a module path": ("desk.graph", ["."], package("src/desk", "from desk.words import WORD")),
    "backslashes": (".\\src\\desk\\graph.py", ["."], package("src/desk", "from desk.words import WORD")),
    "a folder with a hyphen": ("./my-desk/graph.py", ["."], package("my-desk", "from .words import WORD")),
    "a folder with a dot": ("./v1.2/graph.py", ["."], {"v1.2/graph.py": graph_file(WORD)}),
    "the name of a library": ("./email.py", ["."], {"email.py": graph_file(WORD)}),
    "an __init__.py": ("./desk/__init__.py", ["."], {"desk/__init__.py": graph_file(WORD)}),
}


@pytest.mark.parametrize(("path", "dependencies", "files"), LAYOUTS.values(), ids=LAYOUTS)
def test_a_project_loads_in_each_layout(tmp_path, path, dependencies, files):
    settings = {"dependencies": dependencies, "graphs": {"desk": f"{path}:graph"}}
    crew = load_crew(write_project(tmp_path / "shop", settings, files))
    assert (crew.name, reply(crew), crew.warnings) == ("shop", "found", [])


def test_every_graph_is_an_agent_and_the_first_one_starts(tmp_path):
    names = ["Deep Researcher", "Deep/Researcher", "réception", "研究", "plain"]
    graphs = {name: {"path": "./graph.py:graph", "description": name} for name in names}
    crew = load_crew(write_project(tmp_path, {"graphs": graphs}, HELLO) / "langgraph.json")
    described = crew.describe()
    assert [agent["description"] for agent in described["agents"].values()] == names
    assert described["entry"] == "Deep_Researcher" and {"reception", "plain"} < set(described["agents"])
    assert all(agent in crew.draw() for agent in described["agents"])


READS_WORD = {"graph.py": graph_file("import os; WORD = os.environ['DESK_WORD']")}
ENVIRONMENTS = {
    "a file": ("./conf/dev.env", {"conf/dev.env": "DESK_WORD='a b'", ".env": "DESK_WORD=other"}, "a b"),
    "a mapping": ({"DESK_WORD": "mapped"}, {".env": "DESK_WORD=other"}, "mapped"),
    "a mapping with no text": ({"DESK_WORD": True}, {}, "true"),
    "no env key": (None, {".env": "export DESK_WORD=beside # why"}, "beside"),
    "a file from Windows": (".env", {".env": "\ufeffDESK_WORD=é\r\nOTHER=1\r\n"}, "é"),
}


@pytest.mark.parametrize(("env", "files", "word"), ENVIRONMENTS.values(), ids=ENVIRONMENTS)
def test_the_variables_are_set_before_the_code_is_imported(tmp_path, env, files, word):
    assert reply(load_crew(write_project(tmp_path, {**ONE, "env": env}, READS_WORD | files))) == word


def test_the_processs_variable_beats_the_projects_which_beats_another_files(tmp_path, monkeypatch):
    def word(name):
        return reply(
            load_crew(write_project(tmp_path / name, ONE, {**READS_WORD, ".env": f"DESK_WORD={name}"}))
        )

    assert (word("first"), word("second")) == ("first", "second")
    monkeypatch.setenv("DESK_WORD", "process")
    assert word("third") == "process"


def test_what_is_not_honoured_gets_a_warning_at_its_line(tmp_path):
    settings = {
        "graphs": {"desk": "./graph.py:graph", "web": "./src/web.ts:graph"},
        "auth": {"path": "./auth.py:auth"},
        "store": {"ttl": {"default_ttl": 5}},
        "dependences": ["."],
        "env": ".env",
        "python_version": "3.11",
        "http": {},
    }
    warnings = load_crew(write_project(tmp_path, settings, HELLO)).warnings
    found = {warning.split(": ")[1]: warning for warning in warnings}
    assert set(found) == {"auth", "store.ttl", "dependences", "env", "graphs.web"}
    assert "langgraph.json:6: auth: this is ignored: its handlers never run" in found["auth"]
    assert 'Did you mean "dependencies"?' in found["dependences"]


def with_path(path):
    return {"dependencies": [".", "tavily-python"], "graphs": {"desk": path}}


FAULTS = {
    "a trailing comma": ('{\n"graphs": {"a": "./graph.py:graph",}\n}', {}, r"json:2: this is not valid JSON"),
    "an empty file": ("", {}, "not valid JSON"),
    "a list": ([], {}, "must hold a JSON object"),
    "no graphs": ({"dependencies": ["."]}, {}, 'the key "graphs" is missing'),
    "only JavaScript": (with_path("./graph.ts:graph"), {}, "no graph in Python"),
    "a number as env": ({**ONE, "env": 5}, {}, "env: give the path of a file, or a mapping"),
    "no variable": (with_path("./graph.py"), {}, r"Write it as ./graph.py:graph"),
    "a misspelt file": (with_path("./grahp.py:graph"), {}, r'json:7: graphs.desk: .*mean "graph.py"'),
    "a misspelt variable": (with_path("./graph.py:grap"), {}, 'has no "grap". Did you mean "graph"'),
    "no graph": (ONE, {"graph.py": "graph = 5"}, "this is a int"),
    "a factory that raises": (ONE, {"graph.py": "async def graph(): 1 / 0"}, r"ZeroDivision.*graph.py:1"),
    "a missing package": (
        with_path("./graph.py:graph"),
        {"graph.py": "import no_such_package", "pyproject.toml": ""},
        r"no_such_package.*graph.py:1.*pip install tavily-python -e /",
    ),
    "missing requirements": (
        ONE,
        {"graph.py": "import no_such_package", "requirements.txt": ""},
        r"pip install -r \S+requirements.txt",
    ),
    "unknown embeddings": (
        {**ONE, "store": {"index": {"embed": "no:such"}}},
        {},
        "store.index.embed: the embed",
    ),
    "a gate on no tool": (
        ONE,
        {"crew.yaml": "policy: {tools: {pay: {approval: always}}}"},
        "yaml:1: .*no agent has",
    ),
    "one graph's input guardrails": (
        {"graphs": {"a": "./graph.py:graph", "b": "./graph.py:graph"}},
        {"crew.yaml": "agents: {b: {type: graph, guardrails: {input: [{type: pii}]}}}"},
        "must share their input guardrails",
    ),
}


@pytest.mark.parametrize(("settings", "files", "message"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_named_with_its_remedy(tmp_path, settings, files, message):
    with pytest.raises(CrewError, match=message):
        load_crew(write_project(tmp_path, settings, HELLO | files))


BESIDE = {
    "only limits": ("crew.yaml", "limits: {max_steps: 7}", "desk", ["desk"]),
    "more for one graph": ("crew.yaml", "agents: {desk: {type: graph, description: Ours}}", "desk", ["desk"]),
    "a supervisor": (
        "crew.yaml",
        "agents: {boss: {type: supervisor}, desk: {type: graph}}",
        "boss",
        ["boss", "desk"],
    ),
    "the project's own config": ("config.yaml", "models: [small]\nlog: !ENV LEVEL", "desk", ["desk"]),
    "one that only it can read": ("config.yaml", "a: 1\nb: {{ name }}: x", "desk", ["desk"]),
    "only a comment": ("crew.yaml", "# Nothing yet", "desk", ["desk"]),
}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("crew.yaml.txt", "limits: {}"),
        ("steadycrew.yaml", "limits: {}"),
        ("gates.yml", "policy: {}"),
        ("config.yaml", "Policy: {}"),
        ("config.yaml", "guardrails: {}"),
    ],
)
def test_a_policy_in_a_file_that_is_not_read_gets_a_warning(tmp_path, name, text):
    files = {**HELLO, name: text, "compose.yaml": "services: {}"}
    (warning,) = load_crew(write_project(tmp_path, ONE, files)).warnings
    assert f"{name} is not read" in warning


def test_a_projects_own_config_that_has_agents_can_be_passed_over(tmp_path):
    write_project(tmp_path, ONE, {**HELLO, "config.yaml": "agents: {writer: {temperature: 1}}"})
    with pytest.raises(CrewError, match="give the path of langgraph.json"):
        load_crew(tmp_path)
    assert reply(load_crew(tmp_path / "langgraph.json")) == "hello"


@pytest.mark.parametrize(("name", "yaml", "entry", "agents"), BESIDE.values(), ids=BESIDE)
def test_a_crew_file_can_add_to_the_project(tmp_path, name, yaml, entry, agents):
    crew = load_crew(write_project(tmp_path, ONE, {**HELLO, name: yaml}))
    assert (crew.plan.entry, list(crew.plan.nodes), reply(crew, "desk")) == (entry, agents, "hello")
    assert load_crew(tmp_path / "langgraph.json").version == crew.version


@pytest.mark.parametrize("settings", [json.dumps({**ONE, "env": {"DESK_WORD": "set"}}), "{broken"])
@pytest.mark.parametrize(
    "yaml",
    [
        "agents: {desk: {description: '${DESK_WORD:-unset}'}}",
        "agents: {desk: {type: graph, graph: 'graph:graph'}}",
        "agents: {other: {type: graph}}",
    ],
)
def test_a_crew_that_is_complete_means_the_same_beside_a_project(tmp_path, yaml, settings):
    write_project(tmp_path, settings, {**HELLO, "config.yaml": yaml})
    beside = load_crew(tmp_path)
    (tmp_path / "langgraph.json").unlink()
    assert not beside.is_project and beside.version == load_crew(tmp_path).version


def test_a_factory_that_needs_a_run_loads_with_warnings(tmp_path):
    files = {
        "graph.py": SAYS + "graph = lambda config: says(config['configurable']['word'])",
        "crew.yaml": "policy: {tools: {pay: {approval: always}}}",
    }
    unchecked, rule = load_crew(write_project(tmp_path, ONE, files)).warnings
    assert "not checked until it runs" in unchecked and "KeyError" in unchecked
    assert 'no agent has a tool "pay"' in rule


def test_one_worker_refuses_two_projects_with_a_module_of_the_same_name(tmp_path):
    crews = [
        load_crew(write_project(tmp_path / name, ONE, {"graph.py": f"{SAYS}graph = says('{name}')"}))
        for name in ("a", "b")
    ]
    assert [reply(crew) for crew in crews] == ["a", "b"]
    with pytest.raises(CrewError, match='both have a module "graph".*a worker process of its own'):
        Worker(*crews)


def test_one_worker_refuses_two_projects_with_different_values_of_a_variable(tmp_path):
    def project(name):
        files = {f"shop_{name}.py": HELLO["graph.py"], ".env": f"SHOP_ACCOUNT={name}"}
        folder = write_project(tmp_path / name, {"graphs": {"desk": f"./shop_{name}.py:graph"}}, files)
        (folder / "ledger.py").unlink()
        return load_crew(folder)

    with pytest.raises(CrewError, match="different values of SHOP_ACCOUNT"):
        Worker(project("a"), project("b"))
