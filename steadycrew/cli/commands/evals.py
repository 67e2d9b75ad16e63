"""The commands `record` and `eval`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from steadycrew.cli import options
from steadycrew.cli.execution import execute, with_client
from steadycrew.core.limits import CASE_SECONDS

if TYPE_CHECKING:
    from steadycrew.cli.output import Output
    from steadycrew.client.client import Client

app = typer.Typer()

_ONLY = "Run only the cases that have this in their name. Repeat it for several."


@app.command()
def record(
    turn: options.TurnId,
    name: Annotated[str | None, typer.Option(help="The case's name. By default, its message.")] = None,
    user: options.UserId = None,
    tenant: options.TenantId = None,
    as_json: options.AsJson = False,
) -> None:
    """Print a turn as a case for `eval`. Append it to a file with >>."""

    async def command(client: Client, output: Output) -> None:
        case = await client.record(turn, name=name, user_id=user, tenant_id=tenant)
        output.document({"yaml": case})
        # The line break keeps the case apart from a file's last line, if an editor left that one open.
        output.file(f"\n{case}")

    with_client(command, as_json)


@app.command("eval")
def evaluate(
    crew: options.CrewPath,
    cases: Annotated[
        Path, typer.Argument(metavar="CASES", help="A YAML file of cases, or a folder of them.")
    ],
    scripted: options.Scripted = False,
    model: options.ModelName = None,
    base_url: options.BaseUrl = None,
    lifespan: options.Lifespan = None,
    only: Annotated[list[str] | None, typer.Option("--case", "-k", metavar="TEXT", help=_ONLY)] = None,
    repeat: Annotated[int, typer.Option(min=1, help="Run each case this often. Every run must pass.")] = 1,
    jobs: Annotated[int, typer.Option("--jobs", "-j", min=1, help="How many to run side by side.")] = 4,
    timeout: Annotated[float, typer.Option(min=0.001, help="Seconds for one run of a case.")] = CASE_SECONDS,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Write JUnit XML to this file.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Run cases against a crew, on throwaway servers. Exits with 1 if any fails.

    No tool runs, unless it is read_only. Code that isn't a tool does run, and models are charged.
    """

    async def command(output: Output) -> int:
        from steadycrew.cases.reading import chosen, read_cases
        from steadycrew.cli.evaluating import run_and_report, start_report
        from steadycrew.cli.running import CrewOptions
        from steadycrew.evals.running import Eval

        if junit:
            start_report(junit)
        wanted = chosen(read_cases(cases), only or ())
        given = CrewOptions(scripted, model, base_url, lifespan)
        loaded = given.load(crew)
        run = Eval(
            loaded, wanted, repeat=repeat, jobs=jobs, timeout=timeout, lifespan=given.lifespan_of(loaded)
        )
        return await run_and_report(run, loaded.name, len(wanted) * repeat, junit, output)

    execute(command, as_json)
