"""Deciding the approvals of a turn that is being followed: by `--approve`, or by asking at the terminal."""

from __future__ import annotations

import asyncio
import contextlib
import sys
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from functools import partial

from steadycrew.cli.output import Output
from steadycrew.cli.parsing import parse_json
from steadycrew.cli.rendering import commands_for, numbered_choices, question
from steadycrew.cli.terminal import ask_for_line, drop_typed_input, login_name, read_line
from steadycrew.client import for_cli
from steadycrew.client.client import Client
from steadycrew.client.handle import TurnHandle
from steadycrew.core.errors import DecisionError, UsageError
from steadycrew.core.wire.ballots import fits, person
from steadycrew.core.wire.data import Approval, Receipt

# The calls of one reply ask for approval at about the same time. A command that can't answer waits this long
# before it leaves, so that it can list all of them.
GATHER_SECONDS = 0.3


@dataclass(frozen=True)
class Approver:
    client: Client
    output: Output
    # Whether `--approve` was given.
    approves_all: bool
    # The name to decide under, if it is not the login name.
    by: str | None
    roles: Sequence[str] = ()
    # In a chat, the next line answers a question even if the lines come from a pipe.
    is_chat: bool = False

    @property
    def is_at_terminal(self) -> bool:
        return sys.stdin is not None and sys.stdin.isatty() and not self.output.as_json

    async def handle(self, turn: TurnHandle, approval: Approval) -> bool:
        """Have the approval decided if that can be done from here. Returns False if it goes on waiting."""
        current = await for_cli.as_it_stands(self.client, approval)
        if current is None:
            return True
        # `--approve` is given in advance, when nobody can know a question's answer, or whether a call that
        # was cut off should be made again. And it stands for no person, so it meets no rule.
        is_granted = self.approves_all and approval.kind not in ("unknown_outcome", "question")
        if is_granted and await for_cli.may_have_rules(self.client, current):
            self.output.note("--approve doesn't apply to a call with approval rules, which count people.")
        elif is_granted:
            self.output.note(question(approval), "yellow")
            with contextlib.suppress(UsageError):
                granting = self.client.approve(approval.id, by=self._name, reason="granted by --approve")
                return await self._send(approval, granting)
        # A decision that was sent while no worker was running may be about to take effect.
        await for_cli.catch_up(turn)
        current = await for_cli.as_it_stands(self.client, approval)
        if current is None:
            return True
        if not (self.is_at_terminal or (self.is_chat and approval.kind == "question")):
            await asyncio.sleep(GATHER_SECONDS)
            return not await self._is_open(approval)
        return await self._ask_while_open(current)

    @property
    def _name(self) -> str:
        return self.by or login_name()

    async def _is_open(self, approval: Approval) -> bool:
        return await for_cli.as_it_stands(self.client, approval) is not None

    async def _ask_while_open(self, approval: Approval) -> bool:
        """Ask at the terminal. Drop the question if it is decided elsewhere, and ask anew if it is edited."""
        current: Approval | None = approval
        while current:
            if not self._can_help(current):
                self.output.note(f"{question(current)}\n{commands_for(current)}", "yellow")
                self.output.note("Waiting for that. This terminal can vote with --by NAME --role ROLE.")
                current = await self._next_change(current)
                continue
            if drop_typed_input():
                self.output.note("What you typed before the next question was shown has been ignored.")
            self.output.note(question(current), "yellow")
            asking = asyncio.create_task(
                (self._ask_question if current.kind == "question" else self._ask)(current)
            )
            watching = asyncio.create_task(self._next_change(current))
            try:
                # A line that is being read from a pipe can't be given back, so that read is never dropped.
                await asyncio.wait(
                    [asking, watching] if self.is_at_terminal else [asking],
                    return_when=asyncio.FIRST_COMPLETED,
                )
                if not asking.done():  # Half an answer must not become the start of the next line.
                    drop_typed_input()
                elif not asking.result():
                    return False
                current = await for_cli.as_it_stands(self.client, current)
                if asking.done() and current and not current.needs:  # It was sent, and no worker has seen it.
                    return True
            finally:
                asking.cancel()
                watching.cancel()
        return True

    def _can_help(self, approval: Approval) -> bool:
        """Whether the person here could approve it."""
        if any(person(vote.by) == person(self._name) for vote in approval.votes):
            return False
        return not approval.needs or any(
            fits(need, self._name, list(self.roles), approval.user_id) for need in approval.needs
        )

    async def _next_change(self, approval: Approval) -> Approval | None:
        """The approval once it has been edited, or None once it is decided."""
        while (
            current := await for_cli.as_it_stands(self.client, approval)
        ) and current.revision == approval.revision:
            await asyncio.sleep(0.5)
        return current

    async def _ask_question(self, approval: Approval) -> bool:
        """Prompt until an answer has taken effect. Returns False at the end of the input."""
        while True:
            if self.is_at_terminal:
                line = await ask_for_line(self.output, "Your answer, or Ctrl-D to give it later > ")
            else:
                line = await read_line()
            if line is None:
                return False
            answer = numbered_choices(approval).get(line.strip(), line)
            by = self.by or approval.user_id or login_name()
            try:
                if line.strip() and await self._send(
                    approval, self.client.answer(approval.id, answer, by=by)
                ):
                    return True
            except UsageError as error:
                self.output.note(error.message, "red")

    async def _ask(self, approval: Approval) -> bool:
        """Prompt until an answer has taken effect. Returns False if the person puts it off."""
        edit, answer_it = "e JSON to edit", "v JSON to answer"
        with_json = edit if approval.tool and approval.kind != "unknown_outcome" else answer_it
        if approval.tool and approval.kind == "interrupt":
            with_json = f"{edit}, {answer_it}"
        prompt = f"Approve? [y]es, [n]o with a reason after it, {with_json}, [l]ater: "
        while True:
            answer = await ask_for_line(self.output, prompt)
            if answer is None or answer.strip().lower() in ("l", "later"):
                return False
            try:
                if await self._send_answer(approval, answer.strip()):
                    return True
            except UsageError as error:
                self.output.note(error.message, "red")

    async def _send_answer(self, approval: Approval, answer: str) -> bool:
        """Send the decision that was typed. Returns False if it made no sense, or was refused."""
        word, _, rest = answer.partition(" ")
        word = word.lower().rstrip(",:")
        approve = partial(
            self.client.approve, approval.id, by=self._name, roles=self.roles, revision=approval.revision
        )
        if word in ("n", "no"):
            deciding = self.client.reject(
                approval.id, by=self._name, reason=rest.strip() or None, roles=self.roles
            )
        elif word in ("y", "yes") and not rest:
            deciding = approve()
        elif word == "e":
            deciding = approve(args=parse_json(rest, word))
        elif word == "v":
            deciding = approve(value=parse_json(rest, word))
        else:
            if answer:
                self.output.note(
                    "That is none of the answers. To do something else first, answer l.", "yellow"
                )
            return False
        return await self._send(approval, deciding)

    async def _send(self, approval: Approval, deciding: Awaitable[Receipt]) -> bool:
        """Returns whether the approval has been dealt with, by this decision or by one that came first."""
        try:
            await deciding
        except DecisionError as error:
            self.output.note(error.message, "red")
            return not await self._is_open(approval)
        return True
