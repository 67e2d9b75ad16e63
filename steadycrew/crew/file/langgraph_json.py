"""Reading `langgraph.json`, the file in which a project describes itself to LangGraph's server."""

from __future__ import annotations

import json
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field

from steadycrew.core import limits
from steadycrew.core.base import Json, as_text, digest
from steadycrew.core.settings.sections import shorthand
from steadycrew.core.suggestions import nearest
from steadycrew.core.text_files import read_text
from steadycrew.crew.file.environment import read_env_file
from steadycrew.crew.file.problems import Place, Problems
from steadycrew.crew.file.schema import name_fault
from steadycrew.crew.file.validation import validated

PROJECT_FILE = "langgraph.json"

# These say how to build the server's Docker image, so they have no bearing on how a graph runs.
_IMAGE_KEYS = {
    "$schema",
    "api_version",
    "base_image",
    "dockerfile_lines",
    "image_distro",
    "keep_pkg_tools",
    "node_version",
    "pip_config_file",
    "pip_installer",
    "python_version",
    "source",
}
# What is lost with each setting that only LangGraph's server acts on.
_NOT_HONOURED: dict[Place, str] = {
    ("auth",): "its handlers never run, so they check nobody and hide nothing. Authenticate users in your own"
    " application, and send each turn with its user_id.",
    ("encryption",): "the state is encrypted only if STEADYCREW_KEYS is set.",
    ("checkpointer",): "the state is kept in Redis, for as long as its session.",
    ("store", "ttl"): "the store's items don't expire, and `put` raises if it is given a `ttl`.",
    ("http",): "steadycrew serves none of these routes.",
    ("webhooks",): "no webhook is called. Follow the turn's events instead.",
}
_JAVASCRIPT = re.compile(r"\.[cm]?[jt]sx?(:|$)")
# Leaves room for the prefix of the tool with which a supervisor hands work to the agent.
_AGENT_NAME_CHARS = 52


class GraphEntry(BaseModel):
    path: str
    description: str | None = None


class StoreIndex(BaseModel):
    embed: str
    # The parts of an item to embed. By default it is the whole item.
    fields: list[str] | None = None


class _Store(BaseModel):
    index: StoreIndex | None = None


def _file_or_mapping(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: as_text(item) for name, item in value.items() if item is not None}
    if not isinstance(value, str | None):
        raise ValueError("give the path of a file, or a mapping of variables")
    return value


class _ProjectFile(BaseModel):
    graphs: dict[str, Annotated[GraphEntry, shorthand("path")]]
    dependencies: list[str] = Field(default_factory=list)
    env: Annotated[str | dict[str, str] | None, BeforeValidator(_file_or_mapping)] = None
    store: _Store | None = None


@dataclass(frozen=True)
class Project:
    # The folder that holds the file, as the user gave it.
    folder: Path
    # Both are keyed by a graph's name in the file, which may be no valid name for an agent.
    graphs: dict[str, GraphEntry]
    agent_names: dict[str, str]
    # The file's `dependencies`: the folders among them, and the packages that are to be installed.
    local_dependencies: list[Path]
    packages: list[str]
    variables: dict[str, str]
    index: StoreIndex | None
    problems: Problems


def read_project(path: Path) -> Project:
    """Raises `CrewError` with every fault of the file."""
    problems = Problems(str(path))
    data = _parse(read_text(path, limits.CREW_FILE_BYTES), problems)
    _warn_of_unused_keys(data, problems)
    file = validated(_ProjectFile, data, problems)
    problems.raise_any()
    assert file is not None

    graphs = _python_graphs(file.graphs, problems)
    folders, packages = _split_dependencies(file.dependencies, path.parent, problems)
    beside = path.with_name(".env")
    variables = read_env_file(beside) if beside.is_file() else {}
    variables |= _variables(file.env, path.parent, problems)
    problems.raise_any()
    index = file.store.index if file.store else None
    return Project(
        path.parent, graphs, _agent_names(list(graphs)), folders, packages, variables, index, problems
    )


def local_path(folder: Path, written: str) -> Path:
    """The absolute form of a path in the file, which may have been written on Windows."""
    return (folder / written.strip().replace("\\", "/")).resolve()


def _parse(text: str, problems: Problems) -> Json:
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        problems.add(
            (),
            f"this is not valid JSON: {getattr(error, 'msg', error)}. JSON needs plain spaces and straight"
            " double quotes, and allows no comments and no comma before a closing bracket.",
            getattr(error, "lineno", None),
        )
        data = {}
    if not isinstance(data, dict):
        problems.add((), "the file must hold a JSON object with the key `graphs`.")
    problems.raise_any()
    _note_lines(data, (), text, 0, problems)
    return dict(data)


def _note_lines(data: Any, place: Place, text: str, start: int, problems: Problems) -> None:
    """The JSON parser keeps no positions, so look for each key in the text that follows its parent."""
    for key, value in data.items() if isinstance(data, dict) and len(place) < 3 else ():
        pattern = re.compile(re.escape(json.dumps(key, ensure_ascii=False)) + r"\s*:")
        if found := pattern.search(text, start):
            problems.lines[*place, key] = text.count("\n", 0, found.start()) + 1
            _note_lines(value, (*place, key), text, found.end(), problems)


def _warn_of_unused_keys(data: Json, problems: Problems) -> None:
    store = data["store"] if isinstance(data.get("store"), dict) else {}
    unused: list[Place] = [
        *((key,) for key in data if data[key] and key not in (*_ProjectFile.model_fields, *_IMAGE_KEYS)),
        *(("store", key) for key in store if store[key] and key not in _Store.model_fields),
    ]
    for place in unused:
        hint = nearest(str(place[-1]), [*_ProjectFile.model_fields, *_Store.model_fields])
        otherwise = "steadycrew has no such setting." + (hint if "Did you" in hint else "")
        problems.warn(place, f"this is ignored: {_NOT_HONOURED.get(place, otherwise)}")


def _python_graphs(graphs: dict[str, GraphEntry], problems: Problems) -> dict[str, GraphEntry]:
    kept = {name: entry for name, entry in graphs.items() if not _JAVASCRIPT.search(entry.path)}
    for name in graphs:
        if name not in kept:
            problems.warn(("graphs", name), "this graph is left out, since it is written in JavaScript.")
    if not kept:
        example = '"agent": "./src/agent/graph.py:graph"'
        problems.add(("graphs",), f"there is no graph in Python here. Name one, as in {example}.")
    return kept


def _split_dependencies(written: list[str], folder: Path, problems: Problems) -> tuple[list[Path], list[str]]:
    folders, packages = [], []
    for index, entry in enumerate(written):
        if (path := local_path(folder, entry)).is_dir():
            folders.append(path)
        elif entry.startswith("."):
            problems.warn(("dependencies", index), f"there is no folder {entry}. Correct the path.")
        else:
            packages.append(entry)
    return folders, packages


def _variables(env: str | dict[str, str] | None, folder: Path, problems: Problems) -> dict[str, str]:
    if isinstance(env, dict):
        for name, value in env.items():
            if not name or "=" in name or "\0" in name + value:
                problems.add(("env", name), "no variable can have this name or this value. Correct it.")
        return env
    if env and (path := local_path(folder, env)).exists():
        return read_env_file(path)
    # Such a file is seldom committed, and a deployment has its variables in the environment instead.
    if env:
        problems.warn(
            ("env",), f"there is no file {env}. Create it, or set its variables in the environment."
        )
    return {}


def _agent_names(graph_names: list[str]) -> dict[str, str]:
    """A graph's own name where an agent may have it, and otherwise one that is made from it."""
    names = {name: name for name in graph_names if not name_fault(name)}
    for name in graph_names:
        if name not in names:
            unaccented = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
            made = re.sub(r"[^\w-]+", "_", unaccented).strip("_")[:_AGENT_NAME_CHARS]
            is_usable = not name_fault(made) and made not in names.values()
            names[name] = made if is_usable else f"graph_{digest(name, length=6)}"
    return {name: names[name] for name in graph_names}
