"""Importing the Python code that a crew names.

A crew's folder is imported as a package of its own, so two crews on one worker can each have a `tools.py`.
The package is named after the crew, so it has the same name on every worker.
"""

from __future__ import annotations

import builtins
import contextlib
import importlib
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from steadycrew.core.errors import CrewError
from steadycrew.core.secrets import describe
from steadycrew.core.settings.sections import PluginSettings
from steadycrew.core.suggestions import nearest

# LangGraph's checkpoints record the module of each class in them, so this prefix must never change.
_PREFIX = "steadycrew_crew_"


class Importer:
    """Turns the import paths in one crew's file into Python objects. Failures are `CrewError`s."""

    def __init__(
        self, crew: str, folder: Path, python_path: Sequence[str], before_import: Callable[[], None]
    ) -> None:
        self.folder = folder
        # Called before each import of a module that is not steadycrew's, so it must be safe to repeat.
        self.before_import = before_import
        # Also true after an import that failed, since part of that module may have run.
        self.has_imported_users_code = False
        # Why the crew can't be served by this process any more, if another has taken its modules' names.
        self.conflict: str | None = None
        self.package = _PREFIX + crew.replace(".", "_")
        self._resolved: dict[str, Any] = {}
        # The folders that hold the crew's own code.
        self.code_folders = [folder, *((folder / extra).resolve() for extra in python_path)]
        for path in map(str, self.code_folders[1:]):
            if path not in sys.path:
                sys.path.append(path)
        _open_package(self.package, folder)

    def resolve(self, path: str) -> Any:
        """The object at `module:attr` or `module.attr`. The crew's own modules hide installed ones."""
        if path not in self._resolved:
            self._resolved[path] = self._find(path)
        return self._resolved[path]

    def has_resolved(self, thing: object) -> bool:
        """Whether `thing` is a module's own object, which a later load of the crew may be given again."""
        return any(thing is one for one in self._resolved.values())

    def function(self, path: str) -> Any:
        found = self.resolve(path)
        if not callable(found):
            raise CrewError(f'"{path}" is a {type(found).__name__}, and a function is needed here.')
        return found

    def plugin(self, settings: PluginSettings, *methods: str) -> Any:
        """The plug-in's object, which must have `methods`. A class or a factory function is called."""
        found = self.resolve(settings.use)
        is_factory = callable(found) and not hasattr(found, methods[0])
        if isinstance(found, type) or is_factory:
            try:
                found = found(**settings.arguments)
            except Exception as error:
                raise CrewError(
                    f'"{settings.use}" can\'t be made: {self.blame(error)}. Check `with`.'
                ) from None
        if missing := [method for method in methods if not hasattr(found, method)]:
            raise CrewError(f'"{settings.use}" has no method {missing[0]}(), which is needed here.')
        return found

    def blame(self, error: BaseException) -> str:
        """Describe an error, and add the last line of the crew's own code that it passed through."""
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if Path(frame.filename).is_relative_to(self.folder)]
        own = [frame for frame in own if "site-packages" not in frame.filename]
        return describe(error) + (f" ({Path(own[-1].filename).name}:{own[-1].lineno})" if own else "")

    def _find(self, path: str) -> Any:
        name, _, attribute = path.partition(":") if ":" in path else path.rpartition(".")
        if not name or not attribute or name.startswith(".") or name.endswith(".py"):
            raise CrewError(f'"{path}" is no import path. Write module:name, such as tools:refund.')
        full = self._full_name(name)
        with self._importing(name, full):
            module = importlib.import_module(full)
        return attribute_of(module, name, attribute)

    def _full_name(self, name: str) -> str:
        return f"{self.package}.{name}" if _is_local(self.folder, name) else name

    @contextlib.contextmanager
    def _importing(self, name: str, full: str) -> Iterator[None]:
        """Wraps the import of the module `full`, which the crew calls `name`."""
        if full.partition(".")[0] != "steadycrew":
            self.before_import()
            self.has_imported_users_code = True
        try:
            yield
        except ModuleNotFoundError as error:
            # The missing module is either this one (or its package), or one that it tried to import.
            if error.name and f"{full}.".startswith(f"{error.name}."):
                local = [path.stem for path in self.folder.glob("*.py")]
                message = f'there is no module "{name}" in the crew\'s folder, or installed.'
                raise CrewError(message + nearest(name, local)) from None
            raise CrewError(
                f'"{name}" fails to import: {self.blame(error)}. {self._install_remedy()}'
            ) from None
        except (Exception, SystemExit) as error:
            raise CrewError(f'"{name}" fails to import: {self.blame(error)}.') from None

    def _install_remedy(self) -> str:
        return "Install that package."


def crew_package_of(module_name: str) -> str | None:
    """The package of the crew to which a module belongs, if it belongs to one."""
    return module_name.partition(".")[0] if module_name.startswith(_PREFIX) else None


def attribute_of(module: ModuleType, module_name: str, attribute: str) -> Any:
    found: Any = module
    for part in attribute.split("."):
        if not hasattr(found, part):
            public = [name for name in dir(found) if not name.startswith("_")]
            raise CrewError(f'module "{module_name}" has no "{attribute}".' + nearest(part, public))
        found = getattr(found, part)
    return found


def _is_local(folder: Path, name: str) -> bool:
    top = folder / name.partition(".")[0]
    return top.with_suffix(".py").is_file() or (top.is_dir() and any(top.glob("*.py")))


def _open_package(package: str, folder: Path) -> None:
    """Make `package` stand for `folder`, forgetting what was imported if the folder or a file has changed."""
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
    importlib.invalidate_caches()
    loaded = {name: module for name, module in list(sys.modules.items()) if name.partition(".")[0] == package}
    loaders = [getattr(module, "__loader__", None) for module in loaded.values()]
    fresh = all(loader.is_fresh() for loader in loaders if isinstance(loader, _Loader))
    if package in loaded and loaded[package].__path__ == [str(folder)] and fresh:
        return
    for name in loaded:
        del sys.modules[name]
    spec = ModuleSpec(package, None, is_package=True)
    spec.submodule_search_locations = [str(folder)]
    sys.modules[package] = module_from_spec(spec)


class _Finder(MetaPathFinder):
    """Gives the modules of a crew's package our `_Loader`."""

    def find_spec(self, fullname: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if not fullname.startswith(_PREFIX) or path is None:
            return None
        spec = PathFinder.find_spec(fullname, path)
        if spec and spec.origin and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(fullname, spec.origin)
        return spec


class _Loader(SourceFileLoader):
    """Lets `import tools` in a crew's module mean that crew's own `tools.py`."""

    # The text that the module was run from. No bytecode is cached, so this is always the file's own.
    _source = b""

    def is_fresh(self) -> bool:
        """Whether the file is unchanged since it was imported."""
        return Path(self.path).is_file() and self.get_data(self.path) == self._source

    def get_code(self, fullname: str) -> CodeType:
        self._source = self.get_data(self.path)
        return self.source_to_code(self._source, self.path)

    def exec_module(self, module: ModuleType) -> None:
        package = self.name.partition(".")[0]
        folder = Path(sys.modules[package].__path__[0])

        def import_(
            name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
        ) -> Any:
            if level or not _is_local(folder, name):
                return builtins.__import__(name, globals, locals, fromlist, level)
            found = builtins.__import__(f"{package}.{name}", globals, locals, fromlist, 0)
            # `import a.b` binds `a`, where Python would return the top package, which is the crew's.
            return found if fromlist else sys.modules[f"{package}.{name.partition('.')[0]}"]

        vars(module)["__builtins__"] = {**vars(builtins), "__import__": import_}
        super().exec_module(module)
