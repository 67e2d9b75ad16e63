"""The work behind `steadycrew eval`: throwaway servers, a progress bar and the report."""

from __future__ import annotations

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from steadycrew.cli.execution import DONE, FAILED
from steadycrew.cli.output import Output
from steadycrew.core.errors import UsageError
from steadycrew.core.wire.money import format_usd
from steadycrew.evals.junit import as_junit
from steadycrew.evals.results import CaseResult, Run, as_json
from steadycrew.evals.running import Eval
from steadycrew.worker.local.servers import local_servers


def start_report(junit: Path) -> None:
    """Empty any earlier report, which CI could take for this run's. A bad path shows now, at no cost."""
    if junit.suffix.lower() in (".yaml", ".yml"):
        raise UsageError(f"--junit would overwrite {junit}. Name an XML file.")
    _write(junit, b"")


def _write(junit: Path, document: bytes) -> None:
    try:
        junit.parent.mkdir(parents=True, exist_ok=True)
        junit.write_bytes(document)
    except OSError as error:
        raise UsageError(
            f"--junit: {junit} can't be written: {error.strerror}. Choose another file."
        ) from None


async def run_and_report(run: Eval, crew: str, total: int, junit: Path | None, output: Output) -> int:
    with tempfile.TemporaryDirectory(prefix="steadycrew-eval-") as home:
        async with local_servers(home) as servers:
            began = time.monotonic()
            with _progress_bar(total) as advance:
                results = await run.run(servers, advance)
            seconds = time.monotonic() - began
    if junit:
        _write(junit, as_junit(crew, results, seconds))
    output.document({"crew": crew, "seconds": seconds, **as_json(results)})
    _print(results, seconds, output)
    return DONE if all(one.passed for one in results) else FAILED


@contextlib.contextmanager
def _progress_bar(total: int) -> Iterator[Callable[[Run], None]]:
    console, failures = Console(stderr=True), 0
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("[red]{task.description}"))
    progress = Progress(*columns, console=console, transient=True)
    task = progress.add_task("", total=total)

    def advance(run: Run) -> None:
        nonlocal failures
        failures += bool(run.differences)
        progress.update(task, advance=1, description=f"{failures} failed" if failures else "")

    with progress if console.is_terminal else contextlib.nullcontext():
        yield advance


def _print(results: Sequence[CaseResult], seconds: float, output: Output) -> None:
    failed = [one for one in results if not one.passed]
    for one in failed:
        output.result(f"{one.failure()}\n")
    rows = [
        (
            "pass" if one.passed else "FAIL",
            f"{one.passes}/{len(one.runs)}",
            format_usd(one.cost_usd),
            f"{one.seconds:.1f} s",
            one.name,
        )
        for one in results
    ]
    output.table(("RESULT", "PASSES", "COST", "TIME", "CASE"), rows, "")
    cost = format_usd(sum(one.cost_usd for one in results))
    output.result(
        f"\n{len(results) - len(failed)} passed, {len(failed)} failed, for {cost} in {seconds:.1f} s."
    )
