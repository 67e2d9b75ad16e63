"""Collecting everything that is wrong with a crew, so that it is all reported at once."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from steadycrew.core.errors import CrewError

Place = tuple[str | int, ...]
_SHOWN = 100


@dataclass
class Problems:
    """The problems of one file. `found` may be shared with those of other files.

    `warnings` are about what is valid, and probably not what its author meant.
    """

    file: str
    lines: dict[Place, int] = field(default_factory=dict)
    found: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def add(self, place: Place, message: str, line: int | None = None) -> None:
        if (problem := self._located(place, message, line)) not in self.found:
            self.found.append(problem)

    def warn(self, place: Place, message: str) -> None:
        if (warning := self._located(place, message)) not in self.warnings:
            self.warnings.append(warning)

    def _located(self, place: Place, message: str, line: int | None = None) -> str:
        known = (self.lines[place[:size]] for size in range(len(place), 0, -1) if place[:size] in self.lines)
        path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place).lstrip(".")
        return f"{self.file}:{line or next(known, 1)}: {path + ': ' if path else ''}{message}"

    @contextmanager
    def at(self, *place: str | int) -> Iterator[None]:
        """Note a `CrewError` at `place`, and go on."""
        try:
            yield
        except CrewError as error:
            self.add(place, error.message)

    def raise_any(self) -> None:
        if self.found:
            more = [f"…and {len(self.found) - _SHOWN} more."] if len(self.found) > _SHOWN else []
            raise CrewError("\n".join([*self.found[:_SHOWN], *more]), problems=self.found[:_SHOWN])
