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
from steadycrew.core.text_files import read_text
from steadycrew.core.wire.plan import KnowledgeModule
from steadycrew.crew.file.problems import Problems
from steadycrew.crew.file.validation import validated
from steadycrew.crew.file.yaml_data import parse_yaml

CONFIG, CORE = "react_config.yaml", "react_core.md"

_OrEmpty = BeforeValidator(lambda value: value or {})
Texts = Annotated[
    list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value or [])
]


class Action(Setting):
    description: str = ""
    parameters: Annotated[dict[str, str], _OrEmpty] = {}
    required: Texts = []


class SlotFile(Setting):
    description: str = ""
    modules: Texts = []
    dependencies: Texts = []
    triggers: Texts = []
    max_tokens: Count | None = None


class ReactConfig(Setting):
    max_passes: Count = 5
    actions: Annotated[dict[str, Annotated[Action, _OrEmpty]], _OrEmpty] = {}
    slots: Annotated[dict[str, SlotFile], _OrEmpty] = {}


@dataclass(frozen=True)
class Knowledge:
    core: str
    config: ReactConfig
    slots: dict[str, KnowledgeModule]
    problems: Problems


class FolderLoader(KnowledgeLoader):
    def __init__(self, base: Path) -> None:
        self.base = base

    def read(self, path: str) -> str:
        file = self.base / path
        if not file.resolve().is_relative_to(self.base.resolve()):
            raise CrewError(f'"{path}" is a link that leads out of {self.base}. Move the file inside.')
        if not file.exists():
            raise FileNotFoundError(path)
        return read_text(file, limits.PROMPT_BYTES)


class Library:
    """One loader's knowledge, read under a time limit."""

    def __init__(self, loader: KnowledgeLoader, seconds: float | None, counter: TokenCounter) -> None:
        self._loader = loader
        self._seconds = seconds
        self._counter = counter

    def load(self, agent: str, found: list[str]) -> Knowledge | None:
        """The agent's knowledge, or None if it has none. Its problems are added to `found`."""
        text, core = self._read(f"{agent}/{CONFIG}"), self._read(f"{agent}/{CORE}")
        if text is None and core is None:
            return None
        base = self._loader.base if isinstance(self._loader, FolderLoader) else Path()
        problems = Problems(str(base / agent / CONFIG), found=found)
        try:
            data = parse_yaml(text or "", Problems(problems.file, problems.lines, found))
        except CrewError:
            data = None
        config = validated(ReactConfig, data or {}, problems) or ReactConfig()
        slots = {name: self._slot(agent, name, config, problems) for name in config.slots}
        for name in slots:
            with problems.at("slots", name, "dependencies"):
                load_order(slots, [name])
        return Knowledge(core or "", config, slots, problems)

    def _slot(self, agent: str, name: str, config: ReactConfig, problems: Problems) -> KnowledgeModule:
        slot, texts = config.slots[name], []
        for index, module in enumerate(slot.modules):
            with problems.at("slots", name, "modules", index):
                path = posixpath.normpath(posixpath.join(agent, module.replace("\\", "/")))
                if path.startswith(("/", "../")) or path == "..":
                    raise CrewError(f'"{module}" is outside the knowledge folder. Move the file inside.')
                if (text := self._read(path)) is None:
                    raise CrewError(f'there is no file "{path}". Paths start at the agent\'s own folder.')
                texts.append(text.strip())
        for index, needed in enumerate(slot.dependencies):
            if needed not in config.slots:
                message = f'there is no slot "{needed}".' + nearest(needed, config.slots)
                problems.add(("slots", name, "dependencies", index), message)
        text = "\n\n".join(texts)
        if slot.max_tokens and (size := self._counter.count(text)) > slot.max_tokens:
            message = (
                f"its modules have {size:,} tokens. Shorten them, or raise this limit of {slot.max_tokens:,}."
            )
            problems.add(("slots", name, "max_tokens"), message)
        dependencies = [needed for needed in slot.dependencies if needed in config.slots]
        return KnowledgeModule(
            description=slot.description, text=text, dependencies=dependencies, triggers=slot.triggers
        )

    def _read(self, path: str) -> str | None:
        outcome: Future[Any] = Future()

        def read() -> None:
            try:
                text = self._loader.read(path)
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


def load_order(slots: Mapping[str, KnowledgeModule], wanted: Iterable[str]) -> list[str]:
    """`wanted` with its dependencies, depth first, once each."""
    order: dict[str, None] = {}

    def visit(name: str, trail: tuple[str, ...]) -> None:
        if name in trail:
            raise CrewError(f"these depend on each other: {' → '.join([*trail, name])}. Break the cycle.")
        if len(trail) > limits.YAML_DEPTH:
            raise CrewError(f"dependencies go over {limits.YAML_DEPTH} deep. Flatten them.")
        if name not in order:
            for needed in slots[name].dependencies:
                visit(needed, (*trail, name))
            order[name] = None

    for name in wanted:
        visit(name, ())
    return list(order)
