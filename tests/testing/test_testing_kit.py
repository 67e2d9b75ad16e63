"""steadycrew.testing, as the manual tells a user to use it."""

import sys

import pytest

from steadycrew.errors import ScriptError
from steadycrew.testing import ScriptedModel
from tests.support.docs import example
from tests.support.lab import clean_environment, run_command

PROJECT = {
    "conftest.py": "conftest",
    "test_shop.py": "test",
    "shop/crew.yaml": "crew",
    "shop/tools.py": "tools",
    "shop/script.yaml": "script",
}


async def test_a_users_own_test_passes_with_the_fixtures(tmp_path):
    (tmp_path / "shop").mkdir()
    for path, name in PROJECT.items():
        (tmp_path / path).write_text(example("testing.md", name))
    (tmp_path / "shop/cases.yaml").write_text(example("evals.md", "recorded") + example("evals.md", "cases"))
    (tmp_path / "test_cases.py").write_text(example("evals.md", "test"))
    command = (sys.executable, "-m", "pytest", "-q", "--basetemp", tmp_path / "temp")
    finished = await run_command(*command, env=clean_environment(), cwd=tmp_path)
    assert (finished.code, "4 passed" in finished.out) == (0, True), finished.out


async def test_a_scripted_model_serves_a_crew_and_refuses_what_is_off_the_script(lab):
    await lab.serve(
        "agents: {a: {}}", model=ScriptedModel(rules=[{"when": r"I am (\w+)", "say": r"Hello, \1"}])
    )
    assert (await lab.run("I am new")).output == "Hello, new"
    with pytest.raises(ScriptError, match="Goodbye"):
        await lab.run("Goodbye")
