"""Following a turn in the terminal, to its end or to a wait that nobody here can see out."""

from __future__ import annotations

import asyncio
import contextlib
import shlex
import signal
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from steadycrew.cli.approving import GATHER_SECONDS, Approver
from steadycrew.cli.execution import DONE, FAILED, WAITING, StopSignal
from steadycrew.cli.output import Output
from steadycrew.cli.rendering import EventPrinter, footer, waiting_for_worker, what_it_waits_for
from steadycrew.client import for_cli
from steadycrew.client.client import Client
from steadycrew.client.handle import TurnHandle
from steadycrew.core.display import quoted_lines
from steadycrew.core.errors import ServerError, SteadycrewError
from steadycrew.core.wire.data import Event, OpenWait, Turn

_WORKER_CHECK_SECONDS = 2
_CANCEL_SECONDS = 10


@dataclass
class Follower:
    client: Client
    output: Output
    # The options `--approve`, `--by`, `--role` and `--output`.
    approve: bool = False
    by: str | None = None
    roles: Sequence[str] = ()
    save_to: Path | None = None
    # The command that, with `--turn-id`, takes an unfinished turn up again. If it is None, `watch` does.
    resume_command: str | None = None
    # The crew that a worker in this same process serves, if any.
    own_crew: str | None = None
    # A chat may come back to a turn that waits, so it calls `leave_waiting` itself, when it ends.
    is_chat: bool = False
    # The turns that tools of the followed ones have started.
    sent: list[str] = field(default_factory=list)

    async def follow(self, turn: TurnHandle) -> int:
        """Print the turn's events and its result, and return the exit code."""
        printer = EventPrinter(self.output)
        explaining = asyncio.create_task(self._explain_delays(turn))
        try:
            async with contextlib.aclosing(turn.events()) as events:  # type: ignore[type-var]
                has_ended = await self._read(turn, events, printer)
        except asyncio.CancelledError:
            if self.own_crew is None:
                command = f"steadycrew watch {shlex.quote(turn.turn_id)}"
                self.output.note(f"The turn goes on. Follow it again with:\n  {command}", "yellow")
            raise
        finally:
            explaining.cancel()
        if has_ended or (self.is_chat and (await turn.state()).ended_at):
            return await self.report(turn, already_shown=printer.shown)
        return WAITING if self.is_chat else await self.leave_waiting(turn)

    async def follow_own(self, turn: TurnHandle) -> int:
        """Follow a turn of this process's worker. Ctrl-C cancels it, while SIGTERM leaves it for another."""
        try:
            return await self.follow(turn)
        except asyncio.CancelledError:
            if StopSignal.received != signal.SIGINT:
                self.output.note(
                    f"Turn {turn.turn_id} is left as it is. Take it up with: {self.resume_command} --turn-id"
                    f" {turn.turn_id}"
                )
                raise
        self.output.note("Cancelling the turn.", "yellow")
        await turn.cancel()
        try:
            return await asyncio.wait_for(self.report(turn), _CANCEL_SECONDS)
        except TimeoutError:
            self.output.note(
                "A tool is still running, and gets a little longer. The turn ends when a worker next serves"
                " the crew. To leave now, press Ctrl-C again.",
                "yellow",
            )
            raise asyncio.CancelledError from None

    async def _read(self, turn: TurnHandle, events: AsyncIterator[Event], printer: EventPrinter) -> bool:
        """Returns True at the turn's end, or False if it is to be left waiting."""
        approver = Approver(self.client, self.output, self.approve, self.by, self.roles, self.is_chat)
        # With no terminal, these end the command once the events have stopped for a moment.
        waits: list[OpenWait] = []
        while True:
            reading = asyncio.ensure_future(anext(events, None))
            try:
                while waits and not (await asyncio.wait([reading], timeout=GATHER_SECONDS))[0]:
                    # A delivery that was sent while no worker was running may be about to take effect.
                    await for_cli.catch_up(turn)
                    waits = [
                        one for one in waits if await for_cli.wait_is_open(self.client, turn.turn_id, one)
                    ]
                    if waits and not reading.done():
                        return False
                event = await reading
            finally:
                reading.cancel()
                await asyncio.wait([reading])
            if event is None:
                return True
            printer.print(event)
            if event.type == "turn_sent" and event.name:
                self.sent.append(event.name)
            if event.type == "wait" and event.wait and not approver.is_at_terminal:
                waits.append(event.wait)
            if (
                event.type == "approval"
                and event.approval
                and not await approver.handle(turn, event.approval)
            ):
                return False

    async def report(self, turn: TurnHandle, already_shown: str = "") -> int:
        """Wait for the turn's end, print its result unless that was streamed, and return the exit code."""
        try:
            state: Turn = await turn.result()
        except SteadycrewError as error:
            if error.turn is None:
                raise
            state = error.turn
        if state.output and already_shown != state.output:
            self.output.result(state.output)
        if state.error:
            self.output.note(quoted_lines(f"{state.error.type}: {state.error.message}"), "red")
        self.output.note(footer(state))
        self.output.document(state)
        saved = self._save(state)
        return DONE if state.status == "completed" and saved else FAILED

    async def _explain_delays(self, turn: TurnHandle) -> None:
        """Say why nothing happens, if the turn is queued behind another or its crew has no worker."""
        with contextlib.suppress(SteadycrewError):
            head = await for_cli.current_head(turn)
            if head.status == "queued" and (ahead := await for_cli.turn_ahead(self.client, head)):
                self.output.note(
                    f"Queued behind turn {ahead} of this session. `steadycrew show {shlex.quote(ahead)}`"
                    " says what that waits for, and `cancel` ends it.",
                    "yellow",
                )
                for text in what_it_waits_for(await self.client.turn(ahead).state()):
                    self.output.note(text, "yellow")
            # A worker's entry in Redis lapses when its event loop is held up for some seconds, as it is by
            # the imports of a slow start. A worker in this process shares our loop, so it is alive whenever
            # we are, whatever Redis says.
            if not head.ended and head.ticket.crew != self.own_crew:
                await self._watch_workers(head.ticket.crew)

    async def _watch_workers(self, crew: str) -> None:
        """Print a note each time that the crew is left with no worker. This runs until it is cancelled."""
        was_missing = False
        while True:
            with contextlib.suppress(ServerError):
                is_missing = not await self.client.workers(crew)
                if is_missing and not was_missing:
                    self.output.note(waiting_for_worker(crew), "yellow")
                was_missing = is_missing
            await asyncio.sleep(_WORKER_CHECK_SECONDS)

    async def leave_waiting(self, turn: TurnHandle) -> int:
        """Print what the turn waits for, with the commands that end that and finish the turn."""
        state = await turn.state()
        if state.ended_at:
            return await self.report(turn)
        for text in what_it_waits_for(state):
            self.output.note(text, "yellow")
        turn_id = shlex.quote(turn.turn_id)
        if self.resume_command:
            command = f"{self.resume_command} --turn-id {turn_id}"
        else:
            command = f"steadycrew watch {turn_id}"
        if self.save_to:
            command += f" --output {shlex.quote(str(self.save_to))}"
        first = "When the above is over," if state.waits else "Decide as above, then"
        self.output.note(
            f"Turn {turn.turn_id} goes on waiting. {first} finish it with:\n  {command}", "yellow"
        )
        self.output.document(state)
        return WAITING

    def _save(self, state: Turn) -> bool:
        """Write the output to the `--output` file, if there is one. Returns False if that failed."""
        if self.save_to is None or not state.output:
            return True
        path = self.save_to
        if state.status != "completed":  # Under another name, it can't be mistaken for a result.
            path = path.with_stem(f"{path.stem}.failed")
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
