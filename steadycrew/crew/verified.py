"""The Planner-Specialist-Evaluator loop: a pipeline of model steps and of the plain steps here.

Plans name these functions by path, so their names are stored data.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from langchain_core.runnables import RunnableConfig

from steadycrew.authoring.agents import AgentResponse, OrchestratorState
from steadycrew.core.base import Json, as_text
from steadycrew.core.errors import AgentError, CrewError, UsageError, VerificationError
from steadycrew.crew.code.calling import call_user_code
from steadycrew.crew.file.schema import AgentFile, CrewFile, GraphFile, VerifiedTask

# The key under which a custom agent's config holds its crew's code and its plan's options.
RUNTIME = "__steadycrew"

_BRIEF = """Request: {{ steps.load_data.task_input.message or "Do the task." }}

Data, which is the only source of facts:
{{ steps.load_data.task_data | tojson }}
"""
_PLAN = "{% if steps.planner is defined %}\nPlan:\n{{ steps.planner }}\n{% endif %}"
_REVIEW = """
Artifact:
{{ input.artifact }}

Reply with PASS, or with one line for each issue, starting with "- ".
"""
_FIX = """
Your artifact:
{{ steps.normalize.artifact }}

Its issues:
{% for issue in input.issues %}- {{ issue }}
{% endfor %}
Correct these from the data, invent nothing, and change nothing else. Reply with the whole artifact.
"""


def expand(file: CrewFile, task: VerifiedTask, folder: Path) -> CrewFile:
    """The same crew, with the task written out as agents and a graph."""
    if file.agents or file.graph or file.teams:
        raise CrewError("a verified task is a crew of its own. Remove agents, graph and teams.")
    prompts = {role: f"{task.prompts}/{role}.md" for role in ("planner", "specialist", "evaluator")}
    if not (folder / prompts["specialist"]).exists():
        raise CrewError(f"the task needs the prompt {prompts['specialist']}.")
    plans = task.use_planner and (folder / prompts["planner"]).exists()
    reviews = (folder / prompts["evaluator"]).exists()

    agents = {
        name: AgentFile(type="custom", handler=f"{__name__}:{name}")
        for name in ("load_data", "normalize", "verify", "deliver")
    }
    agents["specialist"] = agents["fixer"] = AgentFile(prompt_file=prompts["specialist"])
    templates = {"specialist": _BRIEF + _PLAN, "fixer": _BRIEF + _FIX}
    if plans:
        agents["planner"], templates["planner"] = (
            AgentFile(prompt_file=prompts["planner"], tools=task.tools),
            _BRIEF,
        )
    if reviews:
        agents["evaluator"], templates["evaluator"] = (
            AgentFile(prompt_file=prompts["evaluator"]),
            _BRIEF + _REVIEW,
        )

    def edge(source: str, target: str, field: str = "", value: bool = True) -> Json:
        return {
            "from": source,
            "to": target,
            "condition": {"type": "match", "field": field, "value": value} if field else None,
        }

    edges = [
        edge("load_data", "normalize", "deterministic"),
        edge("load_data", "planner" if plans else "specialist", "deterministic", False),
        *([edge("planner", "specialist")] if plans else []),
        edge("specialist", "normalize"),
        *([edge("normalize", "evaluator", "review"), edge("evaluator", "verify")] if reviews else []),
        edge("normalize", "verify", "review" if reviews else "", False),
        edge("verify", "fixer", "will_fix"),
        edge("fixer", "normalize"),
        {
            "from": "verify",
            "to": "deliver",
            "condition": {"type": "jinja2", "template": "{{ input.will_fix is undefined }}"},
        },
    ]
    steps = [{"id": name, "prompt_template": templates.get(name)} for name in agents]
    graph = GraphFile.model_validate({"name": "task", "steps": steps, "edges": edges})
    needed = (
        file.limits.max_steps if "max_steps" in file.limits.model_fields_set else 100 + 3 * task.max_retries
    )
    return file.model_copy(
        update={
            "agents": agents,
            "graph": graph,
            "limits": file.limits.model_copy(update={"max_steps": needed}),
        }
    )


def _task(config: RunnableConfig) -> tuple[Any, VerifiedTask]:
    code, options = config["configurable"][RUNTIME]
    return code, VerifiedTask.model_validate(options["pse"])


def _task_state(state: OrchestratorState, artifact: str) -> Json:
    steps = state["steps"]
    before = steps.get("verify", {})
    return {
        "task_input": steps["load_data"]["task_input"],
        "task_data": steps["load_data"]["task_data"],
        "plan": steps.get("planner", ""),
        "artifact": artifact,
        "attempts": before.get("rounds", 0),
        "issues": before.get("issues", []),
    }


async def load_data(state: OrchestratorState, config: RunnableConfig) -> Json:
    code, task = _task(config)
    given = state["turn_input"] or {}
    if not isinstance(given, dict):
        raise UsageError("A verified task's input must be a mapping, as --input KEY=VALUE gives.")
    mode = given.get("mode", "model")
    if mode not in ("model", "deterministic"):
        raise UsageError(f"There is no mode {mode!r:.40}. Use mode=deterministic, or leave it out.")
    if mode == "deterministic" and not task.render:
        raise UsageError("This task has no deterministic mode. Give it pse.render.")
    task_input = {**given, "message": state["user_message"]}
    data = await call_user_code(code.function(task.data), task_input)
    return {"task_input": task_input, "task_data": data, "deterministic": mode == "deterministic"}


async def normalize(state: OrchestratorState, config: RunnableConfig) -> Json:
    code, task = _task(config)
    deterministic = state["steps"]["load_data"]["deterministic"]
    artifact = state["task"]
    if deterministic:
        artifact = await call_user_code(code.function(task.render), _task_state(state, ""))
    if task.normalize:
        artifact = await call_user_code(code.function(task.normalize), _task_state(state, artifact))
    return {"artifact": as_text(artifact), "review": not deterministic and "verify" not in state["steps"]}


async def verify(state: OrchestratorState, config: RunnableConfig) -> AgentResponse:
    """The model's review can ask for one fix. Only the task's own checks can fail the turn."""
    code, task = _task(config)
    steps = state["steps"]
    artifact = steps["normalize"]["artifact"]
    checked = _task_state(state, artifact)
    bad, ok = _verdict(await call_user_code(code.function(task.verify), checked), task.verify)
    review = _review_issues(steps.get("evaluator", "")) if steps["normalize"]["review"] else []
    issues = [*bad, *review]
    may_fix = checked["attempts"] < task.max_retries and not steps["load_data"]["deterministic"]
    report = {
        "verified": not bad,
        "rounds": checked["attempts"] + 1,
        "checks": {"passed": ok, "failed": bad},
        "issues": issues,
    }
    # A fix that only the review asked for must not cost the task an artifact that had passed.
    passed = steps.get("verify", {}).get("last_passed") if bad else {"artifact": artifact, "report": report}
    if issues and may_fix:
        return AgentResponse("verify", artifact, data={**report, "will_fix": True, "last_passed": passed})
    if bad and passed:
        artifact, report = passed["artifact"], {**passed["report"], "rounds": report["rounds"]}
    return AgentResponse("verify", artifact, data=report)


def _verdict(returned: Any, path: str) -> tuple[list[str], list[str]]:
    """Nothing but two lists will do: `(False, ...)` or `(None, ...)` must not be taken for a pass."""
    match returned:
        case [[*bad], [*ok]]:
            return [*map(str, bad)], [*map(str, ok)]
    raise AgentError(
        f"{path} returned {returned!r:.200}. Have it return two lists, (failed checks, passed checks),"
        " then retry the turn."
    )


async def deliver(state: OrchestratorState) -> AgentResponse:
    report = state["input"]
    if not report["verified"]:
        issues = [issue[:500] for issue in report["checks"]["failed"][:50]]
        listed = "".join(f"\n- {issue}" for issue in issues)
        remedy = (
            "Mend pse.render or pse.verify, which disagree"
            if state["steps"]["load_data"]["deterministic"]
            else "Raise pse.max_retries or mend the prompts"
        )
        raise VerificationError(
            f"The artifact still failed its checks in round {report['rounds']}, the last. It is kept as the"
            f" turn's output. {remedy}, then send the task again. Still open:{listed}",
            issues=issues,
            rounds=report["rounds"],
        )
    return AgentResponse("deliver", state["task"] if state["task"] != as_text(report) else "", data=report)


def _review_issues(review: str) -> list[str]:
    """A review that neither passes nor lists issues is one issue, in its own words."""
    if not review.strip() or re.search(r"\A\W*PASS\b|(^|:)\W*PASS\W*\Z", review, re.MULTILINE):
        return []
    return re.findall(r"^\s*(?:[-*•]|\d+[.)])\s+(\S.*)", review, re.MULTILINE) or [review.strip()[:2000]]
