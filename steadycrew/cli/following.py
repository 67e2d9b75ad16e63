"""Following a turn in the terminal, to its end or to an approval that nobody here can give."""

from __future__ import annotations

import asyncio
import contextlib
import getpass
import os
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from steadycrew.cli.harness import DONE, FAILED, WAITING
from steadycrew.cli.options import json_value
from steadycrew.cli.output import Output
from steadycrew.cli.rendering import EventPrinter, commands_for, footer, question
from steadycrew.client.client import Client
from steadycrew.client.handle import TurnHandle
from steadycrew.core.display import quoted_lines
from steadycrew.core.errors import DecisionError, ServerError, SteadycrewError, UsageError
from steadycrew.core.wire.data import Approval, Turn

# Calls of one reply ask at about the same time. This lets them be shown together.
_SETTLE_SECONDS = 0.3


def login_name() -> str:
    with contextlib.suppress(Exception):
        return getpass.getuser()
    return "operator"


async def read_line() -> str | None:
    """A line of standard input, or None at its end. Unlike `input`, this can be cancelled."""
    if not sys.stdin.isatty() or sys.platform == "win32":
        line = await asyncio.to_thread(sys.stdin.buffer.readline)
        return line.decode(errors="replace").rstrip("\r\n") if line else None
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sys.stdin, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(sys.stdin)
    data = os.read(sys.stdin.fileno(), 65536)
    return data.decode(errors="replace").rstrip("\r\n") if data else None


@dataclass
class Follower:
    """`afterwards` is the command that takes the turn up again, if that isn't `watch`.

    `own_crew` is the crew that a worker in this process serves.
    """

    client: Client
    output: Output
    approve: bool = False
    by: str | None = None
    save_to: Path | None = None
    afterwards: str | None = None
    own_crew: str | None = None

    async def follow(self, turn: TurnHandle) -> int:
        printer = EventPrinter(self.output)
        watching = asyncio.create_task(self._watch_workers(turn))
        try:
            async with contextlib.aclosing(turn.events()) as events:  # type: ignore[type-var]
                async for event in events:
                    printer.print(event)
                    if (
                        event.type == "approval"
                        and event.approval
                        and not await self._settle(turn, event.approval)
                    ):
                        return await self._leave_waiting(turn)
        finally:
            watching.cancel()
        return await self.report(turn, printer.shown)

    async def _watch_workers(self, turn: TurnHandle) -> None:
        told = False
        with contextlib.suppress(SteadycrewError):
            state = await turn.state()
            if state.status == "queued" and (ahead := await turn._turn_ahead()):
                self.output.note(
                    f"Queued behind turn {ahead} of this session. `steadycrew show {shlex.quote(ahead)}`"
                    " says what that waits for, and `cancel` ends it.",
                    "yellow",
                )
            # A worker's entry in Redis lapses when its event loop is held up for some seconds, as it is by
            # the imports of a slow start. Our own worker shares this loop, so it is here whenever we are.
            while state.ended_at is None and state.crew != self.own_crew:
                with contextlib.suppress(ServerError):
                    missing = not await self.client.workers(state.crew)
                    if missing and not told:
                        self.output.note(waiting_for_worker(state.crew), "yellow")
                    told = missing
                await asyncio.sleep(2)

    async def _is_open(self, approval: Approval) -> bool:
        return await self.client.turn(approval.turn_id)._waits_for(approval.id)

    async def _settle(self, turn: TurnHandle, approval: Approval) -> bool:
        """Returns whether the approval has been dealt with."""
        if not await self._is_open(approval):
            return True
        # Nobody can know beforehand that a call which was cut off should be made again.
        if self.approve and approval.kind != "unknown_outcome":
            self.output.note(question(approval), "yellow")
            with contextlib.suppress(UsageError):
                return await self._send(approval, "y", "granted by --approve")
        await turn._catch_up()
        if not await self._is_open(approval):
            return True
        if not (sys.stdin and sys.stdin.isatty()) or self.output.as_json:
            await asyncio.sleep(_SETTLE_SECONDS)
            return not await self._is_open(approval)
        self.output.note(question(approval), "yellow")
        asking = asyncio.create_task(self._ask(approval))
        try:
            while not asking.done() and await self._is_open(approval):
                await asyncio.wait([asking], timeout=0.5)
            return asking.result() if asking.done() else True
        finally:
            asking.cancel()

    async def _ask(self, approval: Approval) -> bool:
        edits = (
            "e JSON to edit" if approval.tool and approval.kind != "unknown_outcome" else "v JSON to answer"
        )
        while True:
            self.output.prompt(f"Approve? [y]es, [n]o with a reason after it, {edits}, [l]ater: ")
            answer = await read_line()
            if answer is None or answer.strip().lower() in ("l", "later"):
                return False
            try:
                if await self._send(approval, answer.strip(), None):
                    return True
            except UsageError as error:
                self.output.note(error.message, "red")

    async def _send(self, approval: Approval, answer: str, reason: str | None) -> bool:
        word, _, rest = answer.partition(" ")
        word, by = word.lower().rstrip(",:"), self.by or login_name()
        try:
            if word in ("n", "no"):
                await self.client.reject(approval.id, by=by, reason=rest.strip() or None)
            elif word in ("y", "yes") and not rest:
                await self.client.approve(approval.id, by=by, reason=reason)
            elif word in ("e", "v"):
                await self.client.approve(
                    approval.id, by=by, **{"args" if word == "e" else "value": json_value(rest, word)}
                )
            else:
                return False
        except DecisionError as error:
            self.output.note(error.message, "red")
            return not await self._is_open(approval)
        return True

    async def _leave_waiting(self, turn: TurnHandle) -> int:
        state = await turn.state()
        if state.ended_at:
            return await self.report(turn, "")
        for approval in state.approvals:
            self.output.note(f"{question(approval)}\n{commands_for(approval)}", "yellow")
        name = shlex.quote(turn.turn_id)
        again = f"{self.afterwards} --turn-id {name}" if self.afterwards else f"steadycrew watch {name}"
        again += f" --output {shlex.quote(str(self.save_to))}" if self.save_to else ""
        self.output.note(
            f"Turn {turn.turn_id} goes on waiting. Decide as above, then finish it with:\n  {again}", "yellow"
        )
        self.output.document(state)
        return WAITING

    async def report(self, turn: TurnHandle, shown: str) -> int:
        try:
            state: Turn = await turn.result()
        except SteadycrewError as error:
            if error.turn is None:
                raise
            state = error.turn
        if state.output and shown != state.output:
            self.output.result(state.output)
        if state.error:
            self.output.note(quoted_lines(f"{state.error.type}: {state.error.message}"), "red")
        self.output.note(footer(state))
        self.output.document(state)
        saved = self._save(state)
        return DONE if state.status == "completed" and saved else FAILED

    def _save(self, state: Turn) -> bool:
        """A failed turn's output gets another name, so that it is never taken for a result."""
        if self.save_to is None or not state.output:
            return True
        path = (
            self.save_to
            if state.status == "completed"
            else self.save_to.with_stem(f"{self.save_to.stem}.failed")
        )
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(state.output.removesuffix("\n") + "\n", encoding="utf-8")
        except OSError as error:
            self.output.note(
                f"{path} can't be written: {error.strerror}. `steadycrew show {state.turn_id}`"
                " has the output.",
                "red",
            )
            return False
        self.output.note(f"Saved to {path}.")
        return True


def waiting_for_worker(crew: str) -> str:
    return f'Waiting for a worker: none serves the crew "{crew}" now. `steadycrew worker CREW` starts one.'
