"""Finding the modules of a crew's own code, and having Python import them anew."""

from __future__ import annotations

import contextlib
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import ModuleType

from steadycrew.core.errors import CrewError
from steadycrew.crew.code.importing import Importer, crew_package_of

# A crew's folder may be a whole repository, or a home folder.
_MOST_FOLDERS = 500


def own_modules(code: Importer) -> dict[str, ModuleType]:
    """The imported modules that come from the crew's folders. Libraries that are installed there don't."""
    folders = tuple(os.path.join(folder, "") for folder in code.code_folders)
    # A crew can itself be in a library's folder, and its code is then still its own.
    libraries = tuple(one for one in _library_folders() if not folders[0].startswith(one))
    found = {}
    for name, module in list(sys.modules.items()):
        if package := crew_package_of(name):
            is_own = package == code.package
        else:
            places = _places(module)
            is_own = bool(places) and all(
                place.startswith(folders) and not place.startswith(libraries) for place in places
            )
        if is_own and name != "__main__":
            found[name] = module
    return found


def own_files(code: Importer) -> set[Path]:
    """The files of `own_modules`."""
    files = (vars(module).get("__file__") for module in own_modules(code).values())
    return {Path(file) for file in files if file}


def all_python_files(code: Importer) -> Iterator[Path]:
    """Those in the crew's folders, imported or not, outside hidden folders and virtual environments."""
    for root in dict.fromkeys(code.code_folders):
        for _, (folder, inner, names) in zip(range(_MOST_FOLDERS), os.walk(root), strict=False):
            if "pyvenv.cfg" in names:
                inner.clear()
                continue
            inner[:] = [one for one in inner if one[0] != "." and one not in ("__pycache__", "node_modules")]
            yield from (Path(folder, name) for name in names if name.endswith(".py") and name[0] != ".")


def check_syntax(file: Path) -> None:
    """Loading the crew wouldn't notice a fault in a module that a tool imports only when it is called."""
    try:
        compile(file.read_bytes(), file, "exec", dont_inherit=True)
    except OSError:
        return  # If the crew still needs the file, loading it says so.
    except (SyntaxError, ValueError) as error:
        line = getattr(error, "lineno", None) or 1
        cause = getattr(error, "msg", error)
        raise CrewError(f"{file}:{line}: {type(error).__name__}: {cause}. Correct that line.") from None


@contextlib.contextmanager
def without_bytecode() -> Iterator[None]:
    """Python would take cached bytecode for that of an edit of the same size, made in the same second."""
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        yield
    finally:
        sys.dont_write_bytecode = before


def forget(code: Importer) -> None:
    """Have all of the crew's modules run again. One that is unchanged may hold names of one that isn't."""
    for name, module in own_modules(code).items():
        del sys.modules[name]
        if cached := vars(module).get("__cached__"):
            with contextlib.suppress(OSError):
                os.unlink(cached)


def restore(code: Importer, modules: dict[str, ModuleType]) -> None:
    """Put back a copy of `sys.modules`, as far as the crew's load may have changed it.

    The version that goes on serving looks its modules up by name: for an import inside a function, and for
    each class in a graph's checkpoint.
    """
    own = own_modules(code)
    for name in sys.modules.keys() - modules.keys():
        if name in own or crew_package_of(name):  # The edit may have given the crew another's name.
            del sys.modules[name]
    sys.modules.update(modules)


def _places(module: object) -> list[str]:
    """A module's Python file, or a namespace package's folders. An extension can't be imported twice."""
    if not issubclass(type(module), ModuleType):
        return []
    # Any ordinary look-up would make a lazy module load itself.
    names = object.__getattribute__(module, "__dict__")
    if isinstance(file := names.get("__file__"), str):
        return [file] if file.endswith(".py") else []
    try:
        return [os.path.join(folder, "") for folder in names.get("__path__", ())]
    except (KeyError, TypeError, AttributeError):  # Its parent is gone, or it only poses as a package.
        return []


@cache
def _library_folders() -> list[str]:
    steadycrew = str(Path(__file__).parents[2])
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), steadycrew]
    return [os.path.join(one, "") for folder in folders for one in (folder, os.path.realpath(folder))]
