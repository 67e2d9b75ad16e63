"""Finding a crew's file, or a LangGraph project's, and reading it into checked settings."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from steadycrew.core import limits
from steadycrew.core.base import Json
from steadycrew.core.errors import CrewError
from steadycrew.core.suggestions import nearest
from steadycrew.core.text_files import read_text, wanted
from steadycrew.crew.file.agentpool import translate_agentpool
from steadycrew.crew.file.environment import Environment
from steadycrew.crew.file.langgraph_json import PROJECT_FILE, Project, read_project
from steadycrew.crew.file.problems import Place, Problems
from steadycrew.crew.file.schema import AgentFile, CrewFile
from steadycrew.crew.file.validation import EMPTY, validated
from steadycrew.crew.file.yaml_data import parse_yaml

_FILE_NAMES = ("crew.yaml", "crew.yml", "config.yaml", "config.yml")
# A project may have a config.yaml for its own use. One that has none of these keys is taken for that.
_CREW_KEYS = {"agents", "pse", "policy"}
# A file beside a project that has such a name, or such a line, was probably meant to govern it.
_LIKE_A_CREW_FILE = re.compile(r"(steady)?crew\b.*\.ya?ml.*", re.IGNORECASE)
_GOVERNS = re.compile(r"^(policy|guardrails) *:", re.IGNORECASE | re.MULTILINE)


@dataclass(frozen=True)
class CrewSource:
    """A crew as it was read from disk, before it is compiled."""

    name: str
    # The crew file's path as the user gave it, which is how messages show it. It is that of `langgraph.json`
    # for a project that has no crew file.
    path: Path
    # The absolute path of the folder that holds the crew file.
    folder: Path
    file: CrewFile
    environment: Environment
    # What is wrong with the crew so far. Each later stage of loading adds to it.
    problems: Problems
    # The LangGraph project whose graphs are among the crew's agents, if there is one.
    project: Project | None = None


def read_crew(path: str | Path, given_agents: Collection[str] = ()) -> CrewSource:
    """Read a crew's folder or file. Faults that leave enough to check further are collected, not raised.

    `given_agents` names the agents whose code is passed to `load_crew`.
    """
    try:
        named = Path(path).expanduser()
        file_path = _find_crew_file(named)
    except (OSError, RuntimeError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise CrewError(
            f'"{path!s:.60}" is no crew that can be read: {cause}. Give the crew\'s folder first.'
        ) from None
    is_project_named = named.name == PROJECT_FILE
    problems = Problems(str(file_path))
    if file_path.name == PROJECT_FILE:
        _warn_of_unread_files(file_path.parent, problems)
    data = {} if file_path.name == PROJECT_FILE else _read_data(file_path, problems)
    project = _project_of(data, file_path.with_name(PROJECT_FILE), given_agents, problems)
    if is_project_named and project is None:
        project = read_project(named)
        project.problems.warn((), f"{file_path} has agents of its own, so its policy is not applied here.")
        file_path, problems, data = named, Problems(str(named)), {}

    folder = file_path.parent.resolve()
    environment = Environment(folder)
    if project:
        environment.export(project.variables)
    file = validated(CrewFile, environment.expand_settings(data, problems), problems)
    is_beside_project = project is None and file_path.with_name(PROJECT_FILE).exists()
    if problems.found and is_beside_project and file_path.stem == "config":
        problems.add((), f"if this file is the project's own, give the path of {PROJECT_FILE} instead.")
    if file is None:
        problems.raise_any()
    assert file is not None
    if project:
        # From here on, the errors and the warnings of both files are reported together.
        problems.warnings += project.problems.warnings
        shared = replace(project.problems, found=problems.found, warnings=problems.warnings)
        project = replace(project, problems=shared)
        file = _with_graphs(file, project, problems)
    name = _crew_name(file, folder, problems)
    return CrewSource(name, file_path, folder, file, environment, problems, project)


def _find_crew_file(path: Path) -> Path:
    """The crew file, or else the project's `langgraph.json`."""
    if not wanted(path).exists():
        siblings = [str(other) for other in path.parent.iterdir()] if path.parent.is_dir() else []
        hint = nearest(str(path), siblings)
        raise CrewError(
            f"There is no crew at {path}.{hint if 'Did you' in hint else ''} `steadycrew init DIR` makes one."
        )
    if not path.is_dir() and path.name != PROJECT_FILE:
        return path
    folder = path if path.is_dir() else path.parent
    found = [folder / name for name in _FILE_NAMES if wanted(folder / name).exists()]
    if wanted(folder / PROJECT_FILE).exists():
        keys = _CREW_KEYS if path.is_dir() else {"policy"}
        found = [*(one for one in found if one.stem == "crew" or keys & _keys(one)), folder / PROJECT_FILE]
    if found:
        return found[0]
    raise CrewError(
        f"{path} has no crew.yaml or config.yaml, and no {PROJECT_FILE}. Pass the file itself, or run"
        " `steadycrew init DIR`."
    )


def _keys(path: Path) -> set[str]:
    """The keys at the top of a file that may be the project's own, and in a YAML that only it can read."""
    text = read_text(path, limits.CREW_FILE_BYTES)
    try:
        data = parse_yaml(text, Problems(str(path)))
    except CrewError:
        return set(re.findall(r"^(\w+) *:", text, re.MULTILINE))
    return set(data) if isinstance(data, dict) else set()


def _warn_of_unread_files(folder: Path, problems: Problems) -> None:
    """A project needs no crew file, so nothing else would show that one has the wrong name."""
    for path in sorted(folder.glob("*.[yY]*[mM][lL]*")):
        with contextlib.suppress(CrewError):
            text = read_text(path, limits.CREW_FILE_BYTES)
            if _LIKE_A_CREW_FILE.fullmatch(path.name) or _GOVERNS.search(text):
                problems.warn((), f"{path.name} is not read. If it is for steadycrew, name it crew.yaml.")


def _read_data(path: Path, problems: Problems) -> Json:
    data = parse_yaml(read_text(path, limits.CREW_FILE_BYTES), problems)
    if data is None and path.with_name(PROJECT_FILE).exists():
        problems.warn((), "this file is empty, so the project runs with no policy.")
        data = {}
    if not isinstance(data, dict):
        problems.add(
            (), "a crew file is a mapping with the key `agents`, and this one is empty or something else."
        )
        problems.raise_any()
    # Keys that start with x- are a place for YAML anchors.
    data = {key: value for key, value in data.items() if not key.startswith("x-")}
    translate_agentpool(data, problems)
    data["agents"] = _agents_by_name(data.get("agents") or {}, problems)
    _refuse_blanks(data.get("policy", {}), ("policy",), problems)
    return dict(data)


def _project_of(data: Json, path: Path, given_agents: Collection[str], problems: Problems) -> Project | None:
    """The project beside a crew file, if that file has no agents, or leaves an agent's graph to the project.

    Any other crew file is complete by itself, and means the same with or without a project beside it.
    """
    agents = data.get("agents", {})
    if not path.exists() or "pse" in data or not isinstance(agents, dict):
        return None
    if not agents:
        return read_project(path)
    waiting = {
        name
        for name, agent in agents.items()
        if isinstance(agent, dict) and agent.get("type") == "graph" and not agent.get("graph")
    } - set(given_agents)
    if not waiting:
        return None
    try:
        project = read_project(path)
    except CrewError as error:
        problems.warn(
            ("agents",), f"no graph is taken from {PROJECT_FILE}, which has a fault: {error.message}"
        )
        return None
    return project if waiting & set(project.agent_names.values()) else None


def _with_graphs(file: CrewFile, project: Project, problems: Problems) -> CrewFile:
    """Give the crew an agent for each graph. The first starts a turn, unless the file says what does."""
    agents = dict(file.agents)
    for name, graph in project.graphs.items():
        agent_name = project.agent_names[name]
        agent = agents.get(agent_name, AgentFile(type="graph"))
        if agent.type != "graph":
            message = f"{PROJECT_FILE} has a graph of this name. Rename the agent, or give it `type: graph`."
            problems.add(("agents", agent_name), message)
            continue
        description = agent.description or graph.description or ""
        agents[agent_name] = agent.model_copy(
            update={"graph": agent.graph or graph.path, "description": description}
        )
    has_routes = any(agent.type == "supervisor" or agent.connections for agent in agents.values())
    has_start = file.entry or file.graph or file.teams or file.topology.edges or has_routes
    entry = file.entry if has_start else next(iter(project.agent_names.values()))
    return file.model_copy(update={"agents": agents, "entry": project.agent_names.get(entry or "", entry)})


def _refuse_blanks(value: Any, place: Place, problems: Problems) -> None:
    """Report keys with no value. YAML reads those as null, which would silently mean no gate or no limit."""
    if value is None:
        problems.add(place, EMPTY)
    elif isinstance(value, dict):
        for key, inner in value.items():
            _refuse_blanks(inner, (*place, key), problems)


def _agents_by_name(agents: Any, problems: Problems) -> Any:
    """Turn `agents` into a mapping by name. It may be written as one, or as a list of named agents."""
    if isinstance(agents, dict):
        for name, agent in agents.items():
            if isinstance(agent, dict) and agent.get("name", name) != name:
                problems.add(
                    ("agents", name, "name"), f'the key above names this agent "{name}". Remove one name.'
                )
        return {name: {} if agent is None else agent for name, agent in agents.items()}
    if not isinstance(agents, list):
        return agents
    named: Json = {}
    for index, agent in enumerate(agents):
        name = agent.get("name") if isinstance(agent, dict) else None
        if not isinstance(name, str):
            problems.add(("agents", index), "each agent in the list needs a `name`, as text.")
        elif name in named:
            problems.add(
                ("agents", index),
                f'there is already an agent "{name}", on line {problems.lines["agents", name]}.',
            )
        else:
            named[name] = agent
            # Later problems refer to the agent by name, so its lines must be found under that name too.
            moved = {
                place[2:]: line for place, line in problems.lines.items() if place[:2] == ("agents", index)
            }
            problems.lines.update({("agents", name, *rest): line for rest, line in moved.items()})
    return named


def _crew_name(file: CrewFile, folder: Path, problems: Problems) -> str:
    name = file.name or re.sub(r"[^\w.-]+", "-", folder.name)[:64] or "crew"
    if not re.fullmatch(r"[\w.-]{1,64}", name):
        problems.add(("name",), "a crew's name may have at most 64 letters, digits, dots, _ and -.")
    return name
