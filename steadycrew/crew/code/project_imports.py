"""Importing the code of a LangGraph project.

A project's modules keep their real names, and get no package of ours as a crew's do. The project may be
installed as well, or import its own modules by name at run time, and must then find these same modules.
"""

from __future__ import annotations

import importlib
import os
import shlex
import sys
from collections.abc import Callable, Sequence
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from steadycrew.core.base import digest
from steadycrew.core.errors import CrewError
from steadycrew.core.suggestions import nearest
from steadycrew.crew.code.importing import Importer, attribute_of
from steadycrew.crew.file.langgraph_json import Project, local_path

# The importer of each project that this process has loaded, the earliest first.
_loaded: list[ProjectImporter] = []


class ProjectImporter(Importer):
    """Also takes the paths of `langgraph.json`, such as `./src/agent/graph.py:graph`."""

    def __init__(
        self, crew: str, project: Project, python_path: Sequence[str], before_import: Callable[[], None]
    ) -> None:
        super().__init__(crew, project.folder.resolve(), python_path, before_import)
        self._project = project
        self._roots = _import_roots(project)
        self.code_folders += self._roots
        # Those that something else has put on `sys.path`, such as an editable install, are never taken off.
        ours = {root for earlier in _loaded for root in earlier._added}
        self._added: list[str] = [
            root for root in map(str, self._roots) if root in ours or root not in sys.path
        ]
        self._variables = {name: os.environ.get(name) for name in project.variables}
        self._note_replaced_variables()
        self._take_precedence()
        _loaded.append(self)

    def _note_replaced_variables(self) -> None:
        for earlier in _loaded:
            names = [
                name
                for name, value in earlier._variables.items()
                if self._variables.get(name, value) != value
            ]
            if names and earlier.folder != self.folder:
                earlier.conflict = (
                    f"The projects in {earlier.folder} and {self.folder} have different values of {names[0]},"
                    " and a process can hold only one. Give each project a worker process of its own."
                )

    def _take_precedence(self) -> None:
        """Make each module name that an earlier project has too mean this project's module."""
        theirs = list(
            dict.fromkeys(root for one in _loaded for root in one._added if root not in self._added)
        )
        # They go last, as under LangGraph's server, so that no file of a project hides a library.
        others = [entry for entry in sys.path if entry not in self._added and entry not in theirs]
        earlier_order = [entry for entry in sys.path if entry in theirs]
        sys.path[:] = [*others, *self._added, *earlier_order]
        importlib.invalidate_caches()
        offered = {name for root in self._roots for name in _top_level_names(root)}
        for name in offered & sys.modules.keys():
            homes = _homes(sys.modules[name]) - set(self._roots)
            for earlier in [one for one in _loaded if homes & set(one._roots)]:
                earlier.conflict = (
                    f'The projects in {earlier.folder} and {self.folder} both have a module "{name}", and a'
                    " process can hold only one of that name. Give each project a worker process of its own."
                )
                for module in [one for one in sys.modules if one.partition(".")[0] == name]:
                    del sys.modules[module]

    def _find(self, path: str) -> Any:
        where, _, attribute = path.strip().rpartition(":")
        if not where and (path.endswith(".py") or "/" in path):
            raise CrewError(f'"{path}" doesn\'t say which variable to use. Write it as {path}:graph.')
        if not (where.endswith(".py") or "/" in where):
            return super()._find(path.strip())
        file = local_path(self.folder, where)
        if not file.is_file():
            hint = nearest(file.name, [other.name for other in file.parent.glob("*.py")])
            raise CrewError(f"there is no file {where}.{hint or ' Correct the path.'}")
        name = self._name_of(file)
        with self._importing(where, name):
            module = importlib.import_module(name) if _leads_to(name, file) else _load_apart(file, where)
        return attribute_of(module, where, attribute)

    def _full_name(self, name: str) -> str:
        return name

    def _name_of(self, file: Path) -> str:
        """The name by which the project's own code would import the file."""
        above = [root for root in self._roots if file.is_relative_to(root)] or [file.parent]
        root = max(above, key=lambda root: (root == self.folder or not _is_package(root), len(root.parts)))
        parts = file.relative_to(root).with_suffix("").parts
        return ".".join(parts).removesuffix(".__init__")

    def _install_remedy(self) -> str:
        words = list(self._project.packages)
        for folder in dict.fromkeys([self.folder, *self._project.local_dependencies]):
            if (folder / "pyproject.toml").is_file() or (folder / "setup.py").is_file():
                words += ["-e", str(folder)]
            elif (folder / "requirements.txt").is_file():
                words += ["-r", str(folder / "requirements.txt")]
        if not words:
            return "Install that package in the Python environment that has steadycrew."
        return (
            "Install the project's packages in the Python environment that has steadycrew: pip install"
            f" {shlex.join(words)}"
        )


def _import_roots(project: Project) -> list[Path]:
    """The folders that the project's modules are imported from, whether or not it has been installed."""
    folder = project.folder.resolve()
    roots = []
    for base in [folder, *project.local_dependencies]:
        roots += [base, base / "src"]
        if _is_package(base):
            roots.append(base.parent)
    files = [entry.path.rpartition(":")[0] for entry in project.graphs.values()]
    for file in [local_path(folder, file) for file in files if file.endswith(".py")]:
        above_package = next(parent for parent in file.parents if not _is_package(parent))
        # A package in a folder of any other name, or a file that is outside the project.
        if above_package != file.parent or not any(file.is_relative_to(root) for root in roots):
            roots.append(above_package)
    return [root for root in dict.fromkeys(roots) if root.is_dir()]


def _is_package(folder: Path) -> bool:
    return (folder / "__init__.py").is_file()


def _top_level_names(root: Path) -> list[str]:
    return [entry.stem for entry in root.glob("*") if entry.suffix == ".py" or entry.is_dir()]


def _homes(module: ModuleType) -> set[Path]:
    """The folders on `sys.path` in which a top-level module was found."""
    places = getattr(module, "__path__", None) or [getattr(module, "__file__", None)]
    return {Path(place).parent for place in places if place}


def _leads_to(name: str, file: Path) -> bool:
    """Whether importing `name` runs this file. An installed module of the same name would come first."""
    parts = name.split(".")
    for count in range(1, len(parts) + 1):
        spec = find_spec(".".join(parts[:count]))
        places = [*(spec.submodule_search_locations or ()), spec.origin] if spec else []
        if not any(place and file.is_relative_to(Path(place).resolve()) for place in places):
            return False
    return True


def _load_apart(file: Path, written: str) -> ModuleType:
    """Run a file that has no name of its own. Checkpoints record the name, so it is the same everywhere."""
    name = f"steadycrew_file_{digest(written)}"
    if getattr(sys.modules.get(name), "__file__", None) == str(file):
        return sys.modules[name]
    spec = spec_from_file_location(name, file)
    if spec is None or spec.loader is None:
        raise ImportError("it is no Python file")
    module = sys.modules[name] = module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
