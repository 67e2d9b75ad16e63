"""The Planner-Specialist-Evaluator loop, through the engine and the command line."""

import sqlite3
import sys
from contextlib import closing

import pytest

from steadycrew import load_crew
from steadycrew.errors import AgentError, CrewError, ModelError, UsageError, VerificationError
from tests.support.docs import example
from tests.support.lab import ROOT, run_command
from tests.support.pipelines import on_mock
from tests.support.provider import call, fail

TASKS = ("crm-qa", "weekly-review", "follow-up-draft", "interview-questions")
RIGHT, WRONG = "13 apples and 4 pears", "3 apples and 4 pears"


def task_files(*roles, more=""):
    prompts = {f"prompts/{role}.md": f"You are the {role}." for role in ("specialist", *roles)}
    return {"task.py": example("verified-tasks.md", "task") + more, **prompts}


async def serve_task(lab, *roles, settings="", more=""):
    crew = example("verified-tasks.md", "crew") + settings
    await lab.serve(crew, task_files(*roles, more=more), **on_mock(lab))


def roles_asked(provider):
    return [request.system.removeprefix("You are the ").rstrip(".") for request in provider.requests]


async def serve_shipped(lab, task):
    lab.folder, lab.name = ROOT / "configs" / task, task
    await lab.serve(scripted=True)


async def test_a_wrong_draft_is_fixed_from_the_real_data_and_reviewed_only_once(lab, provider):
    await serve_task(lab, "planner", "evaluator")
    provider.queue("Count first", WRONG, "- Too curt", WRONG, RIGHT)
    turn = await lab.run("Report the stock")
    assert (turn.output, turn.data["rounds"], turn.data["verified"]) == (RIGHT, 3, True)
    assert len(turn.data["checks"]["passed"]) == 2
    assert roles_asked(provider) == ["planner", "specialist", "evaluator", "specialist", "specialist"]
    assert all('"apples": 13' in request.last for request in provider.requests)
    _, draft, _, first_fix, second_fix = (request.last for request in provider.requests)
    assert "Count first" in draft
    assert all(part in first_fix for part in (WRONG, "Too curt", 'must say "13 apples"'))
    assert "Too curt" not in second_fix


async def test_the_planner_and_the_review_are_optional(lab, provider):
    await serve_task(lab, "planner", settings="  use_planner: false")
    provider.queue(RIGHT)
    assert (await lab.run()).data["rounds"] == 1
    assert roles_asked(provider) == ["specialist"]


async def test_an_artifact_that_never_passes_fails_the_turn_and_is_kept(lab, provider):
    await serve_task(lab, "evaluator")
    provider.queue(WRONG, "PASS", WRONG, WRONG, "Last: 4 pears")
    with pytest.raises(VerificationError, match='must say "13 apples"') as failure:
        await lab.run()
    turn = failure.value.turn
    assert (turn.output, turn.data["rounds"], turn.data["verified"]) == ("Last: 4 pears", 4, False)


async def test_the_review_alone_cannot_fail_a_task(lab, provider):
    await serve_task(lab, "evaluator", settings="  max_retries: 0")
    provider.queue(RIGHT, "1. Too curt")
    turn = await lab.run()
    assert (turn.data["verified"], turn.data["issues"]) == (True, ["Too curt"])


async def test_the_normaliser_runs_before_the_checks(lab, provider):
    more = "\ndef mend(state):\n    return state['artifact'].replace('four', '4')"
    await serve_task(lab, settings="  normalize: task:mend", more=more)
    provider.queue("13 apples and four pears")
    assert (await lab.run()).output == RIGHT


@pytest.mark.parametrize("verdict", ["True", "(None, None)", "('', 'fine')"])
async def test_a_malformed_verdict_is_no_pass(lab, provider, verdict):
    await serve_task(lab, more=f"\ndef verify_fn(state):\n    return {verdict}")
    provider.queue(WRONG)
    with pytest.raises(AgentError, match="two lists"):
        await lab.run()


async def test_retry_goes_on_from_the_fix_that_failed(lab, provider):
    await serve_task(lab)
    provider.queue(WRONG, fail(401), RIGHT)
    turn = await lab.send()
    with pytest.raises(ModelError):
        await turn.result()
    assert (await (await lab.client.retry(turn.turn_id)).result()).data["rounds"] == 2
    assert len(provider.requests) == 3


async def test_the_deterministic_mode_calls_no_model(lab, provider):
    await serve_task(lab, "planner", "evaluator")
    assert (await lab.run("", input={"mode": "deterministic", "apples": 7})).output == "7 apples, 4 pears"
    with pytest.raises(UsageError, match="no mode 'determinstic'"):
        await lab.run("", input={"mode": "determinstic"})
    assert not provider.requests


async def test_the_planner_can_use_tools(lab, provider):
    await serve_task(lab, "planner", settings="  tools: [read_file]")
    (lab.folder / "style.txt").write_text("Fruit in order")
    provider.queue(call("read_file", path="style.txt"), "A plan", RIGHT)
    await lab.run()
    assert provider.requests[1].last == "Fruit in order"
    assert not provider.requests[2].tools


def test_a_task_with_no_specialist_is_refused(tmp_path):
    (tmp_path / "crew.yaml").write_text(example("verified-tasks.md", "crew"))
    with pytest.raises(CrewError, match=r"needs the prompt prompts/specialist\.md"):
        load_crew(tmp_path)


@pytest.mark.parametrize("task", TASKS)
async def test_each_shipped_task_mends_its_scripted_draft_and_runs_with_no_model(lab, task):
    await serve_shipped(lab, task)
    turn = await lab.run("")
    assert (turn.data["verified"], turn.data["rounds"], turn.usage.model_calls) == (True, 2, 4)
    turn = await lab.run("", input={"mode": "deterministic", "language": "zh"})
    assert (turn.data["verified"], turn.data["rounds"], turn.usage.model_calls) == (True, 1, 0)


async def test_a_shipped_task_reads_the_users_document_and_names_a_missing_one(lab, tmp_path):
    (tmp_path / "job.md").write_text("We need an engineer who knows React and TypeScript.")
    await serve_shipped(lab, "interview-questions")
    turn = await lab.run("", input={"mode": "deterministic", "jd": str(tmp_path / "job.md")})
    assert "React" in turn.output
    with pytest.raises(UsageError, match=r"gone\.md"):
        await lab.run("", input={"mode": "deterministic", "jd": str(tmp_path / "gone.md")})


@pytest.mark.parametrize(
    "task", [TASKS[0], *(pytest.param(one, marks=pytest.mark.long) for one in TASKS[1:])]
)
async def test_the_command_line_saves_a_report_on_the_users_data_with_no_key(lab, tmp_path, task):
    await run_command(sys.executable, "configs/crm/sample.py", tmp_path / "mine.db", env=lab.env)
    source = "subject=react" if task == "interview-questions" else "db=mine.db"
    options = ("--input", "mode=deterministic", "--input", source, "--output", "report.md")
    done = await lab.cli("run", ROOT / "configs" / task, *options, cwd=tmp_path)
    assert done.code == 0, done.err
    assert "checks passed and 0 failed" in done.err
    assert (tmp_path / "report.md").read_text().strip() == done.out.strip()
    assert source.partition("=")[2] in done.out.lower()


async def test_the_command_line_never_saves_a_failed_artifact_as_the_report(lab, provider, tmp_path):
    lab.write(example("verified-tasks.md", "crew"), task_files())
    provider.respond = lambda request: WRONG
    options = ("--model", "openai:any", "--base-url", provider.url, "--output", tmp_path / "report.md")
    done = await lab.cli("run", lab.folder, *options)
    assert done.code == 1
    assert "4 rounds, 1 checks passed and 1 failed" in done.err
    assert not (tmp_path / "report.md").exists()
    assert (tmp_path / "report.failed.md").read_text() == f"{WRONG}\n"


async def test_built_in_tools_that_change_things_wait_for_approval(lab, provider):
    lab.write(example("builtin-tools.md", "crew"))
    with closing(sqlite3.connect(lab.folder / "shop.db")) as database:
        database.executescript("CREATE TABLE stock(apples); INSERT INTO stock VALUES (13);")
    await lab.serve(**on_mock(lab))
    provider.queue(
        call("query_sql", sql="SELECT * FROM stock"),
        call("write_file", path="stock.md", content="13"),
        call("read_file", path="../crew.yaml"),
        call("run_bash", command="cat stock.md"),
        "Done",
    )
    turn = await lab.send()
    approval = await lab.approval(turn)
    assert approval.tool == "run_bash"
    await lab.client.approve(approval.id, by="ops")
    await turn.result()
    rows, _, refusal, output = (request.last for request in provider.requests[1:])
    assert "[[13]]" in rows
    assert "only files inside the working folder" in refusal
    assert output == "Exit code 0\n13"


async def test_write_file_is_gated_where_it_could_replace_the_crews_code(lab, provider):
    await lab.serve("agents: {a: {tools: [write_file]}}")
    provider.queue(call("write_file", path="note.md", content="x"), "Not written")
    turn = await lab.send()
    await lab.client.reject((await lab.approval(turn)).id, by="ops")
    await turn.result()
    assert provider.requests[0].tools == ["write_file"]
    assert not (lab.folder / "note.md").exists()


async def test_write_file_needs_no_approval_in_a_folder_of_its_own(lab, provider):
    await lab.serve("agents: {a: {tools: [write_file]}}\nbuiltin_tools: {root: workspace}")
    provider.queue(call("write_file", path="note.md", content="x"), "Written")
    await lab.run()
    assert (lab.folder / "workspace/note.md").read_text() == "x"


async def test_a_review_in_prose_asks_for_a_fix_which_cannot_lose_an_artifact_that_passed(lab, provider):
    await serve_task(lab, "evaluator")
    provider.queue(RIGHT, "FAIL: the tone is rude.")
    provider.respond = lambda request: WRONG
    turn = await lab.run()
    assert "the tone is rude" in provider.requests[2].last
    assert (turn.output, turn.data["verified"]) == (RIGHT, True) and turn.data["rounds"] > 1
    assert set(turn.data) == {"verified", "rounds", "checks", "issues"}
