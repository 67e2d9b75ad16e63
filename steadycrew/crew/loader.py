"""Loading a crew from its folder."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from langchain_core.language_models import BaseChatModel

from steadycrew.authoring.agents import AgentMiddleware
from steadycrew.core import limits
from steadycrew.core.base import Json
from steadycrew.core.errors import CrewError
from steadycrew.core.settings.sections import ModelSettings
from steadycrew.core.suggestions import nearest
from steadycrew.core.text_files import read_text
from steadycrew.core.wire.plan import BOUND, SCRIPTED
from steadycrew.crew import verified
from steadycrew.crew.code.models import name_of
from steadycrew.crew.code.script import Script
from steadycrew.crew.compile.checks import check_models, check_policy
from steadycrew.crew.compile.compiler import Compiler
from steadycrew.crew.crew import Crew
from steadycrew.crew.file.environment import Environment
from steadycrew.crew.file.problems import Place, Problems
from steadycrew.crew.file.schema import CrewFile
from steadycrew.crew.file.validation import EMPTY, validated
from steadycrew.crew.file.yaml_data import parse_yaml

_FILE_NAMES = ("crew.yaml", "crew.yml", "config.yaml", "config.yml")
SUMMARISER = "summary"


def load_crew(
    path: str | Path,
    *,
    agents: Mapping[str, Any] | None = None,
    model: str | BaseChatModel | None = None,
    base_url: str | None = None,
    scripted: bool = False,
    middleware: Sequence[AgentMiddleware] = (),
) -> Crew:
    """Load the crew in a folder, or a crew file. Raises `CrewError` with every problem that it has.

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
    try:
        source = _crew_file(Path(path).expanduser())
    except (OSError, RuntimeError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise CrewError(
            f'"{path!s:.60}" is no crew that can be read: {cause}. Give the crew\'s folder first.'
        ) from None
    folder = source.parent.resolve()
    problems = Problems(str(source))
    environment = Environment(folder)
    file = _read(source, environment, problems)
    name = _crew_name(file, folder, problems)
    if file.pse:
        with problems.at("pse"):
            file = verified.expand(file, file.pse, folder)
        if file.graph is None:
            problems.raise_any()
    if scripted and (model or base_url):
        raise CrewError(
            "A scripted run uses no model. Leave out either --scripted, or --model and --base-url."
        )

    instance = model if isinstance(model, BaseChatModel) else None
    crew = Crew(name, folder, file, environment, problems, agents or {}, instance, middleware, before_import)
    script = _script(source.parent, file, problems, required=scripted)
    choose = partial(_choose_model, model, base_url, scripted)
    crew.plan = Compiler(crew, choose, middleware, script if scripted else None).compile()
    check_policy(crew, crew.plan, tools_known=not any(node.mcp_servers for node in crew.nodes.values()))
    check_models(crew, crew.plan, overridden=bool(model or scripted))
    problems.raise_any()
    return crew


def _crew_file(path: Path) -> Path:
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


def _read(source: Path, environment: Environment, problems: Problems) -> CrewFile:
    data = parse_yaml(read_text(source, limits.CREW_FILE_BYTES), problems)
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
    """A gate or a limit that was left empty must not pass for having none."""
    if value is None:
        problems.add(place, EMPTY)
    for key, inner in value.items() if isinstance(value, dict) else ():
        _refuse_blanks(inner, (*place, key), problems)


def _agents_by_name(agents: Any, problems: Problems) -> Any:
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


def _script(folder: Path, file: CrewFile, crew_problems: Problems, *, required: bool) -> Json | None:
    """The script. One that won't be used is left unread, so that it can't stop a real run."""
    path = folder / "script.yaml"
    if not required:
        return None
    if not path.exists():
        if all(agent.type in ("custom", "graph") for agent in file.agents.values()):
            return {}
        raise CrewError(
            f"--scripted needs the file {path}, with the model's replies. Write it, or use a real model."
        )
    problems = Problems(str(path), found=crew_problems.found)
    script = validated(Script, parse_yaml(read_text(path, limits.CREW_FILE_BYTES), problems) or {}, problems)
    known = [*file.agents, SUMMARISER, *(["planner", "evaluator"] if file.pse else [])]
    for agent in script.root if script else ():
        if agent not in known:
            problems.add((agent,), f'the crew has no agent "{agent}".' + nearest(agent, known))
    return script.model_dump(exclude_defaults=True) if script else None


def _choose_model(
    model: str | BaseChatModel | None, base_url: str | None, scripted: bool, written: ModelSettings | None
) -> ModelSettings | None:
    if scripted:
        return ModelSettings(name=SCRIPTED)
    if isinstance(model, BaseChatModel):
        return ModelSettings(name=BOUND + name_of(model), price=written.price if written else None)
    if model and not (written and written.name == model):
        # Another model has other parameters. The price in the file is the best guess for a private server.
        price = written.price if written and base_url else None
        written = ModelSettings(name=model, price=price)
    return written.model_copy(update={"base_url": base_url}) if written and base_url else written
