"""`--reload`: serving each crew again when its files are edited, and saying how that went."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator, Iterable
from functools import partial
from pathlib import Path

import watchfiles

from steadycrew.cli.output import Output
from steadycrew.core.errors import SteadycrewError
from steadycrew.core.secrets import describe
from steadycrew.core.tasks import BackgroundTasks
from steadycrew.crew.crew import Crew
from steadycrew.worker.reloading.watched import WatchedCrew
from steadycrew.worker.reloading.worker import ReloadingWorker
from steadycrew.worker.worker import servable

# A save can take several writes, or remove the file first. So files are read once they are still this long.
_SETTLE_SECONDS = 0.1
# Some file systems, such as a container's mounts, tell of no change. The files are checked this often anyway.
_CHECK_SECONDS = 1
_MOST_NAMED = 3


class Reloader:
    def __init__(self, watched: list[WatchedCrew], worker: ReloadingWorker, output: Output) -> None:
        self.watched = watched
        self._worker = worker
        self._output = output
        self._reloading = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        tasks = BackgroundTasks(logging.ERROR)
        tasks.start(self._watch())
        self._output.note(f"Watching {', '.join(one.crew.name for one in self.watched)} for edits.")
        try:
            yield
        finally:
            tasks.cancel()
            await tasks.wait(2)

    async def catch_up(self) -> None:
        """Return once all that has been saved so far is being served, or has been refused."""
        async with self._reloading:
            for watched in self.watched:
                edits, earlier = watched.edits(), None
                while edits and edits != earlier:
                    await asyncio.sleep(_SETTLE_SECONDS)
                    edits, earlier = watched.edits(), edits
                if edits:
                    await self._reload(watched, _names(edits, watched.crew.folder))

    async def _watch(self) -> None:
        while True:
            try:
                await self._watch_folders(self._folders())
            except (OSError, RuntimeError):  # A folder has just gone, or the system has no watches left.
                await asyncio.sleep(_CHECK_SECONDS)
                await self.catch_up()

    async def _watch_folders(self, folders: set[Path]) -> None:
        """Returns when other folders have to be watched."""
        # Folders and not files, since a save by renaming makes another file. And not their trees, which may
        # hold a whole virtual environment.
        changes = watchfiles.awatch(
            *folders,
            watch_filter=None,
            recursive=False,
            debounce=300,
            rust_timeout=_CHECK_SECONDS * 1000,
            yield_on_timeout=True,
        )
        async with contextlib.aclosing(changes):
            async for _ in changes:
                await self.catch_up()
                if self._folders() != folders:
                    return

    def _folders(self) -> set[Path]:
        return {folder for watched in self.watched for folder in watched.folders()}

    async def _reload(self, watched: WatchedCrew, edited: str) -> None:
        old = watched.crew
        try:
            await watched.reload(partial(self._serve, watched))
        except Exception as error:
            for one in self.watched:  # Only the version that was refused can have clashed with these.
                one.crew.code.conflict = None
            cause = error.message if isinstance(error, SteadycrewError) else describe(error)
            outcome = (
                f"The edit of {edited} was not loaded, and version {old.version} of {old.name} goes on"
                " serving. Mend it and save again."
            )
            self._output.interject((cause, "red"), (outcome, "yellow"))
            return
        new = watched.crew
        news = f"Reloaded {new.name} after an edit of {edited}: version {new.version}."
        if new.name != old.name:
            news += (
                f'\nUnder its new name it is another crew, with sessions of its own. "{old.name}" is still'
                " served as it was, so that its turns can finish."
            )
        self._output.interject((news, "green"))

    async def _serve(self, watched: WatchedCrew, crew: Crew) -> None:
        servable([crew if one is watched else one.crew for one in self.watched])
        await self._worker.replace(crew)


def _names(paths: Iterable[Path], folder: Path) -> str:
    names = sorted({os.path.relpath(path.parent.resolve() / path.name, folder) for path in paths})
    if "." in names:
        return "its folder"
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more
