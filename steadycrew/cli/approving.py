"""Deciding the approvals of a turn that is being followed: by `--approve`, or by asking at the terminal."""

from __future__ import annotations

import asyncio
import contextlib
import sys
from collections.abc import Awaitable
from dataclasses import dataclass

from steadycrew.cli.output import Output
from steadycrew.cli.parsing import parse_json
from steadycrew.cli.rendering import question
from steadycrew.cli.terminal import login_name, read_line
from steadycrew.client import for_cli
from steadycrew.client.client import Client
from steadycrew.client.handle import TurnHandle
from steadycrew.core.errors import DecisionError, UsageError
from steadycrew.core.wire.data import Approval, Receipt

# The calls of one reply ask for approval at about the same time. A command that can't answer waits this long
# before it leaves, so that it can list all of them.
_GATHER_SECONDS = 0.3


@dataclass(frozen=True)
class Approver:
    client: Client
    output: Output
    # Whether `--approve` was given.
    approves_all: bool
    # The name to decide under, if it is not the login name.
    by: str | None

    async def handle(self, turn: TurnHandle, approval: Approval) -> bool:
        """Have the approval decided if that can be done from here. Returns False if it goes on waiting."""
        if not await self._is_open(approval):
            return True
        # `--approve` is given in advance, when nobody can know whether a call that was cut off should be
        # made again.
        if self.approves_all and approval.kind != "unknown_outcome":
            self.output.note(question(approval), "yellow")
            with contextlib.suppress(UsageError):
                granting = self.client.approve(approval.id, by=self._name, reason="granted by --approve")
                return await self._send(approval, granting)
        # A decision that was sent while no worker was running may be about to take effect.
        await for_cli.catch_up(turn)
        if not await self._is_open(approval):
            return True
        can_ask = sys.stdin is not None and sys.stdin.isatty() and not self.output.as_json
        if not can_ask:
            await asyncio.sleep(_GATHER_SECONDS)
            return not await self._is_open(approval)
        return await self._ask_while_open(approval)

    @property
    def _name(self) -> str:
        return self.by or login_name()

    async def _is_open(self, approval: Approval) -> bool:
        return await for_cli.approval_is_open(self.client, approval)

    async def _ask_while_open(self, approval: Approval) -> bool:
        """Ask at the terminal, and drop the question if someone decides the approval elsewhere meanwhile."""
        self.output.note(question(approval), "yellow")
        asking = asyncio.create_task(self._ask(approval))
        try:
            while not asking.done() and await self._is_open(approval):
                await asyncio.wait([asking], timeout=0.5)
            return asking.result() if asking.done() else True
        finally:
            asking.cancel()

    async def _ask(self, approval: Approval) -> bool:
        """Prompt until an answer has taken effect. Returns False if the person puts it off."""
        edit, answer_it = "e JSON to edit", "v JSON to answer"
        with_json = edit if approval.tool and approval.kind != "unknown_outcome" else answer_it
        if approval.tool and approval.kind == "interrupt":
            with_json = f"{edit}, {answer_it}"
        while True:
            self.output.prompt(f"Approve? [y]es, [n]o with a reason after it, {with_json}, [l]ater: ")
            answer = await read_line()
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
        if word in ("n", "no"):
            deciding = self.client.reject(approval.id, by=self._name, reason=rest.strip() or None)
        elif word in ("y", "yes") and not rest:
            deciding = self.client.approve(approval.id, by=self._name)
        elif word == "e":
            deciding = self.client.approve(approval.id, by=self._name, args=parse_json(rest, word))
        elif word == "v":
            deciding = self.client.approve(approval.id, by=self._name, value=parse_json(rest, word))
        else:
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
