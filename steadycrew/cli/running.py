"""Running the local servers or a worker in this process, as `up`, `worker` and `run` do."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import shlex
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from steadycrew.cli.output import Output
from steadycrew.core.errors import CrewError, MissingKeyError, UsageError
from steadycrew.worker.local.servers import local_servers

if TYPE_CHECKING:
    from steadycrew.cli.reloading import Reloader
    from steadycrew.crew.crew import Crew
    from steadycrew.worker.worker import Worker


class WorkerSettings(TypedDict, total=False):
    """The options of `steadycrew worker` that go straight to `Worker`."""

    health: str | None
    metrics: str | None
    redact_pii: bool
    max_concurrent_steps: int
    max_cached_turns: int
    drain_seconds: float


@dataclass(frozen=True)
class CrewOptions:
    """The options for loading and serving a crew, which `run`, `worker` and `serve` share."""

    scripted: bool
    model: str | None
    base_url: str | None
    lifespan: str | None
    reload: bool = False

    def load(self, path: Path) -> Crew:
        from steadycrew.worker.worker import load_for_worker

        return load_for_worker(path, scripted=self.scripted, model=self.model, base_url=self.base_url)

    def lifespan_of(self, crew: Crew) -> Any:
        try:
            return crew.code.function(self.lifespan) if self.lifespan else None
        except CrewError as error:
            raise UsageError(f"--lifespan: {error.message}") from None

    @property
    def is_trial(self) -> bool:
        """Whether the crew's models are replaced. Such a `run` must not become the crew's newest version."""
        return bool(self.scripted or self.model or self.base_url)

    def run_command_line(self, path: Path) -> str:
        """The `steadycrew run` command with these same options, for the user to copy."""
        words = ["steadycrew", "run", str(path)]
        if self.scripted:
            words.append("--scripted")
        named = {"--model": self.model, "--base-url": self.base_url, "--lifespan": self.lifespan}
        for option, value in named.items():
            if value:
                words += [option, value]
        return shlex.join(words)


async def serve_servers(output: Output) -> None:
    """Keep the local servers running until this command is stopped."""
    async with local_servers() as servers:
        output.document(dataclasses.asdict(servers))
        output.result(f"Temporal: {servers.temporal_address}\nIts UI:   {servers.ui_url}")
        output.result(
            f"Redis:    {servers.redis_url.rpartition('@')[2]} (`steadycrew up --json` gives its URL,"
            " with the password)"
        )
        output.note(
            "Other steadycrew commands find these by themselves. Ctrl-C stops them, once nothing"
            " else uses them."
        )
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()


class ServedCrews:
    """The crews that a command serves, with their worker. With `--reload` they follow their files."""

    def __init__(
        self,
        paths: list[Path],
        options: CrewOptions,
        output: Output,
        *,
        prepare: Callable[[Crew], None] | None = None,
        settings: WorkerSettings | None = None,
    ) -> None:
        """`prepare` is given each crew whenever it has been loaded."""
        self._options = options
        self._on_load = [prepare] if prepare else []
        self._reloader: Reloader | None = None
        self.worker: Worker
        if options.reload:
            from steadycrew.cli import reloading
            from steadycrew.worker.reloading.watched import WatchedCrew
            from steadycrew.worker.reloading.worker import ReloadingWorker

            watched = [WatchedCrew(partial(self._load, path)) for path in paths]
            self._first = [one.crew for one in watched]
            self.worker = ReloadingWorker(*self._first, lifespan=self._lifespan(), **(settings or {}))
            self._reloader = reloading.Reloader(watched, self.worker, output)
        else:
            from steadycrew.worker import worker

            self._first = [self._load(path) for path in paths]
            self.worker = worker.Worker(*self._first, lifespan=self._lifespan(), **(settings or {}))

    @property
    def crews(self) -> list[Crew]:
        """The version of each that is being served now."""
        return [one.crew for one in self._reloader.watched] if self._reloader else self._first

    @property
    def has_refused_edit(self) -> bool:
        return self._reloader is not None and any(one.is_broken for one in self._reloader.watched)

    def check_each(self, check: Callable[[Crew], None]) -> None:
        """Check each crew now, and each edit of it before that is served."""
        self._on_load.append(check)
        for crew in self.crews:
            check(crew)

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        async with self.worker, self._reloader.watching() if self._reloader else contextlib.nullcontext():
            yield

    async def catch_up(self) -> None:
        """Load any edit that has been saved, even if the system has yet to tell of it."""
        if self._reloader:
            await self._reloader.catch_up()

    def _load(self, path: Path) -> Crew:
        crew = self._options.load(path)
        for step in self._on_load:
            step(crew)
        return crew

    def _lifespan(self) -> Any:
        return self._options.lifespan_of(self._first[0])


def check_keys_for_serving(output: Output, crew: Crew) -> None:
    from steadycrew.crew.startup import check_keys

    try:
        check_keys(crew)
    except MissingKeyError as error:
        if not crew.plan.is_verified_task:  # A verified task has a mode that needs no model.
            raise
        output.note(error.message, "yellow")


async def serve_crews(
    paths: list[Path], options: CrewOptions, settings: WorkerSettings, output: Output
) -> None:
    """Run a worker until this command is stopped, and then let it drain."""
    served = ServedCrews(paths, options, output, settings=settings)
    served.check_each(partial(check_keys_for_serving, output))
    async with served.serving():
        output.document({"crews": {crew.name: crew.version for crew in served.crews}})
        with contextlib.suppress(asyncio.CancelledError):
            await served.worker.wait()
        output.note("Draining.")
