"""Running the local servers or a worker in this process, as `up`, `worker` and `run` do."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict, Unpack

from steadycrew.cli.output import Output
from steadycrew.core.errors import CrewError, MissingKeyError, UsageError
from steadycrew.worker.local.servers import local_servers

if TYPE_CHECKING:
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

    def load(self, path: Path) -> Crew:
        from steadycrew.worker.worker import load_for_worker

        return load_for_worker(path, scripted=self.scripted, model=self.model, base_url=self.base_url)

    def worker(self, crews: list[Crew], **settings: Unpack[WorkerSettings]) -> Worker:
        from steadycrew.worker.worker import Worker

        try:
            lifespan = crews[0].code.function(self.lifespan) if self.lifespan else None
        except CrewError as error:
            raise UsageError(f"--lifespan: {error.message}") from None
        return Worker(*crews, lifespan=lifespan, **settings)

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


def checked_worker(
    paths: list[Path], options: CrewOptions, settings: WorkerSettings, output: Output
) -> tuple[Worker, list[Crew]]:
    """A worker for the crews, once it is sure that their models have keys."""
    from steadycrew.crew.startup import check_keys

    crews = [options.load(path) for path in paths]
    worker = options.worker(crews, **settings)
    for crew in crews:
        try:
            check_keys(crew)
        except MissingKeyError as error:
            if not crew.plan.is_verified_task:  # A verified task has a mode that needs no model.
                raise
            output.note(error.message, "yellow")
    return worker, crews


async def serve_crews(
    paths: list[Path], options: CrewOptions, settings: WorkerSettings, output: Output
) -> None:
    """Run a worker until this command is stopped, and then let it drain."""
    worker, crews = checked_worker(paths, options, settings, output)
    async with worker:
        output.document({"crews": {crew.name: crew.version for crew in crews}})
        with contextlib.suppress(asyncio.CancelledError):
            await worker.wait()
        output.note("Draining.")
