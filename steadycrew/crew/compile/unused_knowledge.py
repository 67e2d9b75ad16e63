"""Warnings about knowledge that is on disk, and that no agent will ever be given.

Nothing that is found here is loaded, however clear its purpose. That would change a working crew's prompts
and its version without anyone having edited it.
"""

from __future__ import annotations

import os
import unicodedata
from collections import deque
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from itertools import islice
from pathlib import Path

from steadycrew.core.suggestions import nearest
from steadycrew.core.wire.plan import Node
from steadycrew.crew.compile.knowledge import CONFIG_FILE, CORE_PROMPT_FILE, FolderLoader, Library
from steadycrew.crew.file.source import CrewSource

_USUAL_BASES = ("knowledge", "llm_resources")
_OWN_FILES = (CONFIG_FILE, CORE_PROMPT_FILE)
_OF_OTHER_PROJECTS = ("crew.yaml", "crew.yml", "config.yaml", "config.yml", "langgraph.json", "pyvenv.cfg")
# What lies about in folders, and is nobody's knowledge.
_CLUTTER = {"__pycache__", "node_modules", "readme", "readme.md", "license", "thumbs.db", "desktop.ini"}
_FILES_SHOWN = 5
# A crew file may lie at the top of a large project, and loading must stay quick.
_FOLDERS_SEARCHED = 300
_OPT_OUT = "If the crew has no knowledge and this is something else, set `knowledge: {enabled: false}`."


class UnusedKnowledge:
    """Compares the files on disk with those that the libraries have read."""

    def __init__(self, source: CrewSource, libraries: list[Library], nodes: dict[str, Node]) -> None:
        self._file = source.file
        self._folder = source.path.parent
        self._problems = source.problems
        self._warn = source.problems.warn
        self._nodes = nodes
        self._libraries = libraries
        loaders = [library.loader for library in libraries if isinstance(library.loader, FolderLoader)]
        self._bases = list({_identity(loader.base): loader.base for loader in loaders}.values())
        self._read = {_identity(file) for loader in loaders for file in loader.files_read}
        self._served = {agent for library in libraries for agent in library.loaded}
        self._turned_off = [
            name for name, agent in self._file.agents.items() if agent.knowledge_enabled is False
        ]

    def warn(self) -> None:
        settings = self._file.knowledge
        if settings.enabled is False or (self._turned_off and self._turned_off == list(self._file.agents)):
            return
        self._check_graph_agents()
        if settings.loader:
            # The loader may well read the folders itself, so nothing can be said of them.
            if not self._served:
                message = f"no agent gets knowledge, since the loader has no <agent>/{CONFIG_FILE} for any."
                self._warn(("knowledge", "loader"), f"{message} Check the paths that it knows.")
            return
        if not settings.model_fields_set and all(node.role == "graph" for node in self._nodes.values()):
            return  # This is a LangGraph project, whose folders were named for its own code.
        warned = len(self._problems.warnings)
        self._check_base_dir()
        for base in self._bases:
            self._check_base(base)
        self._check_other_folders()
        if settings.enabled and not self._served and len(self._problems.warnings) == warned:
            message = f"no agent has any knowledge. Put it in knowledge/<agent>/, beside a {CONFIG_FILE}."
            self._warn(("knowledge", "enabled"), message)

    def _check_graph_agents(self) -> None:
        """A graph is given no prompt. Its `map_input` and its middleware are given the modules."""
        for library in self._libraries:
            for name, knowledge in library.loaded.items():
                node = self._nodes[name]
                if node.role != "graph":
                    continue
                if knowledge.core_prompt.strip():
                    self._warn(
                        ("agents", name),
                        f"{name}/{CORE_PROMPT_FILE} is not used, since a graph writes its own prompts. Move"
                        " the text into the graph.",
                    )
                if node.knowledge and not (node.map_input or node.has_middleware):
                    self._warn(
                        ("agents", name),
                        "its knowledge is not used, since a graph can't request any. Give the agent a"
                        ' `map_input` that passes on state["knowledge_context"].',
                    )

    def _check_base_dir(self) -> None:
        settings = self._file.knowledge
        base = self._folder / settings.base_dir
        # The default may be written out, and knowledge/ still be the folder in use.
        is_moot = settings.base_dir == "llm_resources" and self._served
        if "base_dir" in settings.model_fields_set and not is_moot and not base.is_dir():
            others = [folder.name for folder in _folders_in(base.parent)]
            self._warn(
                ("knowledge", "base_dir"),
                f"there is no folder {base}, so no knowledge is read from it."
                + (nearest(base.name, others) or " Create it, or remove this key."),
            )

    def _check_base(self, base: Path) -> None:
        # With `base_dir: .`, or in a Python package, most of what is there was never meant as knowledge.
        is_mixed = self._folder.resolve().is_relative_to(base.resolve()) or _has_another_use(base)
        for folder in _folders_in(base):
            if folder.name in self._turned_off or not (unread := self._unread(_files_under(folder))):
                continue
            if folder.name in self._file.agents:
                self._check_agents_folder(folder, unread)
            elif _own_files_in(folder) or (not is_mixed and self._meant_agent(folder.name)):
                self._warn(("knowledge",), f"{folder} is not read, since {self._no_such_agent(folder.name)}")
            elif not is_mixed:
                self._warn_of_shared_files(base, unread)
        if not is_mixed:
            self._warn_of_shared_files(base, self._unread(_files_in(base)))

    def _check_agents_folder(self, folder: Path, unread: list[Path]) -> None:
        agent, place = folder.name, ("agents", folder.name)
        misnamed = {file: meant for file, meant in _own_files_in(folder).items() if file in unread}
        is_loaded = any(_identity(folder / name) in self._read for name in _OWN_FILES)
        if agent in self._served and not is_loaded:
            message = f"{folder} is not read, since {self._bases[0] / agent} comes first. Merge the two."
            self._warn(place, message)
        elif misnamed:
            for file, meant in misnamed.items():
                remedy = f"Merge it into {meant}." if (folder / meant).exists() else f"Rename it to {meant}."
                self._warn(place, f"{file} is not read. {remedy}")
        elif (folder / CONFIG_FILE).exists():
            remedy = f"List each under a slot's `modules` in {CONFIG_FILE}, or remove it."
            self._warn(place, f"no module names {_listed(unread, folder)} in {folder}. {remedy}")
        else:
            self._warn(
                place,
                f"{folder} has no {CONFIG_FILE}, so nothing reads {_listed(unread, folder)}. Add one, such as"
                f" `slots: {{notes: {{modules: [{unread[0].relative_to(folder).as_posix()}]}}}}`.",
            )

    def _warn_of_shared_files(self, base: Path, unread: list[Path]) -> None:
        # An agent whose knowledge is turned off may be the one that names them.
        if not unread or any((base / agent).is_dir() for agent in self._turned_off):
            return
        self._warn(
            ("knowledge",),
            f"no agent is given {_listed(unread, base)} in {base}. An agent reads only <agent>/"
            f"{CORE_PROMPT_FILE} and the modules that <agent>/{CONFIG_FILE} lists. {_OPT_OUT}",
        )

    def _check_other_folders(self) -> None:
        """Look near the crew for a folder that is named like knowledge, or that has its two files."""
        covered = [base.resolve() for base in self._bases]
        for folder in _folders_in(self._folder):
            # "resources" is close to "llm_resources", but is too common a name to mean anything.
            is_named_so = _closest(folder.name, _USUAL_BASES) and _plain(folder.name) != "resources"
            if is_named_so and folder.resolve() not in covered and not _has_another_use(folder):
                covered.append(folder.resolve())
                self._warn_of_other_base(folder, self._unread(_files_under(folder)))
        above = [] if self._served else [self._folder.resolve().parent / name for name in _USUAL_BASES]
        beside = [folder for base in above for folder in _folders_in(base) if self._meant_agent(folder.name)]
        for folder in (*islice(_folders_under(self._folder), _FOLDERS_SEARCHED), *beside):
            unread = self._unread(_own_files_in(folder))
            if not unread or any(folder.resolve().is_relative_to(base) for base in covered):
                continue
            if folder != self._folder and self._meant_agent(folder.name):
                self._warn_of_other_base(folder.parent, unread)
            elif folder.name not in self._turned_off:
                message = f"{unread[0]} is not read. Move it to knowledge/<agent>/. {_OPT_OUT}"
                self._warn(("knowledge",), message)

    def _warn_of_other_base(self, base: Path, unread: list[Path]) -> None:
        if unread:
            self._warn(
                ("knowledge",),
                f"nothing reads {_listed(unread, base)} in {base}, since knowledge isn't looked for there."
                f" Use knowledge/<agent>/, or set `base_dir: {os.path.relpath(base, self._folder)}`."
                f" {_OPT_OUT}",
            )

    def _no_such_agent(self, name: str) -> str:
        if name in self._nodes:
            return f'"{name}" is a team, and only an agent has knowledge. Move it to a member\'s folder.'
        meant = self._meant_agent(name)
        remedy = f' Rename it to "{meant}".' if meant else nearest(name, self._file.agents)
        return f'there is no agent "{name}".{remedy}'

    def _meant_agent(self, name: str) -> str | None:
        return _closest(name, [agent for agent in self._file.agents if agent not in self._turned_off])

    def _unread(self, files: Iterable[Path]) -> list[Path]:
        return [file for file in files if _identity(file) not in self._read]


def _closest(name: str, names: Iterable[str], cutoff: float = 0.8) -> str | None:
    """The one of `names` that `name` is another spelling of, if there is one."""
    by_plain_name = {_plain(one): one for one in names}
    close = get_close_matches(_plain(name), by_plain_name, n=1, cutoff=cutoff)
    return by_plain_name[close[0]] if close else None


def _plain(name: str) -> str:
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", name).casefold()))


def _own_files_in(folder: Path) -> dict[Path, str]:
    """The files that look like a react_config.yaml or a react_core.md, each with which of the two."""
    stems = {Path(name).stem: name for name in _OWN_FILES}
    # Many a project has a file such as rag_config.yaml, so only a very close name counts.
    files = [file for file in _files_in(folder) if file.name[0] in "rR"]
    found = {file: _closest(file.name.partition(".")[0], stems, cutoff=0.9) for file in files}
    return {file: stems[stem] for file, stem in found.items() if stem}


def _has_another_use(folder: Path) -> bool:
    """Whether the folder is another crew or a Python package, whose files are there for their own code."""
    return any(os.path.exists(folder / name) for name in (*_OF_OTHER_PROJECTS, "__init__.py"))


def _identity(path: Path) -> tuple[int, int] | None:
    """What tells one file from another, through links and on a disk that ignores case."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _entries(folder: Path, *, of_folders: bool) -> list[Path]:
    _, folders, files = next(os.walk(folder), ("", [], []))
    return [
        folder / name
        for name in sorted(folders if of_folders else files)
        if not (name.startswith(".") or name.endswith((".py", "~")) or name.lower() in _CLUTTER)
    ]


def _folders_in(folder: Path) -> list[Path]:
    return _entries(folder, of_folders=True)


def _files_in(folder: Path) -> list[Path]:
    return _entries(folder, of_folders=False)


def _folders_under(top: Path) -> Iterator[Path]:
    """`top` and what is below it, with the nearest first. Other crews and virtualenvs are left out."""
    waiting = deque([top])
    while waiting:
        folder = waiting.popleft()
        if folder == top or not any(os.path.exists(folder / name) for name in _OF_OTHER_PROJECTS):
            yield folder
            waiting += (inner for inner in _folders_in(folder) if not inner.is_symlink())


def _files_under(folder: Path) -> Iterator[Path]:
    yield from _files_in(folder)
    for inner in _folders_in(folder):
        if not inner.is_symlink():
            yield from _files_under(inner)


def _listed(files: list[Path], folder: Path) -> str:
    names = ", ".join(file.relative_to(folder).as_posix() for file in files[:_FILES_SHOWN])
    return names + (f" and {len(files) - _FILES_SHOWN:,} more" if len(files) > _FILES_SHOWN else "")
