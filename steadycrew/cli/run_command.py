"""The work behind `steadycrew run`: a worker and a client in one process, for one turn or for a chat."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from steadycrew.cli.new_turn import NewTurn
from steadycrew.cli.output import Output
from steadycrew.cli.parsing import message_content, parse_context, parse_pairs
from steadycrew.cli.running import CrewOptions, ServedCrews
from steadycrew.core.errors import SteadycrewError, UsageError
from steadycrew.crew.file.environment import read_env_file
from steadycrew.worker.garbage import loading_for_good
from steadycrew.worker.local.servers import head_start

if TYPE_CHECKING:
    from steadycrew.cli.following import Follower
    from steadycrew.client.handle import TurnHandle
    from steadycrew.crew.crew import Crew

# What `run` does: send one turn, take an earlier turn up again, or send a turn for each line that is typed.
_Mode = Literal["send", "resume", "chat"]


@dataclass(frozen=True, kw_only=True)
class RunCommand:
    """The command's arguments, as they were given."""

    path: Path
    crew_options: CrewOptions
    message: str | None
    attachments: list[Path] | None
    files: list[Path] | None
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
        async with head_start() if self._may_use_local_servers() else contextlib.nullcontext():
            return await self._run(output)

    def _may_use_local_servers(self) -> bool:
        """A guess from before the crew is loaded. A wrong one only costs time."""
        env_file = (self.path if os.path.isdir(self.path) else self.path.parent) / ".env"
        own = read_env_file(env_file) if os.path.isfile(env_file) else {}
        return not (os.environ.get("REDIS_URL") or own.keys() & {"REDIS_URL", "STEADYCREW_HOME"})

    async def _run(self, output: Output) -> int:
        with loading_for_good():
            from steadycrew.cli.following import Follower
            from steadycrew.client.client import Client

            served = ServedCrews([self.path], self.crew_options, output, prepare=self._mark_if_trial)
        (crew,) = served.crews
        new_turn = self._parse()
        mode = self._mode(crew)
        if mode == "send":
            new_turn.check(crew)
        if mode == "chat" and output.as_json:
            raise UsageError("--json prints one turn, so it needs a message.")
        served.check_each(lambda one: _check_keys_if_needed(one, new_turn))
        # A project may never have been through `validate`, and what it loses here, such as `auth`, matters.
        for warning in crew.warnings if crew.is_project else ():
            output.note(f"Warning: {warning}", "yellow")
        if mode != "resume":
            self._check_graph(crew, new_turn.context or {}, output)

        async with await Client.connect() as client, served.serving():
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
                from steadycrew.cli.chat.chat import Chat

                code = await Chat(follower, served, new_turn).run()
            else:
                if mode == "resume":
                    assert self.turn_id is not None
                    turn = client.turn(self.turn_id, user_id=self.user_id, tenant_id=self.tenant_id)
                else:
                    turn = await new_turn.send(client, served.crews[0])
                code = await follower.follow_own(turn)
                _point_to_ui(follower, turn)
            await _point_to_sent_turns(follower)
            return code

    def _mark_if_trial(self, crew: Crew) -> None:
        crew.plan = crew.plan.edited(trial=self.crew_options.is_trial)

    def _parse(self) -> NewTurn:
        return NewTurn(
            input=parse_pairs(self.inputs, "--input"),
            context=parse_context(self.context, self.graph),
            content=message_content(self.message, self.attachments),
            session_id=self.session_id,
            user_id=self.user_id,
            tenant_id=self.tenant_id,
            turn_id=self.turn_id,
            max_steps=self.max_steps,
            files=self.files or (),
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
        if self.message is not None or self.inputs or self.attachments or self.files:
            return "send"
        if self.turn_id is not None:
            return "resume"
        # A verified task can run with no message at all.
        return "send" if crew.plan.is_verified_task else "chat"


def _check_keys_if_needed(crew: Crew, new_turn: NewTurn) -> None:
    """Refuse to start without the providers' keys. A verified task's deterministic mode calls no model."""
    from steadycrew.crew.startup import check_keys

    is_deterministic = crew.plan.is_verified_task and (new_turn.input or {}).get("mode") == "deterministic"
    if not is_deterministic:
        check_keys(crew)


def _point_to_ui(follower: Follower, turn: TurnHandle) -> None:
    from steadycrew.client.for_cli import uses_local_servers

    if turn.ui_url:
        # The local servers stop when this command ends, unless something else is using them.
        how = "run `steadycrew up` and open" if uses_local_servers(follower.client) else "open"
        follower.output.note(f"To see it in the Temporal UI, {how} {turn.ui_url}")


async def _point_to_sent_turns(follower: Follower) -> None:
    """This command's worker is about to stop, and may be their only one."""
    for turn_id in dict.fromkeys(follower.sent):
        with contextlib.suppress(SteadycrewError):  # It may be so new that no worker has opened it.
            if (await follower.client.turn(turn_id).state()).ended_at:
                continue
        follower.output.note(
            f"Turn {turn_id}, which a tool started, hasn't ended. It goes on while a worker serves the crew,"
            f" or with:\n  {follower.resume_command} --turn-id {turn_id}",
            "yellow",
        )
