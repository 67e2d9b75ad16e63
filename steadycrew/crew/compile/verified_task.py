"""Writing a verified task, the `pse` section of a crew file, out as ordinary agents and a pipeline.

    load_data -> [planner] -> specialist -> normalize -> [evaluator] -> verify -> deliver
                                                ^                          |
                                                +--------- fixer <---------+

The steps in brackets are optional. In deterministic mode, `load_data` goes straight to `normalize`.
"""

from __future__ import annotations

from pathlib import Path

from steadycrew.core.base import Json
from steadycrew.core.errors import CrewError
from steadycrew.core.text_files import wanted
from steadycrew.crew.file.schema import AgentFile, CrewFile, GraphFile, ToolEntry, VerifiedTask

# The steps that are plain functions, and the module that has them. Stored plans hold these paths.
_CODE_STEPS = ("load_data", "normalize", "verify", "deliver")
_CODE_MODULE = "steadycrew.crew.verified"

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
_TEMPLATES = {
    "planner": _BRIEF,
    "specialist": _BRIEF + _PLAN,
    "evaluator": _BRIEF + _REVIEW,
    "fixer": _BRIEF + _FIX,
}


def expand(file: CrewFile, task: VerifiedTask, folder: Path) -> CrewFile:
    """The same crew file, with the task written out as agents and a pipeline."""
    if file.agents or file.graph or file.teams:
        raise CrewError("a verified task is a crew of its own. Remove agents, graph and teams.")
    prompts = {role: f"{task.prompts}/{role}.md" for role in ("planner", "specialist", "evaluator")}
    if not wanted(folder / prompts["specialist"]).exists():
        raise CrewError(f"the task needs the prompt {prompts['specialist']}.")
    has_planner = task.use_planner and wanted(folder / prompts["planner"]).exists()
    has_evaluator = wanted(folder / prompts["evaluator"]).exists()

    agents = {name: AgentFile(type="custom", handler=f"{_CODE_MODULE}:{name}") for name in _CODE_STEPS}
    agents["specialist"] = agents["fixer"] = AgentFile(prompt_file=prompts["specialist"])
    if has_planner:
        tools = [ToolEntry(use=tool) for tool in task.tools]
        agents["planner"] = AgentFile(prompt_file=prompts["planner"], tools=tools)
    if has_evaluator:
        agents["evaluator"] = AgentFile(prompt_file=prompts["evaluator"])

    steps = [{"id": name, "prompt_template": _TEMPLATES.get(name)} for name in agents]
    edges = _edges(has_planner=has_planner, has_evaluator=has_evaluator)
    pipeline = GraphFile.model_validate({"name": "task", "steps": steps, "edges": edges})
    limits = file.limits
    if "max_steps" not in limits.model_fields_set:
        # Each round of fixing takes three more steps: fixer, normalize and verify.
        limits = limits.model_copy(update={"max_steps": 100 + 3 * task.max_retries})
    return file.model_copy(update={"agents": agents, "graph": pipeline, "limits": limits})


def _edges(*, has_planner: bool, has_evaluator: bool) -> list[Json]:
    """The pipeline's edges. Their order is part of the plan, and so of the crew's version."""
    edges = [
        _edge("load_data", "normalize", _when("deterministic", True)),
        _edge("load_data", "planner" if has_planner else "specialist", _when("deterministic", False)),
    ]
    if has_planner:
        edges.append(_edge("planner", "specialist"))
    edges.append(_edge("specialist", "normalize"))
    if has_evaluator:
        edges += [
            _edge("normalize", "evaluator", _when("review", True)),
            _edge("evaluator", "verify"),
            _edge("normalize", "verify", _when("review", False)),
        ]
    else:
        edges.append(_edge("normalize", "verify"))
    return [
        *edges,
        _edge("verify", "fixer", _when("will_fix", True)),
        _edge("fixer", "normalize"),
        _edge("verify", "deliver", {"type": "jinja2", "template": "{{ input.will_fix is undefined }}"}),
    ]


def _edge(source: str, target: str, condition: Json | None = None) -> Json:
    return {"from": source, "to": target, "condition": condition}


def _when(field: str, value: bool) -> Json:
    return {"type": "match", "field": field, "value": value}
