"""The arguments and options that several commands share."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer


def _not_blank(name: str | None) -> str | None:
    if name is not None and not name.strip():
        raise typer.BadParameter("it is blank. Give a name, or leave it out.")
    return name


CrewPath = Annotated[
    Path,
    typer.Argument(metavar="CREW", help="The crew's folder or YAML file, or a LangGraph project's folder."),
]
CrewName = Annotated[str, typer.Argument(metavar="NAME", help="The name of a crew that a worker serves.")]
TurnId = Annotated[str, typer.Argument(metavar="TURN", help="A turn's id.")]
Text = Annotated[
    str | None, typer.Argument(metavar="[MESSAGE]", help="The message, or - for standard input.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document, and nothing else.")]
Scripted = Annotated[
    bool, typer.Option("--scripted", help="Take the model's replies from the crew's script.yaml.")
]
ModelName = Annotated[
    str | None, typer.Option("--model", help="Use this model, as provider:name, for every agent.")
]
BaseUrl = Annotated[str | None, typer.Option("--base-url", help="Send model calls to this address.")]
Lifespan = Annotated[
    str | None, typer.Option(help="module:name of an async context manager that yields resources.")
]
Reload = Annotated[
    bool, typer.Option("--reload", help="Load the crew again when its files are edited. For development.")
]
SessionId = Annotated[str | None, typer.Option("--session", help="The session's id.")]
UserId = Annotated[str | None, typer.Option("--user", help="The user's id.")]
TenantId = Annotated[str | None, typer.Option("--tenant", help="The tenant's id.")]
OwnTurnId = Annotated[
    str | None, typer.Option("--turn-id", help="The turn's id. Sending it again is the same turn.")
]
Inputs = Annotated[
    list[str] | None,
    typer.Option("--input", metavar="KEY=VALUE", help="For a pipeline or a graph. A value may be JSON."),
]
Contexts = Annotated[
    list[str] | None,
    typer.Option("--context", metavar="KEY=VALUE", help="For tools, policy and a graph's settings."),
]
Graph = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Which graph of a LangGraph project to run.", callback=_not_blank),
]
Attachments = Annotated[
    list[Path] | None, typer.Option("--attach", metavar="FILE", help="Send a file with the message.")
]
Files = Annotated[
    list[Path] | None,
    typer.Option(
        "--file", metavar="FILE", help="Store a file for tools to read. The model gets only its name."
    ),
]
MaxSteps = Annotated[int | None, typer.Option(help="Lower the crew's step limit for this turn.")]
Approve = Annotated[
    bool,
    typer.Option(
        "--approve", help="Grant each approval, on the record. Questions, rules and cut-off calls still ask."
    ),
]
By = Annotated[
    str | None, typer.Option(help="Who decides. By default, your login name.", callback=_not_blank)
]
Roles = Annotated[
    list[str] | None,
    typer.Option("--role", metavar="ROLE", help="A role of the one who decides. Repeat it for several."),
]
OutputFile = Annotated[
    Path | None, typer.Option("--output", metavar="FILE", help="Save the turn's output to a file too.")
]
CrewFilter = Annotated[str | None, typer.Option("--crew", help="Only this crew.")]
Since = Annotated[str | None, typer.Option(help="A time, as 2030-01-31T09:00, or an age, as 15m, 2h or 7d.")]
Until = Annotated[str | None, typer.Option(help="A time or an age, as for --since.")]
Limit = Annotated[int, typer.Option(min=1, help="How many to list.")]
Cursor = Annotated[str | None, typer.Option(help="Go on from the cursor of the page before.")]
