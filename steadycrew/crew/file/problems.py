"""Collecting everything that is wrong with a crew, so that it is all reported at once."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from steadycrew.core.errors import CrewError

# The keys and list indexes that lead to a value in a YAML file, such as ("agents", "billing", "tools", 0).
Place = tuple[str | int, ...]
_SHOWN = 100


@dataclass
class Problems:
    """The errors and warnings of one file. Each is a message that starts with the file, line and place."""

    file: str
    # The line at which each place was written. The YAML parser fills this in.
    lines: dict[Place, int] = field(default_factory=dict)
    # The errors. A crew's files all share one list, so that their errors are raised together.
    found: list[str] = field(default_factory=list)
    # What is valid, but probably not what its author meant.
    warnings: list[str] = field(default_factory=list)

    def add(self, place: Place, message: str, line: int | None = None) -> None:
        if (problem := self._located(place, message, line)) not in self.found:
            self.found.append(problem)

    def warn(self, place: Place, message: str) -> None:
        if (warning := self._located(place, message)) not in self.warnings:
            self.warnings.append(warning)

    def line_of(self, place: Place) -> int:
        """A place that isn't in the file, such as a missing key, gets the line of its nearest parent."""
        known = (self.lines[place[:size]] for size in range(len(place), 0, -1) if place[:size] in self.lines)
        return next(known, 1)

    def _located(self, place: Place, message: str, line: int | None = None) -> str:
        path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place).lstrip(".")
        return f"{self.file}:{line or self.line_of(place)}: {path + ': ' if path else ''}{message}"

    @contextmanager
    def at(self, *place: str | int) -> Iterator[None]:
        """If the block raises `CrewError`, add that as an error at `place` and carry on after the block."""
        try:
            yield
        except CrewError as error:
            self.add(place, error.message)

    def raise_any(self) -> None:
        if self.found:
            more = [f"…and {len(self.found) - _SHOWN} more."] if len(self.found) > _SHOWN else []
            raise CrewError("\n".join([*self.found[:_SHOWN], *more]), problems=self.found[:_SHOWN])
