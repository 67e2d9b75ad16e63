"""The commands that run things: `run`, `up` and `worker`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from steadycrew.cli import options as o
from steadycrew.cli.harness import execute

app = typer.Typer()


@app.command()
def run(
    crew: o.CrewPath,
    message: o.Text = None,
    scripted: o.Scripted = False,
    model: o.ModelName = None,
    base_url: o.BaseUrl = None,
    session: o.SessionId = None,
    user: o.UserId = None,
    tenant: o.TenantId = None,
    turn_id: o.OwnTurnId = None,
    inputs: o.Inputs = None,
    context: o.Contexts = None,
    attach: o.Attachments = None,
    max_steps: o.MaxSteps = None,
    approve: o.Approve = False,
    by: o.By = None,
    output_file: o.OutputFile = None,
    lifespan: o.Lifespan = None,
    as_json: o.AsJson = False,
) -> None:
    """Run a turn in this one process, with servers and a worker.

    With no message it is a chat, or with --turn-id it takes that turn up again.
    """
    from steadycrew.cli.running import CrewOptions, Run

    options = CrewOptions(scripted, model, base_url, lifespan)
    request = {
        "session_id": session,
        "user_id": user,
        "tenant_id": tenant,
        "turn_id": turn_id,
        "max_steps": max_steps,
    }
    execute(
        Run(crew, options, message, attach, inputs, context, request, approve, by, output_file).start, as_json
    )


@app.command()
def up(as_json: o.AsJson = False) -> None:
    """Run local Temporal, its UI and Redis in the foreground."""
    from steadycrew.cli.running import serve_servers

    execute(serve_servers, as_json)


@app.command()
def worker(
    crews: Annotated[list[Path], typer.Argument(metavar="CREW...", help="The crews' folders or YAML files.")],
    scripted: o.Scripted = False,
    model: o.ModelName = None,
    base_url: o.BaseUrl = None,
    lifespan: o.Lifespan = None,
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
    as_json: o.AsJson = False,
) -> None:
    """Serve crews until stopped. SIGTERM drains it."""
    from functools import partial

    from steadycrew.cli.running import CrewOptions, serve_crews

    settings = {
        "health": health,
        "metrics": metrics,
        "redact_pii": redact_pii,
        "max_concurrent_steps": max_concurrent_steps,
        "max_cached_turns": max_cached_turns,
        "drain_seconds": drain_seconds,
    }
    execute(
        partial(serve_crews, crews, CrewOptions(scripted, model, base_url, lifespan), settings),
        as_json,
        log_level="INFO",
    )
