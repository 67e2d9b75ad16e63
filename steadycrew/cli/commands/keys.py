"""The commands on the keys of encryption: `keys new`, `rotate` and `forget`."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Annotated

import typer

from steadycrew.cli import options
from steadycrew.cli.execution import DONE, FAILED, execute, with_client

if TYPE_CHECKING:
    from steadycrew.cli.output import Output
    from steadycrew.client.client import Client

app = typer.Typer()
actions = typer.Typer(help="Make and rotate the keys that encrypt stored data.", no_args_is_help=True)
app.add_typer(actions, name="keys")

_PROGRESS_SECONDS = 5


@actions.command()
def new(as_json: options.AsJson = False) -> None:
    """Print a new key for STEADYCREW_KEYS. It is stored nowhere."""

    async def command(output: Output) -> None:
        from steadycrew.core.keyring import Keyring, new_key

        key = new_key()
        output.document({"key": key, "id": Keyring([key]).current})
        output.result(key)
        output.note("Keep it with your other secrets. Without it, nobody can read what it has encrypted.")

    execute(command, as_json)


@actions.command()
def rotate(as_json: options.AsJson = False) -> None:
    """Rewrite Redis under the first key, while workers run. If it is cut off, run it again."""

    async def command(client: Client, output: Output) -> int:
        noted_at = time.monotonic()

        def note_progress(count: int) -> None:
            nonlocal noted_at
            if time.monotonic() - noted_at > _PROGRESS_SECONDS:
                noted_at = time.monotonic()
                output.note(f"Values rewritten so far: {count:,}")

        done = await client.rotate_keys(on_progress=note_progress)
        output.document(done)
        state = "in clear" if done.key == "clear" else f"under the key {done.key}"
        output.result(f"Redis's data is {state}. Values rewritten: {done.rewritten:,}.")
        if done.retired:
            output.note(
                f"Redis no longer needs {', '.join(done.retired)}. Keep an old key for as long as a history"
                " or a schedule in Temporal, or a backup, was written with it. `steadycrew doctor` names"
                " the open turns and the schedules."
            )
        if done.unreadable:
            places = "\n  ".join(done.unreadable[:20])
            output.note(f"Left as they are, since they are damaged or their key is lost:\n  {places}", "red")
        return FAILED if done.unreadable else DONE

    with_client(command, as_json)


@actions.command()
def forget(
    key_id: Annotated[str, typer.Argument(metavar="ID", help="The id that `steadycrew doctor` names.")],
    as_json: options.AsJson = False,
) -> None:
    """Go on without a key that is lost. What it encrypted stays unreadable."""

    async def command(client: Client, output: Output) -> None:
        await client.forget_key(key_id)
        output.document({"forgotten": key_id})
        output.result(f"Processes no longer need the key {key_id}. Delete the sessions that it encrypted.")

    with_client(command, as_json)
