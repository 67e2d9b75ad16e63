"""A crew says whether it has users' code, and calls a hook before it imports any."""

import pytest

from steadycrew import AgentMiddleware, load_crew
from steadycrew.crew.code.script import ScriptedModel
from steadycrew.crew.loader import load_with_hook

TOOLS = '''
from pathlib import Path

Path(__file__).with_name("imported").touch()

def look(query: str):
    """Look."""
'''
PLAIN = "agents: {a: {tools: [read_file, get_summary]}}\nmiddleware: [metrics]"


def write(folder, text):
    (folder / "crew.yaml").write_text(f"model: openai:gpt-5-mini\n{text}")
    (folder / "tools.py").write_text(TOOLS)
    return folder


def test_the_hook_runs_before_the_crews_own_module_does(tmp_path):
    was_imported = []
    crew = load_with_hook(
        write(tmp_path, "agents: {a: {tools: [tools:look]}}"),
        lambda: was_imported.append((tmp_path / "imported").exists()),
    )
    assert was_imported == [False]
    assert (tmp_path / "imported").exists()
    assert crew.has_users_code


def test_an_installed_module_counts_as_users_code(tmp_path):
    calls = []
    text = "agents: {a: {}}\nguardrails: {input: [{type: callable, check: 'keyword:iskeyword'}]}"
    assert load_with_hook(write(tmp_path, text), lambda: calls.append(1)).has_users_code
    assert calls == [1]


def test_what_is_built_in_does_not_count(tmp_path):
    calls = []
    assert not load_with_hook(write(tmp_path, PLAIN), lambda: calls.append(1), model="gpt-5").has_users_code
    assert calls == []


def test_a_loaded_crew_takes_a_hook_for_later_imports(tmp_path):
    crew, was_imported = load_crew(write(tmp_path, PLAIN)), []
    crew.before_importing_code(lambda: was_imported.append((tmp_path / "imported").exists()))
    crew.code.resolve("tools:look")
    assert was_imported == [False]
    assert crew.has_users_code


@pytest.mark.parametrize(
    "given",
    [{"agents": {"a": print}}, {"model": ScriptedModel(rules=[])}, {"middleware": [AgentMiddleware()]}],
    ids=lambda given: next(iter(given)),
)
def test_objects_that_were_passed_in_count_as_users_code(tmp_path, given):
    folder = write(tmp_path, "agents: {a: {type: custom}}")
    assert not load_crew(folder).has_users_code
    assert load_crew(folder, **given).has_users_code
