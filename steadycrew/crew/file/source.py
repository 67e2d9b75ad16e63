"""Finding a crew's file and reading it into checked settings."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steadycrew.core import limits
from steadycrew.core.base import Json
from steadycrew.core.errors import CrewError
from steadycrew.core.suggestions import nearest
from steadycrew.core.text_files import read_text
from steadycrew.crew.file.environment import Environment
from steadycrew.crew.file.problems import Place, Problems
from steadycrew.crew.file.schema import CrewFile
from steadycrew.crew.file.validation import EMPTY, validated
from steadycrew.crew.file.yaml_data import parse_yaml

_FILE_NAMES = ("crew.yaml", "crew.yml", "config.yaml", "config.yml")


@dataclass(frozen=True)
class CrewSource:
    """A crew as it was read from disk, before it is compiled."""

    name: str
    # The crew file's path as the user gave it, which is how messages show it.
    path: Path
    # The absolute path of the folder that holds the crew file.
    folder: Path
    file: CrewFile
    environment: Environment
    # What is wrong with the crew so far. Each later stage of loading adds to it.
    problems: Problems


def read_crew(path: str | Path) -> CrewSource:
    """Read a crew's folder or file. Faults that leave enough to check further are collected, not raised."""
    try:
        file_path = _find_crew_file(Path(path).expanduser())
    except (OSError, RuntimeError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise CrewError(
            f'"{path!s:.60}" is no crew that can be read: {cause}. Give the crew\'s folder first.'
        ) from None
    folder = file_path.parent.resolve()
    problems = Problems(str(file_path))
    environment = Environment(folder)
    file = _read_settings(file_path, environment, problems)
    return CrewSource(_crew_name(file, folder, problems), file_path, folder, file, environment, problems)


def _find_crew_file(path: Path) -> Path:
    if not path.exists():
        siblings = [str(other) for other in path.parent.iterdir()] if path.parent.is_dir() else []
        hint = nearest(str(path), siblings)
        raise CrewError(
            f"There is no crew at {path}.{hint if 'Did you' in hint else ''} `steadycrew init DIR` makes one."
        )
    if not path.is_dir():
        return path
    if found := [path / name for name in _FILE_NAMES if (path / name).exists()]:
        return found[0]
    raise CrewError(
        f"{path} has no crew.yaml or config.yaml. Pass the file itself, or run `steadycrew init DIR`."
    )


def _read_settings(path: Path, environment: Environment, problems: Problems) -> CrewFile:
    data = parse_yaml(read_text(path, limits.CREW_FILE_BYTES), problems)
    file = None
    if isinstance(data, dict):
        # Keys that start with x- are a place for YAML anchors.
        data = {key: value for key, value in data.items() if not key.startswith("x-")}
        data["agents"] = _agents_by_name(data.get("agents") or {}, problems)
        _refuse_blanks(data.get("policy", {}), ("policy",), problems)
        file = validated(CrewFile, environment.expand_settings(data, problems), problems)
    else:
        problems.add(
            (), "a crew file is a mapping with the key `agents`, and this one is empty or something else."
        )
    if file is None:
        problems.raise_any()
    assert file is not None
    return file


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
