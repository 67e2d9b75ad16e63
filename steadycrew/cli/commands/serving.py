"""The commands that run things: `run`, `serve`, `up` and `worker`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from steadycrew.cli import options
from steadycrew.cli.execution import execute
from steadycrew.core.limits import REQUESTS_PER_MINUTE

app = typer.Typer()


@app.command()
def run(
    crew: options.CrewPath,
    message: options.Text = None,
    scripted: options.Scripted = False,
    model: options.ModelName = None,
    base_url: options.BaseUrl = None,
    session: options.SessionId = None,
    user: options.UserId = None,
    tenant: options.TenantId = None,
    turn_id: options.OwnTurnId = None,
    inputs: options.Inputs = None,
    context: options.Contexts = None,
    graph: options.Graph = None,
    attach: options.Attachments = None,
    files: options.Files = None,
    max_steps: options.MaxSteps = None,
    approve: options.Approve = False,
    by: options.By = None,
    roles: options.Roles = None,
    output_file: options.OutputFile = None,
    lifespan: options.Lifespan = None,
    reload: options.Reload = False,
    as_json: options.AsJson = False,
) -> None:
    """Run a turn in this one process, with servers and a worker.

    With no message it is a chat, or with --turn-id it takes that turn up again.
    """
    from steadycrew.cli.run_command import RunCommand
    from steadycrew.cli.running import CrewOptions

    command = RunCommand(
        path=crew,
        crew_options=CrewOptions(scripted, model, base_url, lifespan, reload),
        message=message,
        attachments=attach,
        files=files,
        inputs=inputs,
        context=context,
        graph=graph,
        session_id=session,
        user_id=user,
        tenant_id=tenant,
        turn_id=turn_id,
        max_steps=max_steps,
        approve=approve,
        by=by,
        roles=roles,
        save_to=output_file,
    )
    execute(command.run, as_json)


@app.command()
def serve(
    crews: Annotated[
        list[Path] | None, typer.Argument(metavar="[CREW...]", help="Be these crews' worker too.")
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port, or 0 for any that is free.")] = 8700,
    rate_limit: Annotated[
        int, typer.Option(min=0, help="The requests that one caller may make in a minute, or 0 for any.")
    ] = REQUESTS_PER_MINUTE,
    scripted: options.Scripted = False,
    model: options.ModelName = None,
    base_url: options.BaseUrl = None,
    lifespan: options.Lifespan = None,
    reload: options.Reload = False,
    as_json: options.AsJson = False,
) -> None:
    """Serve the console and the HTTP API. On loopback, this prints a link that signs you in."""
    from functools import partial

    from steadycrew.cli import serve_command
    from steadycrew.cli.running import CrewOptions

    crew_options = CrewOptions(scripted, model, base_url, lifespan, reload)
    command = partial(serve_command.serve, crews or [], crew_options, host, port, rate_limit)
    execute(command, as_json, log_level="WARNING")


@app.command()
def up(as_json: options.AsJson = False) -> None:
    """Run local Temporal, its UI and Redis in the foreground."""
    from steadycrew.cli.running import serve_servers

    execute(serve_servers, as_json)


@app.command()
def worker(
    crews: Annotated[
        list[Path], typer.Argument(metavar="CREW...", help="The crews' or projects' folders or files.")
    ],
    scripted: options.Scripted = False,
    model: options.ModelName = None,
    base_url: options.BaseUrl = None,
    lifespan: options.Lifespan = None,
    reload: options.Reload = False,
    health: Annotated[
        str | None, typer.Option(metavar="[HOST:]PORT", help="Answer GET /healthz here.")
    ] = None,
    metrics: Annotated[
        str | None, typer.Option(metavar="[HOST:]PORT", help="Serve Prometheus metrics here.")
    ] = None,
    redact_pii: Annotated[
        bool, typer.Option("--redact-pii", help="Hash session and user ids in logs.")
    ] = False,
    max_concurrent_steps: Annotated[int, typer.Option(help="The most steps of one crew at a time.")] = 200,
    max_cached_turns: Annotated[int, typer.Option(help="How many turns of one crew stay in memory.")] = 1000,
    drain_seconds: Annotated[
        float, typer.Option(help="How long running steps get to finish after SIGTERM.")
    ] = 20.0,
    as_json: options.AsJson = False,
) -> None:
    """Serve crews until stopped. SIGTERM drains it."""
    from functools import partial

    from steadycrew.cli.running import CrewOptions, WorkerSettings, serve_crews

    crew_options = CrewOptions(scripted, model, base_url, lifespan, reload)
    settings = WorkerSettings(
        health=health,
        metrics=metrics,
        redact_pii=redact_pii,
        max_concurrent_steps=max_concurrent_steps,
        max_cached_turns=max_cached_turns,
        drain_seconds=drain_seconds,
    )
    execute(partial(serve_crews, crews, crew_options, settings), as_json, log_level="INFO")
