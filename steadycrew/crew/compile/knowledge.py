"""Reading an agent's knowledge into the plan, so that a turn keeps the version that it began with."""

from __future__ import annotations

import asyncio
import inspect
import posixpath
import threading
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from steadycrew.authoring.plugins import KnowledgeLoader, TokenCounter
from steadycrew.core import limits
from steadycrew.core.errors import CrewError
from steadycrew.core.secrets import describe
from steadycrew.core.settings.sections import Count, Setting
from steadycrew.core.suggestions import nearest
from steadycrew.core.text_files import read_text, wanted
from steadycrew.core.wire.plan import KnowledgeModule
from steadycrew.crew.file.problems import Problems
from steadycrew.crew.file.validation import validated
from steadycrew.crew.file.yaml_data import parse_yaml
from steadycrew.crew.templates import TURN_PLACEHOLDERS, placeholders

CONFIG_FILE = "react_config.yaml"
CORE_PROMPT_FILE = "react_core.md"

# A key that is written with no value counts as an empty mapping.
_OrEmpty = BeforeValidator(lambda value: value or {})


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value or []


Texts = Annotated[list[str], BeforeValidator(_as_list)]


class Action(Setting):
    """New wording for the agent's tool of the same name."""

    description: str = ""
    parameters: Annotated[dict[str, str], _OrEmpty] = {}
    required: Texts = []


class ModuleSettings(Setting):
    """One knowledge module, as it is written."""

    description: str = ""
    # The paths of the files whose texts make up the module.
    modules: Texts = []
    dependencies: Texts = []
    triggers: Texts = []
    max_tokens: Count | None = None


class ReactConfig(Setting):
    max_passes: Count = 5
    actions: Annotated[dict[str, Annotated[Action, _OrEmpty]], _OrEmpty] = {}
    # The knowledge modules. The key is graphcrew's, and has nothing to do with a session's slots.
    slots: Annotated[dict[str, ModuleSettings], _OrEmpty] = {}


@dataclass(frozen=True)
class Knowledge:
    """One agent's knowledge folder, once it has been read."""

    # The text of react_core.md, which is added to the agent's prompt.
    core_prompt: str
    config: ReactConfig
    modules: dict[str, KnowledgeModule]
    # For reporting further faults at their lines in react_config.yaml.
    problems: Problems


class FolderLoader(KnowledgeLoader):
    def __init__(self, base: Path) -> None:
        self.base = base
        self.files_read: set[Path] = set()

    def read(self, path: str) -> str:
        file = self.base / path
        if not file.resolve().is_relative_to(self.base.resolve()):
            raise CrewError(f'"{path}" is a link that leads out of {self.base}. Move the file inside.')
        if not file.exists():
            raise FileNotFoundError(path)
        self.files_read.add(file)
        return read_text(file, limits.PROMPT_BYTES)


class Library:
    """Reads agents' knowledge from one loader, with a time limit on each file."""

    def __init__(self, loader: KnowledgeLoader, seconds: float | None, counter: TokenCounter) -> None:
        self.loader = loader
        self._seconds = seconds
        self._counter = counter
        # The knowledge that it has found so far, by agent.
        self.loaded: dict[str, Knowledge] = {}

    def load(self, agent: str, crew_problems: Problems) -> Knowledge | None:
        """The agent's knowledge, or None if it has none. Its problems are added to the crew's."""
        config_text = self._read(f"{agent}/{CONFIG_FILE}")
        core_prompt = self._read(f"{agent}/{CORE_PROMPT_FILE}")
        if config_text is None and core_prompt is None:
            return None
        base = self.loader.base if isinstance(self.loader, FolderLoader) else Path()
        problems = Problems(
            str(base / agent / CONFIG_FILE), found=crew_problems.found, warnings=crew_problems.warnings
        )
        try:
            data = parse_yaml(config_text or "", problems)
        except CrewError:
            data = None  # The fault is reported already, and the rest of the crew can still be checked.
        config = validated(ReactConfig, data or {}, problems) or ReactConfig()
        modules = {name: self._module(agent, name, config, problems) for name in config.slots}
        for name in modules:
            with problems.at("slots", name, "dependencies"):
                load_order(modules, [name])  # Raises if the dependencies form a cycle.
        self.loaded[agent] = Knowledge(core_prompt or "", config, modules, problems)
        return self.loaded[agent]

    def _module(self, agent: str, name: str, config: ReactConfig, problems: Problems) -> KnowledgeModule:
        settings = config.slots[name]
        texts = []
        for index, written_path in enumerate(settings.modules):
            with problems.at("slots", name, "modules", index):
                texts.append(self._read_module_file(agent, written_path).strip())
                if not texts[-1]:
                    problems.warn(("slots", name, "modules", index), f"{written_path} is empty.")
        for index, needed in enumerate(settings.dependencies):
            if needed not in config.slots:
                message = f'there is no slot "{needed}".' + nearest(needed, config.slots)
                problems.add(("slots", name, "dependencies", index), message)
        text = "\n\n".join(texts)
        if not settings.modules and not settings.dependencies:
            problems.warn(("slots", name), "this module has no text. List its files in `modules`.")
        if names := sorted(placeholders(text).intersection(TURN_PLACEHOLDERS)):
            message = f"{{{names[0]}}} is not filled in a module. Move it to the agent's prompt."
            problems.warn(("slots", name), message)
        limit = settings.max_tokens
        if limit and (size := self._counter.count(text)) > limit:
            message = f"its modules have {size:,} tokens. Shorten them, or raise this limit of {limit:,}."
            problems.add(("slots", name, "max_tokens"), message)
        dependencies = [needed for needed in settings.dependencies if needed in config.slots]
        return KnowledgeModule(
            description=settings.description, text=text, dependencies=dependencies, triggers=settings.triggers
        )

    def _read_module_file(self, agent: str, written_path: str) -> str:
        path = posixpath.normpath(posixpath.join(agent, written_path.replace("\\", "/")))
        if path.startswith(("/", "../")) or path == "..":
            raise CrewError(f'"{written_path}" is outside the knowledge folder. Move the file inside.')
        if (text := self._read(path)) is None:
            raise CrewError(f'there is no file "{path}". Paths start at the agent\'s own folder.')
        return text

    def _read(self, path: str) -> str | None:
        """The text of a file, or None if there is no such file.

        The loader runs in a thread of its own. That lets us give up on one that hangs, and lets an async one
        run even if `load_crew` was called from an event loop.
        """
        outcome: Future[Any] = Future()
        if isinstance(self.loader, FolderLoader):
            wanted(self.loader.base / path)

        def read() -> None:
            try:
                text = self.loader.read(path)
                outcome.set_result(asyncio.run(text) if inspect.iscoroutine(text) else text)
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=read, daemon=True).start()
        try:
            text = outcome.result(self._seconds)
        except FileNotFoundError:
            return None
        except CrewError:
            raise
        except TimeoutError:
            raise CrewError(f'reading "{path}" took too long. See timeout.file_io_seconds.') from None
        except Exception as error:
            raise CrewError(f'the knowledge loader failed on "{path}": {describe(error)}.') from None
        if not isinstance(text, str):
            raise CrewError(
                f'the knowledge loader gave a {type(text).__name__} for "{path}". It must return text, or'
                " raise FileNotFoundError."
            )
        return text


def load_order(modules: Mapping[str, KnowledgeModule], wanted: Iterable[str]) -> list[str]:
    """The modules `wanted` and all that they depend on, each once and after its own dependencies."""
    order: dict[str, None] = {}

    def visit(name: str, trail: tuple[str, ...]) -> None:
        if name in trail:
            raise CrewError(f"these depend on each other: {' → '.join([*trail, name])}. Break the cycle.")
        if len(trail) > limits.YAML_DEPTH:
            raise CrewError(f"dependencies go over {limits.YAML_DEPTH} deep. Flatten them.")
        if name not in order:
            for needed in modules[name].dependencies:
                visit(needed, (*trail, name))
            order[name] = None

    for name in wanted:
        visit(name, ())
    return list(order)
