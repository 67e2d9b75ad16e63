"""The steps of a verified task that are plain code. `compile/verified_task.py` puts them in a pipeline.

Stored plans name `load_data`, `normalize`, `verify` and `deliver` by import path. So this module must never
move, and those functions must keep their names.
"""

from __future__ import annotations

import re
from typing import Any

from langchain_core.runnables import RunnableConfig

from steadycrew.authoring.agents import AgentResponse, OrchestratorState
from steadycrew.core.base import Json, as_text
from steadycrew.core.errors import AgentError, UsageError, VerificationError
from steadycrew.crew.code.calling import call_user_code
from steadycrew.crew.code.importing import Importer
from steadycrew.crew.file.schema import VerifiedTask

# Under this key of its `configurable`, the worker gives a custom agent the crew's importer and the `options`
# of the turn's plan. That is how the steps below find the task's settings and functions.
TASK_CONFIG_KEY = "__steadycrew"


def _task(config: RunnableConfig) -> tuple[Importer, VerifiedTask]:
    importer, options = config["configurable"][TASK_CONFIG_KEY]
    return importer, VerifiedTask.model_validate(options["pse"])


def _task_state(state: OrchestratorState, artifact: str) -> Json:
    """The argument of the user's `render`, `normalize` and `verify` functions."""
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
    importer, task = _task(config)
    given = state["turn_input"] or {}
    if not isinstance(given, dict):
        raise UsageError("A verified task's input must be a mapping, as --input KEY=VALUE gives.")
    mode = given.get("mode", "model")
    if mode not in ("model", "deterministic"):
        raise UsageError(f"There is no mode {mode!r:.40}. Use mode=deterministic, or leave it out.")
    if mode == "deterministic" and not task.render:
        raise UsageError("This task has no deterministic mode. Give it pse.render.")
    task_input = {**given, "message": state["user_message"]}
    data = await call_user_code(importer.function(task.data), task_input)
    return {"task_input": task_input, "task_data": data, "deterministic": mode == "deterministic"}


async def normalize(state: OrchestratorState, config: RunnableConfig) -> Json:
    """Tidy the artifact, or render it in deterministic mode. Only a model's first draft goes to review."""
    importer, task = _task(config)
    deterministic = state["steps"]["load_data"]["deterministic"]
    artifact = state["task"]
    if deterministic:
        artifact = await call_user_code(importer.function(str(task.render)), _task_state(state, ""))
    if task.normalize:
        artifact = await call_user_code(importer.function(task.normalize), _task_state(state, artifact))
    return {"artifact": as_text(artifact), "review": not deterministic and "verify" not in state["steps"]}


async def verify(state: OrchestratorState, config: RunnableConfig) -> AgentResponse:
    """Run the task's checks, and decide whether the artifact goes to the fixer.

    The evaluator's review can ask for one fix, but only the task's own checks can fail the turn.
    """
    importer, task = _task(config)
    steps = state["steps"]
    artifact = steps["normalize"]["artifact"]
    checked = _task_state(state, artifact)
    failed, passed = _verdict(await call_user_code(importer.function(task.verify), checked), task.verify)
    review = _review_issues(steps.get("evaluator", "")) if steps["normalize"]["review"] else []
    issues = [*failed, *review]
    may_fix = checked["attempts"] < task.max_retries and not steps["load_data"]["deterministic"]
    report = {
        "verified": not failed,
        "rounds": checked["attempts"] + 1,
        "checks": {"passed": passed, "failed": failed},
        "issues": issues,
    }
    # The review may ask for a fix of an artifact that passed every check, and the fix may then fail them.
    # So the last artifact that passed is carried from round to round, to be delivered in that case.
    if failed:
        last_passed = steps.get("verify", {}).get("last_passed")
    else:
        last_passed = {"artifact": artifact, "report": report}
    if issues and may_fix:
        return AgentResponse(
            "verify", artifact, data={**report, "will_fix": True, "last_passed": last_passed}
        )
    if failed and last_passed:
        artifact = last_passed["artifact"]
        report = {**last_passed["report"], "rounds": report["rounds"]}
    return AgentResponse("verify", artifact, data=report)


def _verdict(returned: Any, path: str) -> tuple[list[str], list[str]]:
    """Read what the user's `verify` returned. It must be two lists, or `(False, ...)` might pass."""
    match returned:
        case [[*failed], [*passed]]:
            return [*map(str, failed)], [*map(str, passed)]
    raise AgentError(
        f"{path} returned {returned!r:.200}. Have it return two lists, (failed checks, passed checks),"
        " then retry the turn."
    )


async def deliver(state: OrchestratorState) -> AgentResponse:
    """Give the artifact as the turn's output, or raise `VerificationError` if it still fails its checks."""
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
    # When the artifact is empty, `task` holds the report as text instead, which must not become the output.
    artifact = "" if state["task"] == as_text(report) else state["task"]
    return AgentResponse("deliver", artifact, data=report)


def _review_issues(review: str) -> list[str]:
    """The issues in the evaluator's reply. A reply that neither passes nor lists any counts as one issue."""
    if not review.strip() or re.search(r"\A\W*PASS\b|(^|:)\W*PASS\W*\Z", review, re.MULTILINE):
        return []
    return re.findall(r"^\s*(?:[-*•]|\d+[.)])\s+(\S.*)", review, re.MULTILINE) or [review.strip()[:2000]]
