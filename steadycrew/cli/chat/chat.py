"""A chat: each message is a turn of one session. At a terminal there are commands too."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import sys
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from steadycrew.cli.execution import DONE, WAITING, StopSignal
from steadycrew.cli.following import Follower
from steadycrew.cli.new_turn import NewTurn
from steadycrew.cli.running import ServedCrews
from steadycrew.cli.terminal import ask_for_line, can_edit_lines, read_line
from steadycrew.client.handle import TurnHandle
from steadycrew.core.suggestions import nearest

_PROMPT = "> "
_COMMANDS = {
    "/new": "Start a new session",
    "/resume": "Go back to the approval or the question that you left for later",
    "/cancel": "Cancel the turn that you left waiting",
    "/help": "Show this",
    "/quit": "End the chat, as Ctrl-D does",
}
_KEYS = """\
To send a message that begins with a slash, double it: //etc/hosts is missing
Up and Down bring back this chat's messages, and Ctrl-R searches them. Alt-Enter adds a line.
Ctrl-C clears the line. On an empty line it ends the chat. During a turn it cancels that and ends the chat."""


class _Session(NamedTuple):
    crew: str
    id: str


class Chat:
    def __init__(self, follower: Follower, served: ServedCrews, template: NewTurn) -> None:
        self._follower = follower
        self._output = follower.output
        self._served = served
        self._template = template
        self._session_id = template.session_id or _new_session_id()
        # The turns that were left for later, the latest last. Each holds its session.
        self._waiting: dict[_Session, TurnHandle] = {}
        # The exit code of the last turn.
        self._code = DONE

    @property
    def _session(self) -> _Session:
        return _Session(self._served.crews[0].name, self._session_id)

    async def run(self) -> int:
        """Returns the exit code: that of the last turn, or `WAITING` if any is left waiting."""
        is_at_terminal = sys.stdin.isatty()
        keys = "/help lists the commands, and Ctrl-D ends it." if is_at_terminal else "Ctrl-D ends it."
        self._output.note(f"Chatting with {self._session.crew}, in session {self._session_id}. {keys}")
        try:
            await (self._chat_at_terminal() if is_at_terminal else self._chat_from_pipe())
        finally:
            codes = await self._leave_waiting_turns()
        return WAITING if WAITING in codes else self._code

    async def _chat_from_pipe(self) -> None:
        """Every line is a message, and nobody is there to come back to a turn that waits."""
        while not self._waiting and StopSignal.received is None:
            if (line := await read_line()) is None:
                return
            if line.strip():
                await self._served.catch_up()
                await self._send(line)

    async def _chat_at_terminal(self) -> None:
        read = self._reader()
        commands: dict[str, Callable[[], Awaitable[None]]] = {
            "/new": self._new,
            "/resume": self._resume,
            "/cancel": self._cancel,
            "/help": self._help,
        }
        await self._find_waiting_turn()
        while StopSignal.received is None and (line := await read()) is not None:
            typed = line.strip()
            if typed.startswith("//"):
                await self._send_if_free(line.replace("/", "", 1))
            elif typed.lower() == "/quit":
                return
            elif typed.lower() in commands:
                await commands[typed.lower()]()
            elif typed.startswith("/"):
                self._refuse_command(typed.split()[0])
            elif typed:
                await self._send_if_free(line)

    def _reader(self) -> Callable[[], Awaitable[str | None]]:
        if can_edit_lines():
            from steadycrew.cli.chat.editor import LineEditor

            return LineEditor(self._output, _PROMPT, list(_COMMANDS)).read
        return partial(ask_for_line, self._output, _PROMPT)

    # Turns

    async def _send_if_free(self, message: str) -> None:
        """A message that queued behind a turn which waits for this very person would never be answered."""
        await self._served.catch_up()
        crew = self._served.crews[0]
        if turn := self._waiting.get(self._session):
            if not (await turn.state()).approvals:  # It was decided elsewhere, or has expired.
                await self._follow(turn)
            if self._session in self._waiting and crew.plan.session.on_busy != "interrupt":
                self._output.note("Your message was not sent, since a turn still waits for you.", "yellow")
                self._explain_waiting()
                return
            if StopSignal.received is not None:
                return
        await self._send(message)

    async def _send(self, message: str) -> None:
        crew = self._served.crews[0]
        if self._served.has_refused_edit:
            self._output.note(
                f"The last edit was not loaded, so this goes to version {crew.version}.", "yellow"
            )
        self._follower.own_crew = crew.name
        new_turn = replace(self._template, content=message, session_id=self._session_id)
        await self._follow(await new_turn.send(self._follower.client, crew))

    async def _follow(self, turn: TurnHandle, session: _Session | None = None) -> None:
        session = session or self._session
        self._waiting.pop(session, None)
        code = await self._follower.follow_own(turn)
        if code != WAITING:
            self._code = code
            return
        self._waiting[session] = turn
        if sys.stdin.isatty():
            self._output.note(f"Turn {turn.turn_id} goes on waiting.", "yellow")
            self._explain_waiting()

    async def _find_waiting_turn(self) -> None:
        """Look for one that an earlier chat of this session left. If it has a question, ask that again."""
        chat, client = self._template, self._follower.client
        if chat.session_id is None:
            return
        page = await client.approvals(
            self._session.crew, session_id=chat.session_id, user_id=chat.user_id, tenant_id=chat.tenant_id
        )
        own = [one for one in page.items if (one.user_id, one.tenant_id) == (chat.user_id, chat.tenant_id)]
        if question := next((one for one in own if one.kind == "question"), None):
            await self._follow(client.turn(question.turn_id))
        elif own:
            self._waiting[self._session] = client.turn(own[0].turn_id)
            self._output.note(f"Turn {own[0].turn_id} of this session waits for an approval.", "yellow")
            self._explain_waiting()

    def _explain_waiting(self) -> None:
        interrupts = self._served.crews[0].plan.session.on_busy == "interrupt"
        meanwhile = "Another message cancels it" if interrupts else "It holds this session"
        self._output.note(
            f"{meanwhile}. /resume goes back to it, /cancel ends it, and /new starts another session.",
            "yellow",
        )

    async def _leave_waiting_turns(self) -> list[int]:
        """Say how to finish each, and return their exit codes. After a signal, an outage can't hold us up."""
        codes = []
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None if StopSignal.received is None else 2):
                for turn in self._waiting.values():
                    codes.append(await self._follower.leave_waiting(turn))
        return codes

    # Commands

    async def _help(self) -> None:
        lines = [f"{command:<9}{meaning}" for command, meaning in _COMMANDS.items()]
        self._output.note("\n".join([*lines, _KEYS]), "none")

    async def _new(self) -> None:
        self._session_id = _new_session_id()
        self._output.note(f"Now in session {self._session_id}.")

    async def _resume(self) -> None:
        if session := self._waiting_session():
            if session.id != self._session_id:
                self._session_id = session.id
                self._output.note(f"Back in session {session.id}.")
            await self._follow(self._waiting[session], session)

    async def _cancel(self) -> None:
        if session := self._waiting_session():
            turn = self._waiting.pop(session)
            if not (await turn.state()).ended_at:
                await turn.cancel()
            self._code = await self._follower.report(turn)

    def _waiting_session(self) -> _Session | None:
        """The one that /resume and /cancel mean: this session, or else the last that was left waiting."""
        if not self._waiting:
            self._output.note("No turn of this chat is waiting.", "yellow")
            return None
        return self._session if self._session in self._waiting else next(reversed(self._waiting))

    def _refuse_command(self, word: str) -> None:
        if word.lower() in _COMMANDS:
            fault = f"{word} takes nothing after it."
        else:
            hint = nearest(word, list(_COMMANDS))
            fault = f"There is no command {word}.{hint if 'Did you' in hint else ''} /help lists them."
        self._output.note(f"{fault} To send this as a message, begin it with two slashes: /{word}", "yellow")


def _new_session_id() -> str:
    return f"chat-{secrets.token_hex(4)}"
