"""The command line. The commands are in `commands`, and the other modules do their work.

`--help` has to be quick, and it imports all of `commands`. So those modules, and all that they import, leave
every slow import (asyncio, pydantic, Temporal, Redis, LangChain) to the function that needs it.
"""

from __future__ import annotations

import typer

from steadycrew.cli.commands import (
    approvals,
    costs,
    crews,
    evals,
    forks,
    keys,
    records,
    schedules,
    serving,
    tokens,
    turns,
)

app = typer.Typer(
    name="steadycrew",
    help="Run teams of LLM agents durably on Temporal. Exit codes: 0 done, 1 failed or refused, 2"
    " bad usage or a bad crew, 3 waiting for a person or an event.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for commands in (serving, turns, forks, evals, approvals, schedules, records, costs, crews, tokens, keys):
    app.add_typer(commands.app)


def _show_version(wanted: bool) -> None:
    if wanted:
        from steadycrew import __version__

        print(__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(False, "--version", callback=_show_version, help="Print the version."),
) -> None:
    pass


def main() -> None:
    app()
