"""The conditions that an edge of a pipeline can carry, as they are written."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import Field

from steadycrew.core.settings.sections import Count, Seconds, Setting, Usd


class _Named(Setting):
    name: str | None = None


class Match(_Named):
    type: Literal["match"]
    field: str
    value: Any


class WordMatch(_Named):
    type: Literal["word_match"]
    words: Annotated[list[str], Field(min_length=1)]
    case_sensitive: bool = False
    mode: Literal["any", "all"] = "any"


class MessageCount(_Named):
    type: Literal["message_count"]
    max_messages: Count
    count_mode: Literal["total", "per_agent"] = "total"


class Age(_Named):
    type: Literal["time"]
    duration: Seconds


class TokenThreshold(_Named):
    type: Literal["token_threshold"]
    max_tokens: Count
    count_type: Literal["total", "prompt", "completion"] = "total"


class Cost(_Named):
    type: Literal["cost", "cost_limit"]
    max_cost: Usd


class Predicate(_Named):
    type: Literal["callable"]
    predicate: str


class Template(_Named):
    type: Literal["jinja2"]
    template: str


class Group(_Named):
    type: Literal["and", "or"]
    conditions: Annotated[list[Condition], Field(min_length=1)]


Condition = Annotated[
    Match | WordMatch | MessageCount | Age | TokenThreshold | Cost | Predicate | Template | Group,
    Field(discriminator="type"),
]
Group.model_rebuild()


def leaves(condition: Condition | None) -> list[Condition]:
    """The single conditions that `condition` is made of, with every `and` and `or` opened up."""
    if isinstance(condition, Group):
        return [leaf for member in condition.conditions for leaf in leaves(member)]
    return [condition] if condition else []
