"""The commands on crew files: `validate`, `draw`, `schema` and `init`. They need no key and no server."""

from __future__ import annotations

import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from steadycrew.cli import options
from steadycrew.cli.execution import execute
from steadycrew.core.errors import CrewError, UsageError

if TYPE_CHECKING:
    from steadycrew.cli.output import Output
    from steadycrew.crew.crew import Crew

app = typer.Typer()

_PACKAGE = Path(__file__).parents[2]
STARTER_FILES = (
    "crew.yaml",
    "script.yaml",
    "cases.yaml",
    "tools.py",
    "shop.py",
    "agents.py",
    "graphs.py",
    "prompts/billing.md",
)


def _starter_folder() -> Path:
    """The crew that `init` copies. A wheel has it inside the package, and a checkout under configs."""
    packaged = _PACKAGE / "starter"
    return packaged if packaged.is_dir() else _PACKAGE.parent / "configs" / "support"


def _load_without_keys(path: Path, *, scripted: bool = False) -> Crew:
    from steadycrew.crew.loader import load_crew

    # A graph's module may create a provider's client as it is imported, which fails if no key is set.
    for variable in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        os.environ.setdefault(variable, "unused")
    return load_crew(path, scripted=scripted)


@app.command()
def validate(
    crew: options.CrewPath,
    scripted: options.Scripted = False,
    strict: Annotated[bool, typer.Option("--strict", help="Treat warnings as errors.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Check a crew, and list every problem and warning with its file and line."""

    async def command(output: Output) -> None:
        loaded = _load_without_keys(crew, scripted=scripted)
        if not scripted and (loaded.folder / "script.yaml").exists():
            _load_without_keys(crew, scripted=True)  # This checks the script too.
        if strict and loaded.warnings:
            raise CrewError("\n".join(loaded.warnings), problems=loaded.warnings)
        output.document({"valid": True, **loaded.describe(), "warnings": loaded.warnings})
        output.result(
            f"{loaded.name} is valid: version {loaded.version}, with {', '.join(loaded.plan.nodes)}."
        )
        for problem in loaded.unbound:
            output.result(f"Unbound: {problem}")
        for warning in loaded.warnings:
            output.result(f"Warning: {warning}")

    execute(command, as_json)


@app.command()
def draw(crew: options.CrewPath, as_json: options.AsJson = False) -> None:
    """Print a crew as a Mermaid flowchart."""

    async def command(output: Output) -> None:
        chart = _load_without_keys(crew).draw()
        output.document({"mermaid": chart})
        output.result(chart)

    execute(command, as_json)


@app.command()
def schema(
    cases: Annotated[bool, typer.Option("--cases", help="Print that of a file of cases instead.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Print the JSON Schema of a crew file, for your editor."""

    async def command(output: Output) -> None:
        import json

        from steadycrew.cases.format import json_schema as schema_of_cases
        from steadycrew.crew.file.schema import json_schema

        document = schema_of_cases() if cases else json_schema()
        output.document(document)
        output.result(json.dumps(document, indent=2))

    execute(command, as_json)


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A folder for the new crew.")],
    as_json: options.AsJson = False,
) -> None:
    """Make a crew that runs: a support desk with refunds."""

    async def command(output: Output) -> None:
        starter = _starter_folder()
        if taken := [name for name in (*STARTER_FILES, "config.yaml") if os.path.lexists(folder / name)]:
            raise UsageError(
                f"{folder} already has {taken[0]}, and nothing was written. Choose another folder."
            )
        try:
            for name in STARTER_FILES:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes((starter / name).read_bytes())
        except OSError as error:
            raise UsageError(f"{folder} can't be written: {error.strerror}. Choose another folder.") from None
        output.document({"folder": str(folder), "files": STARTER_FILES})
        output.result(
            f'Made a crew in {folder}. Try it:\n  steadycrew run {shlex.quote(str(folder))} "Refund order'
            ' 1042" --scripted'
        )

    execute(command, as_json)
