"""The votes on an approval that has rules, and what those rules still need."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable
from typing import Any

from steadycrew.core.base import Frozen, Json, changed
from steadycrew.core.wire.data import Need, Vote


class Ballot(Frozen):
    # What the rules that match the call need in all.
    rules: list[Need] = []
    # Those since the last edit.
    votes: list[Vote] = []
    # How many edits there have been.
    revision: int = 0
    # The call that the votes are for. A retry of the turn asks anew, and might ask about another.
    args: Json | None = None
    defaults: Json = {}
    has_new_args: bool = False
    # The result that a voter gave for a call that was cut off.
    value: Any = None
    # How often the ballot has been written. A write that is based on an earlier one is refused.
    writes: int = 0

    def needs(self, requester: str | None) -> list[Need]:
        """What is still missing. A vote counts for every rule that its person fits."""
        missing = [
            changed(
                rule, count=rule.count - sum(fits(rule, one.by, one.roles, requester) for one in self.votes)
            )
            for rule in self.rules
        ]
        return strictest(need for need in missing if need.count > 0)

    def with_rules(self, rules: list[Need]) -> Ballot:
        return changed(self, rules=[*self.rules, *(rule for rule in rules if rule not in self.rules)])


def person(name: str) -> str:
    """Names that differ only in case, spacing or Unicode form are one person's."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def is_requester(name: str, requester: str | None) -> bool:
    return requester is not None and person(name) == person(requester)


def fits(need: Need, name: str, roles: list[str], requester: str | None) -> bool:
    return need.role in (None, *roles) and not (need.not_requester and is_requester(name, requester))


def strictest(needs: Iterable[Need]) -> list[Need]:
    """Without those that are sure to be met once another is."""

    def covers(one: Need, other: Need) -> bool:
        same_people = other.role in (None, one.role) and one.not_requester >= other.not_requester
        return one != other and same_people and one.count >= other.count

    distinct = list(dict.fromkeys(needs))
    return [need for need in distinct if not any(covers(other, need) for other in distinct)]


def why_unmeetable(rules: list[Need], requester: str | None, approvers: list[str]) -> str | None:
    """Why no votes could ever meet these rules, or None."""
    for rule in rules:
        if rule.not_requester and requester is None:
            return (
                "its rule has not_requester, and the turn has no user_id to say who the requester is."
                " Send the turn with one."
            )
        able = {
            person(name) for name in approvers if not (rule.not_requester and is_requester(name, requester))
        }
        if approvers and len(able) < rule.count:
            return (
                f"its rule needs {needs_text([rule])}, and only {len(able)} of its approvers could be"
                " counted. Add approvers, or lower the count."
            )
    return None


def needs_text(needs: list[Need]) -> str:
    """Such as "2 people in finance, not the requester"."""
    return "; and ".join(
        f"{need.count} {'person' if need.count == 1 else 'people'}"
        + (f" in {need.role}" if need.role else "")
        + (", not the requester" if need.not_requester else "")
        for need in needs
    )
