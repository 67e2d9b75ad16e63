"""The outcome of running cases, as text and as JSON. Their turns vanish, so a failure has to say it all."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from steadycrew.cases.reading import CaseInFile
from steadycrew.core.base import Json
from steadycrew.core.display import call_text, inline, one_line, printable
from steadycrew.core.wire.data import TraceStep, Turn

_TEXT_CHARS = 300
_STEPS_SHOWN = 30


@dataclass(frozen=True)
class Run:
    """One run of a case. It passed if it has no differences."""

    turn: Turn
    differences: list[str]
    warnings: list[str]
    seconds: float

    def explanation(self) -> str:
        steps = [line for step in self.turn.steps[-_STEPS_SHOWN:] for line in _step_lines(step)]
        earlier = len(self.turn.steps) - _STEPS_SHOWN
        heading = f"Its steps, after the first {earlier}:" if earlier > 0 else "Its steps:"
        lines = [*self.differences, *(f"Warning: {text}" for text in self.warnings)]
        return printable("\n".join([*lines, *([heading, *steps] if steps else [])]))


@dataclass(frozen=True)
class CaseResult:
    source: CaseInFile
    runs: list[Run]

    @property
    def name(self) -> str:
        return self.source.case.name

    @property
    def passes(self) -> int:
        return sum(not run.differences for run in self.runs)

    @property
    def passed(self) -> bool:
        return self.passes == len(self.runs)

    @property
    def cost_usd(self) -> float:
        return sum(run.turn.usage.cost_usd for run in self.runs)

    @property
    def seconds(self) -> float:
        return sum(run.seconds for run in self.runs)

    def failure(self) -> str:
        """Runs that failed alike are shown once."""
        alike: dict[tuple[str, ...], list[Run]] = {}
        for run in self.runs:
            if run.differences:
                alike.setdefault(tuple(run.differences), []).append(run)
        lines = [f"{self.source.file}:{self.source.line}: {inline(self.name)}"]
        for runs in alike.values():
            if len(self.runs) > 1:
                lines.append(f"  In {len(runs)} of {len(self.runs)} runs:")
            lines.append(textwrap.indent(runs[0].explanation(), "    " if len(self.runs) > 1 else "  "))
        return "\n".join(lines)


def _step_lines(step: TraceStep) -> Iterator[str]:
    calls = ", ".join(call_text(call.name, call.args, _TEXT_CHARS) for call in step.tool_calls)
    start = f"  {step.index + 1}. {step.agent or step.node}"
    if step.kind == "model":
        yield f"{start} asks for {calls}" if calls else f"{start} says: {one_line(step.thought, _TEXT_CHARS)}"
    elif step.kind == "tool":
        given = "".join(one_line(result.text, _TEXT_CHARS) for result in step.tool_results)
        yield f"{start} gets from {calls}: {'(withheld)' if step.origin == 'withheld' else given}"
    else:
        yield f"{start} runs code ({step.node})" if step.kind == "graph" else f"{start} loads knowledge"


def as_json(results: Sequence[CaseResult]) -> Json:
    return {
        "passed": sum(one.passed for one in results),
        "failed": sum(not one.passed for one in results),
        "cost_usd": sum(one.cost_usd for one in results),
        "cases": [
            {
                "name": one.name,
                "file": one.source.file,
                "line": one.source.line,
                "passed": one.passed,
                "runs": [
                    {
                        "passed": not run.differences,
                        "differences": run.differences,
                        "warnings": run.warnings,
                        "seconds": run.seconds,
                        "turn": run.turn.model_dump(mode="json"),
                    }
                    for run in one.runs
                ],
            }
            for one in results
        ],
    }
