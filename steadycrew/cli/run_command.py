"""The work behind `steadycrew run`: a worker and a client in one process, for one turn or for a chat."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import secrets
import signal
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from steadycrew.cli.execution import DONE, WAITING, StopSignal
from steadycrew.cli.output import Output
from steadycrew.cli.parsing import message_content, parse_context, parse_pairs
from steadycrew.cli.running import CrewOptions
from steadycrew.cli.terminal import read_line
from steadycrew.core.errors import SteadycrewError, UsageError

if TYPE_CHECKING:
    from steadycrew.cli.following import Follower
    from steadycrew.client.client import Client
    from steadycrew.client.handle import TurnHandle
    from steadycrew.crew.crew import Crew

_CANCEL_SECONDS = 10

# What `run` does: send one turn, take an earlier turn up again, or send a turn for each line that is typed.
_Mode = Literal["send", "resume", "chat"]


@dataclass(frozen=True)
class _NewTurn:
    """The arguments of `Client.send`, parsed from the command line."""

    content: str | list[Any]
    session_id: str | None
    user_id: str | None
    tenant_id: str | None
    turn_id: str | None
    input: dict[str, Any] | None
    context: dict[str, Any] | None
    max_steps: int | None

    def check(self, crew: Crew) -> None:
        """Make the client's own checks now, so that a bad request is refused before any server starts."""
        from steadycrew.client.requests import build_request
        from steadycrew.client.sending import new_turn_id
        from steadycrew.core.requests import check_request

        request = build_request(
            self.content,
            session_id=self.session_id,
            user_id=self.user_id,
            tenant_id=self.tenant_id,
            input=self.input,
            context=self.context,
            max_steps=self.max_steps,
        )
        turn_id = new_turn_id() if self.turn_id is None else self.turn_id
        check_request(turn_id, request, takes_input=crew.plan.is_verified_task)

    async def send(self, client: Client, crew: Crew) -> TurnHandle:
        return await client.send(
            crew.name,
            self.content,
            session_id=self.session_id,
            user_id=self.user_id,
            tenant_id=self.tenant_id,
            turn_id=self.turn_id,
            input=self.input,
            context=self.context,
            max_steps=self.max_steps,
            # Other workers may serve the crew too. The turn is to run on the version that was loaded here.
            crew_version=crew.version,
        )


@dataclass(frozen=True, kw_only=True)
class RunCommand:
    """The command's arguments, as they were given."""

    path: Path
    crew_options: CrewOptions
    message: str | None
    attachments: list[Path] | None
    inputs: list[str] | None
    context: list[str] | None
    graph: str | None
    session_id: str | None
    user_id: str | None
    tenant_id: str | None
    turn_id: str | None
    max_steps: int | None
    approve: bool
    by: str | None
    roles: list[str] | None
    save_to: Path | None

    async def run(self, output: Output) -> int:
        from steadycrew.cli.following import Follower
        from steadycrew.client.client import Client

        crew = self.crew_options.load(self.path)
        crew.plan = crew.plan.edited(trial=self.crew_options.is_trial)
        worker = self.crew_options.worker([crew])
        new_turn = self._parse()
        mode = self._mode(crew)
        if mode == "send":
            new_turn.check(crew)
        if mode == "chat" and output.as_json:
            raise UsageError("--json prints one turn, so it needs a message.")
        _check_keys_if_needed(crew, new_turn)
        # A project may never have been through `validate`, and what it loses here, such as `auth`, matters.
        for warning in crew.warnings if crew.is_project else ():
            output.note(f"Warning: {warning}", "yellow")
        if mode != "resume":
            self._check_graph(crew, new_turn.context or {}, output)

        async with await Client.connect() as client, worker:
            follower = Follower(
                client,
                output,
                approve=self.approve,
                by=self.by,
                roles=self.roles or (),
                save_to=self.save_to,
                resume_command=self.crew_options.run_command_line(self.path),
                own_crew=crew.name,
                is_chat=mode == "chat",
            )
            if mode == "chat":
                code = await _chat(follower, crew, new_turn)
            else:
                if mode == "resume":
                    assert self.turn_id is not None
                    turn = client.turn(self.turn_id, user_id=self.user_id, tenant_id=self.tenant_id)
                else:
                    turn = await new_turn.send(client, crew)
                code = await _follow(follower, turn)
                _point_to_ui(follower, turn)
            await _point_to_sent_turns(follower)
            return code

    def _parse(self) -> _NewTurn:
        return _NewTurn(
            input=parse_pairs(self.inputs, "--input"),
            context=parse_context(self.context, self.graph),
            content=message_content(self.message, self.attachments),
            session_id=self.session_id,
            user_id=self.user_id,
            tenant_id=self.tenant_id,
            turn_id=self.turn_id,
            max_steps=self.max_steps,
        )

    def _check_graph(self, crew: Crew, context: dict[str, Any], output: Output) -> None:
        """Refuse a graph that the crew lacks. If it has several and none is named, say which one runs."""
        from steadycrew.core.graph_choice import GRAPH_ID, choices, starting_agent

        graphs, agent = choices(crew.plan), starting_agent(crew.plan, context)
        if self.graph and not graphs:
            raise UsageError(
                f'--graph chooses among the graphs of a langgraph.json, and "{crew.name}" always starts with'
                f' "{agent}". Leave it out.'
            )
        if len(graphs) > 1 and GRAPH_ID not in context:
            others = ", ".join(name for name in graphs if graphs[name] != agent)
            output.note(f"Running the graph {agent}. With --graph you can choose another: {others}.")

    def _mode(self, crew: Crew) -> _Mode:
        if self.message is not None or self.inputs or self.attachments:
            return "send"
        if self.turn_id is not None:
            return "resume"
        # A verified task can run with no message at all.
        return "send" if crew.plan.is_verified_task else "chat"


def _check_keys_if_needed(crew: Crew, new_turn: _NewTurn) -> None:
    """Refuse to start without the providers' keys. A verified task's deterministic mode calls no model."""
    from steadycrew.crew.startup import check_keys

    is_deterministic = crew.plan.is_verified_task and (new_turn.input or {}).get("mode") == "deterministic"
    if not is_deterministic:
        check_keys(crew)


async def _chat(follower: Follower, crew: Crew, template: _NewTurn) -> int:
    """Send each line of input as a turn of one session. Returns the exit code of the last turn."""
    output = follower.output
    session_id = template.session_id or f"chat-{secrets.token_hex(4)}"
    output.note(f"Chatting with {crew.name}, in session {session_id}. Ctrl-D ends it.")
    code = DONE
    # A pipe's first line was written without sight of any question, so it can't be an answer.
    if sys.stdin.isatty() and (asking := await _turn_with_question(follower.client, crew, template)):
        code = await _follow(follower, asking)
    while code != WAITING and StopSignal.received is None:
        if sys.stdin.isatty():
            output.prompt("> ")
        line = await read_line()
        if line is None:
            break
        if line.strip():
            new_turn = dataclasses.replace(template, content=line, session_id=session_id)
            code = await _follow(follower, await new_turn.send(follower.client, crew))
    return code


async def _turn_with_question(client: Client, crew: Crew, chat: _NewTurn) -> TurnHandle | None:
    """The turn in which an earlier chat of this session left a question unanswered."""
    if chat.session_id is None:
        return None
    owner = (chat.user_id, chat.tenant_id)
    page = await client.approvals(
        crew.name, kind="question", session_id=chat.session_id, user_id=chat.user_id, tenant_id=chat.tenant_id
    )
    return next(
        (client.turn(one.turn_id) for one in page.items if (one.user_id, one.tenant_id) == owner), None
    )


async def _follow(follower: Follower, turn: TurnHandle) -> int:
    """Follow the turn. Ctrl-C cancels it, while SIGTERM leaves it for another worker."""
    try:
        return await follower.follow(turn)
    except asyncio.CancelledError:
        if StopSignal.received != signal.SIGINT:
            follower.output.note(
                f"Turn {turn.turn_id} is left as it is. Take it up with: {follower.resume_command} --turn-id"
                f" {turn.turn_id}"
            )
            raise
    follower.output.note("Cancelling the turn.", "yellow")
    await turn.cancel()
    try:
        return await asyncio.wait_for(follower.report(turn), _CANCEL_SECONDS)
    except TimeoutError:
        raise asyncio.CancelledError from None


def _point_to_ui(follower: Follower, turn: TurnHandle) -> None:
    from steadycrew.client.for_cli import uses_local_servers

    if turn.ui_url:
        # The local servers stop when this command ends, unless something else is using them.
        how = "run `steadycrew up` and open" if uses_local_servers(follower.client) else "open"
        follower.output.note(f"To see it in the Temporal UI, {how} {turn.ui_url}")


async def _point_to_sent_turns(follower: Follower) -> None:
    """This command's worker is about to stop, and may be their only one."""
    for turn_id in follower.sent:
        with contextlib.suppress(SteadycrewError):  # It may be so new that no worker has opened it.
            if (await follower.client.turn(turn_id).state()).ended_at:
                continue
        follower.output.note(
            f"Turn {turn_id}, which a tool started, hasn't ended. It goes on while a worker serves the crew,"
            f" or with:\n  {follower.resume_command} --turn-id {turn_id}",
            "yellow",
        )
