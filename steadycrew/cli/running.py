"""The work behind `run`, `up` and `worker`."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import secrets
import shlex
import signal
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from steadycrew.cli import options as o
from steadycrew.cli.harness import DONE, WAITING, Stop
from steadycrew.cli.output import Output
from steadycrew.core.errors import CrewError, MissingKeyError, UsageError
from steadycrew.worker.local.servers import local_servers

if TYPE_CHECKING:
    from steadycrew.cli.following import Follower
    from steadycrew.client.handle import TurnHandle
    from steadycrew.crew.crew import Crew
    from steadycrew.worker.worker import Worker

_CANCEL_SECONDS = 10


@dataclass(frozen=True)
class CrewOptions:
    scripted: bool
    model: str | None
    base_url: str | None
    lifespan: str | None

    def load(self, path: Path) -> Crew:
        from steadycrew.activities.langgraph import interception
        from steadycrew.crew.loader import load_crew

        interception.install()  # Before the crew's code is imported, as `Worker` does when given a path.
        return load_crew(path, scripted=self.scripted, model=self.model, base_url=self.base_url)

    def worker(self, crews: list[Crew], **settings: Any) -> Worker:
        from steadycrew.worker.worker import Worker

        try:
            lifespan = crews[0].code.function(self.lifespan) if self.lifespan else None
        except CrewError as error:
            raise UsageError(f"--lifespan: {error.message}") from None
        return Worker(*crews, lifespan=lifespan, **settings)

    def command(self, path: Path) -> str:
        named = {"--model": self.model, "--base-url": self.base_url, "--lifespan": self.lifespan}
        words = [word for option, value in named.items() if value for word in (option, value)]
        return shlex.join(["steadycrew", "run", str(path), *["--scripted"] * self.scripted, *words])


async def serve_servers(output: Output) -> None:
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


async def serve_crews(
    paths: list[Path], options: CrewOptions, settings: dict[str, Any], output: Output
) -> None:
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
    async with worker:
        output.document({"crews": {crew.name: crew.version for crew in crews}})
        with contextlib.suppress(asyncio.CancelledError):
            await worker.wait()
        output.note("Draining.")


@dataclass
class Run:
    path: Path
    options: CrewOptions
    message: str | None
    attachments: list[Path] | None
    inputs: list[str] | None
    context: list[str] | None
    request: dict[str, Any]
    approve: bool
    by: str | None
    save_to: Path | None

    async def start(self, output: Output) -> int:
        from steadycrew.cli.following import Follower
        from steadycrew.client.client import Client

        crew = self.options.load(self.path)
        crew.plan = crew.plan.edited(
            trial=bool(self.options.scripted or self.options.model or self.options.base_url)
        )
        worker = self.options.worker([crew])
        self.request |= {
            "input": o.pairs(self.inputs, "--input"),
            "context": o.pairs(self.context, "--context"),
        }
        content = o.message_content(self.message, self.attachments)
        unsaid = self.message is None and not (self.inputs or self.attachments)
        resumes = unsaid and self.request["turn_id"] is not None
        chats = unsaid and not (resumes or crew.plan.options)
        self._check(crew, content, output, sends=not (resumes or chats), chats=chats)
        async with await Client.connect() as client, worker:
            follower = Follower(
                client,
                output,
                self.approve,
                self.by,
                self.save_to,
                self.options.command(self.path),
                crew.name,
            )
            self.request["crew_version"] = crew.version
            if chats:
                return await self._chat(crew, follower)
            if resumes:
                turn = client.turn(
                    self.request["turn_id"],
                    user_id=self.request["user_id"],
                    tenant_id=self.request["tenant_id"],
                )
            else:
                turn = await client.send(crew.name, content, **self.request)
            code = await _follow(follower, turn)
            _name_ui(follower, turn)
            return code

    def _check(self, crew: Crew, content: Any, output: Output, *, sends: bool, chats: bool) -> None:
        """Refuse what can be refused before any server starts."""
        from steadycrew.client.sending import build_request
        from steadycrew.core.requests import check_request
        from steadycrew.crew.startup import check_keys

        if sends:
            fields = {name: value for name, value in self.request.items() if name != "turn_id"}
            request = build_request(content, **fields | {"context": fields["context"] or {}})
            check_request(self.request["turn_id"], request, takes_input=bool(crew.plan.options))
        if chats and output.as_json:
            raise UsageError("--json prints one turn, so it needs a message.")
        if not (crew.plan.options and (self.request["input"] or {}).get("mode") == "deterministic"):
            check_keys(crew)

    async def _chat(self, crew: Crew, follower: Follower) -> int:
        from steadycrew.cli.following import read_line

        output, code = follower.output, DONE
        self.request["session_id"] = self.request["session_id"] or f"chat-{secrets.token_hex(4)}"
        output.note(f"Chatting with {crew.name}, in session {self.request['session_id']}. Ctrl-D ends it.")
        while code != WAITING and Stop.signal is None:
            if sys.stdin.isatty():
                output.prompt("> ")
            line = await read_line()
            if line is None:
                break
            if line.strip():
                code = await _follow(follower, await follower.client.send(crew.name, line, **self.request))
        return code


async def _follow(follower: Follower, turn: TurnHandle) -> int:
    """Ctrl-C cancels the turn. After SIGTERM it is left for another worker."""
    try:
        return await follower.follow(turn)
    except asyncio.CancelledError:
        if Stop.signal != signal.SIGINT:
            follower.output.note(
                f"Turn {turn.turn_id} is left as it is. Take it up with: {follower.afterwards} --turn-id"
                f" {turn.turn_id}"
            )
            raise
    follower.output.note("Cancelling the turn.", "yellow")
    await turn.cancel()
    try:
        return await asyncio.wait_for(follower.report(turn, ""), _CANCEL_SECONDS)
    except TimeoutError:
        raise asyncio.CancelledError from None


def _name_ui(follower: Follower, turn: TurnHandle) -> None:
    if turn.ui_url:
        first = "run `steadycrew up` and open" if follower.client._connections.backends.local else "open"
        follower.output.note(f"To see it in the Temporal UI, {first} {turn.ui_url}")
