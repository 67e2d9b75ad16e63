"""The command `fork`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from steadycrew.cli import options
from steadycrew.cli.commands.turns import NoWait, print_started
from steadycrew.cli.execution import DONE, with_client
from steadycrew.cli.parsing import message_content

if TYPE_CHECKING:
    from steadycrew.cli.output import Output
    from steadycrew.client.client import Client

app = typer.Typer()

_AT = "The first step to run anew: its number in `show`, its id, or last. By default, the start."
_LIVE = "Really make the calls that have no record, under the whole policy."


@app.command()
def fork(
    turn: options.TurnId,
    at: Annotated[str | None, typer.Option(metavar="STEP", help=_AT)] = None,
    model: options.ModelName = None,
    message: Annotated[str | None, typer.Option(help="Another message, or - for standard input.")] = None,
    live: Annotated[bool, typer.Option("--live", help=_LIVE)] = False,
    turn_id: Annotated[str | None, typer.Option(help="The fork's id. Repeating it is the same fork.")] = None,
    user: options.UserId = None,
    tenant: options.TenantId = None,
    by: options.By = None,
    roles: options.Roles = None,
    no_wait: NoWait = False,
    as_json: options.AsJson = False,
) -> None:
    """Run a turn again on the crew's newest version, with its tools' recorded results.

    No tool runs, unless it is read_only or you pass --live. Code that isn't a tool does run, and models are
    charged.
    """

    async def command(client: Client, output: Output) -> int:
        from steadycrew.cli.following import Follower

        handle = await client.fork(
            turn,
            at=at,
            model=model,
            message=None if message is None else message_content(message, None),
            live=live,
            fork_id=turn_id,
            user_id=user,
            tenant_id=tenant,
        )
        if no_wait:
            await print_started(client, output, handle)
            return DONE
        state = await handle.state()
        tools = "Calls with no record are made" if live else "Tools give their recorded results"
        output.note(
            f"Turn {handle.turn_id} forks {turn} from {state.forked_at or 'its start'}, on version"
            f" {state.crew_version}. {tools}; other code runs, and models are charged."
        )
        return await Follower(client, output, by=by, roles=roles or ()).follow(handle)

    with_client(command, as_json)
