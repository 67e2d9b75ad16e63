"""A file while it is being translated, with the means to keep each value's line as the value moves."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from steadycrew.core.base import Json
from steadycrew.crew.file.problems import Place, Problems
from steadycrew.crew.file.validation import Model, validated


@dataclass(frozen=True)
class Member:
    """An agent or a team, as it is written."""

    name: str
    place: Place
    data: Json


class Translation:
    def __init__(self, data: Json, problems: Problems) -> None:
        self.data = data
        self.problems = problems
        # Whether the file has shown, by anything in it, that it was written for AgentPool.
        self.is_agentpool = False

    @property
    def agents(self) -> list[Member]:
        return list(self._members("agents"))

    @property
    def teams(self) -> list[Member]:
        return list(self._members("teams"))

    def _members(self, section: str) -> Iterator[Member]:
        written = self.data.get(section)
        if isinstance(written, dict):
            for name, data in written.items():
                # An agent may be written as its name alone.
                if data is None and section == "agents":
                    written[name] = {}
                if isinstance(written[name], dict):
                    yield Member(name, (section, name), written[name])
        for place, data in items(written, (section,)):
            if isinstance(data, dict) and isinstance(data.get("name"), str):
                yield Member(data["name"], place, data)

    def take(self, mapping: Json, key: str) -> Any:
        """Remove one of AgentPool's keys, and return its value or None."""
        self.is_agentpool |= key in mapping
        return mapping.pop(key, None)

    def take_list(self, member: Member, key: str) -> list[tuple[Place, Any]]:
        value, place = self.take(member.data, key), (*member.place, key)
        if value and not isinstance(value, list):
            self.problems.add(place, f"this must be a list, not {value!r:.80}.")
        return items(value, place)

    def read(self, model: type[Model], data: Any, place: Place) -> Model | None:
        """Check one of AgentPool's mappings."""
        self.is_agentpool = True
        return validated(model, data, self.problems, at=place)

    def lacks(self, place: Place, feature: str, remedy: str) -> None:
        self.is_agentpool = True
        self.problems.add(place, f"this feature is not offered: {feature}. {remedy}")

    def section(self, *keys: str) -> Json:
        """The mapping at `keys`, made if need be. If something else is there, the usual checks report it."""
        found = self.data
        for key in keys:
            inner = found.setdefault(key, {})
            found = inner if isinstance(inner, dict) else {}
        return found

    def add_rule(self, agent: str, tool: str, rule: Json, origin: Place) -> None:
        """Add to the agent's policy. What the file's own `policy` says of the same tool stands."""
        keys = ("policy", "agents", agent, "tools", tool)
        written = self.section(*keys)
        written |= rule | written
        self.problems.lines.setdefault(keys, self.problems.line_of(origin))

    def copy_lines(self, origin: Place, place: Place) -> None:
        lines, depth = self.problems.lines, len(origin)
        lines |= {(*place, *known[depth:]): line for known, line in lines.items() if known[:depth] == origin}

    def set_list(self, member: Member, key: str, entries: list[tuple[Place, Any]]) -> None:
        """Give `member` a new list. Each entry comes with the place at which it was written."""
        place, lines = (*member.place, key), [self.problems.line_of(origin) for origin, _ in entries]
        for index, (origin, _) in enumerate(entries):
            if origin != (*place, index):
                stale = [known for known in self.problems.lines if known[: len(place) + 1] == (*place, index)]
                for known in stale:
                    del self.problems.lines[known]
                self.problems.lines[*place, index] = lines[index]
        member.data[key] = [entry for _, entry in entries]


def items(value: Any, place: Place) -> list[tuple[Place, Any]]:
    """The items of a list, each with its place. Anything other than a list has none."""
    return [((*place, index), item) for index, item in enumerate(value)] if isinstance(value, list) else []
