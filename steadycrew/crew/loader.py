"""Loading a crew: read its file, compile it, build its graphs, and check the whole."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from langchain_core.language_models import BaseChatModel

from steadycrew.authoring.agents import AgentMiddleware
from steadycrew.core import limits
from steadycrew.core.base import Json
from steadycrew.core.errors import CrewError
from steadycrew.core.suggestions import nearest
from steadycrew.core.text_files import read_text, wanted
from steadycrew.crew.code.importing import Importer
from steadycrew.crew.code.live import LiveObjects
from steadycrew.crew.code.project_imports import ProjectImporter
from steadycrew.crew.code.script import Script
from steadycrew.crew.compile import verified_task
from steadycrew.crew.compile.checks import check_prices, check_rate_limits
from steadycrew.crew.compile.compiler import Compiler, with_graphs_built
from steadycrew.crew.compile.mcp_tools import servers_used
from steadycrew.crew.compile.model_choice import ModelOverride
from steadycrew.crew.compile.project import build_graphs, with_graph_choices
from steadycrew.crew.crew import Crew
from steadycrew.crew.file.problems import Problems
from steadycrew.crew.file.source import CrewSource, read_crew
from steadycrew.crew.file.validation import validated
from steadycrew.crew.file.yaml_data import parse_yaml

# The model call that summarises a session belongs to no agent. It goes by this name, in script.yaml too.
SUMMARISER = "summary"
_OWN_MODELS = (
    "a model that a graph makes itself is not replaced by --model, --base-url or --scripted. Choose it with"
    " the project's own settings."
)


def load_crew(
    path: str | Path,
    *,
    agents: Mapping[str, Any] | None = None,
    model: str | BaseChatModel | None = None,
    base_url: str | None = None,
    scripted: bool = False,
    middleware: Sequence[AgentMiddleware] = (),
) -> Crew:
    """Load the crew or the LangGraph project in a folder or a file. Raises `CrewError` with every problem.

    `agents` gives custom and graph agents their code, by name. `model` and `base_url` replace every
    agent's, and `scripted` replaces them with the folder's `script.yaml`. `middleware` goes outermost.
    """
    return load_with_hook(
        path,
        lambda: None,
        agents=agents,
        model=model,
        base_url=base_url,
        scripted=scripted,
        middleware=middleware,
    )


def load_with_hook(
    path: str | Path,
    before_import: Callable[[], None],
    *,
    agents: Mapping[str, Any] | None = None,
    model: str | BaseChatModel | None = None,
    base_url: str | None = None,
    scripted: bool = False,
    middleware: Sequence[AgentMiddleware] = (),
) -> Crew:
    """Like `load_crew`, but call `before_import` before each import of a module that the crew names.

    The hook covers the crew's own modules and installed ones, but not steadycrew's. It stays in place after
    loading, and may be called many times.
    """
    source = _with_verified_task_expanded(read_crew(path, agents or ()))
    if scripted and (model or base_url):
        raise CrewError(
            "A scripted run uses no model. Leave out either --scripted, or --model and --base-url."
        )
    # A script that won't be used is left unread, so that a fault in it can't stop a real run.
    script = _read_script(source) if scripted else None
    model_object = model if isinstance(model, BaseChatModel) else None
    importer = _importer(source, before_import)
    live = LiveObjects(source, importer, agents or {}, model_object, script)

    compiler = Compiler(source, live, ModelOverride(model, base_url, scripted))
    plan, plugins = compiler.compile(middleware, script)
    was_given_objects = bool(agents or middleware) or model_object is not None
    crew = Crew(source, plan, plugins, live, was_given_objects=was_given_objects)
    problems = source.problems
    if project := source.project:
        build_graphs(plan, project, crew.graph)
        plan = with_graph_choices(plan, project, problems)
        if model or base_url or scripted:
            project.problems.warn(("graphs",), _OWN_MODELS)
    crew.plan = plan = with_graphs_built(plan, crew.graph, problems)

    crew.check_policy(has_all_tools=not servers_used(plan))
    check_prices(plan, source.file, problems)
    check_rate_limits(plan, problems, models_overridden=bool(model or scripted))
    problems.raise_any()
    return crew


def _importer(source: CrewSource, before_import: Callable[[], None]) -> Importer:
    if source.project:
        return ProjectImporter(source.name, source.project, source.file.python_path, before_import)
    return Importer(source.name, source.folder, source.file.python_path, before_import)


def _with_verified_task_expanded(source: CrewSource) -> CrewSource:
    if source.file.pse:
        with source.problems.at("pse"):
            return replace(source, file=verified_task.expand(source.file, source.file.pse, source.folder))
        # The task couldn't be expanded. With no pipeline to check, going on would only report false faults.
        if source.file.graph is None:
            source.problems.raise_any()
    return source


def _read_script(source: CrewSource) -> Json | None:
    """Read script.yaml, which holds the model's replies. Its faults are added to the crew's."""
    file = source.file
    path = source.path.parent / "script.yaml"
    if not wanted(path).exists():
        if all(agent.type in ("custom", "graph") for agent in file.agents.values()):
            return {}
        raise CrewError(
            f"--scripted needs the file {path}, with the model's replies. Write it, or use a real model."
        )
    problems = Problems(str(path), found=source.problems.found)
    script = validated(Script, parse_yaml(read_text(path, limits.CREW_FILE_BYTES), problems) or {}, problems)
    if script is None:
        return None
    known = [*file.agents, SUMMARISER]
    if file.pse:
        known += ["planner", "evaluator"]  # The script may keep their rules while the task does without them.
    for agent in script.root:
        if agent not in known:
            problems.add((agent,), f'the crew has no agent "{agent}".' + nearest(agent, known))
    rules: Json = script.model_dump(exclude_defaults=True)
    return rules
