"""A crew together with the files that it was loaded from.

Only the files that loading read, looked for or imported count. So whatever else the crew's tools, Python or
an editor write in its folder causes no reload.
"""

from __future__ import annotations

import contextlib
import stat
import sys
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple

from steadycrew.core.text_files import collecting_wanted
from steadycrew.crew.crew import Crew
from steadycrew.worker.reloading import modules


class Stamp(NamedTuple):
    """It differs after any save, whether that wrote to the file or renamed another over it."""

    changed_at: int
    size: int
    inode: int


_FOLDER = Stamp(0, 0, 0)


def stamp_of(path: Path) -> Stamp | None:
    """None if nothing is there. All that matters of a folder is that it exists."""
    with contextlib.suppress(OSError, ValueError):
        found = path.stat()
        if stat.S_ISDIR(found.st_mode):
            return _FOLDER
        return Stamp(max(found.st_mtime_ns, found.st_ctime_ns), found.st_size, found.st_ino)
    return None


class WatchedCrew:
    def __init__(self, load: Callable[[], Crew]) -> None:
        self._load = load
        self._wanted: set[Path] = set()
        self._loaded_at = time.time_ns()
        # Each file as it was when the last load began, whether or not that succeeded.
        self._stamps: dict[Path, Stamp | None] = {}
        # Whether Python files have changed since the crew's modules were imported.
        self._has_stale_code = False
        # Whether the last edit failed to load.
        self.is_broken = False
        with collecting_wanted(self._wanted):
            # The version that is being served.
            self.crew = load()
        self._note_new_files()

    def edits(self) -> dict[Path, Stamp | None]:
        """The files that have changed since the last load, as they are now."""
        self._note_new_files()
        now = {path: stamp_of(path) for path in self._stamps}
        return {path: stamp for path, stamp in now.items() if stamp != self._stamps[path]}

    def folders(self) -> set[Path]:
        """Those in which an edit would show. A file that is a link changes where its target is."""
        found = set()
        for path in self._stamps:
            with contextlib.suppress(OSError, RuntimeError, ValueError, StopIteration):
                for file in (path, path.resolve()):
                    found.add(next(folder for folder in file.parents if folder.is_dir()))
        return found

    async def reload(self, serve: Callable[[Crew], Awaitable[None]]) -> None:
        """Load the crew again, and pass it to `serve`. If either raises, the old version stays as it was."""
        edits = self.edits()
        self._loaded_at = time.time_ns()
        self._stamps |= edits
        self._has_stale_code |= any(path.suffix == ".py" for path in edits)
        old, imported, wanted = self.crew.code, dict(sys.modules), set[Path]()
        try:
            if self._has_stale_code:
                for file in sorted(modules.own_files(old)):
                    modules.check_syntax(file)
                modules.forget(old)
            with collecting_wanted(wanted), modules.without_bytecode():
                crew = self._load()
            await serve(crew)
        except Exception:
            modules.restore(old, imported)
            self._wanted |= wanted
            self.is_broken = True
            raise
        if crew.code.package != old.package:  # It was renamed, and the old name is still served.
            sys.modules.update(
                {name: module for name, module in imported.items() if name.partition(".")[0] == old.package}
            )
        self.crew, self._wanted = crew, wanted
        self.is_broken = self._has_stale_code = False
        self._stamps = {path: self._stamps[path] for path in self._files() & self._stamps.keys()}
        self._note_new_files()

    def _files(self) -> set[Path]:
        files = self._wanted | modules.own_files(self.crew.code)
        if self.is_broken:  # A module that failed to import leaves no trace, and a missing one has no file.
            files.update(modules.all_python_files(self.crew.code))
        return files

    def _note_new_files(self) -> None:
        """A file is known only after it was read, which for a module can be long after the load.

        If it has been saved since the load began, what was read may be out of date, so it counts as edited.
        """
        for path in self._files() - self._stamps.keys():
            stamp = stamp_of(path)
            self._stamps[path] = None if stamp and stamp.changed_at >= self._loaded_at else stamp
