"""One guardrail, as it is written in YAML."""

from __future__ import annotations

import re
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

PiiKind = Literal["email", "phone", "credit_card", "ssn", "iban", "ip_address"]

# The fields that each type of guardrail takes.
_FIELDS: dict[str, tuple[str, ...]] = {
    "pii": ("kinds",),
    "secrets": (),
    "banned_words": ("words",),
    "banned_patterns": ("patterns",),
    "required_patterns": ("patterns",),
    "length": ("max_chars", "min_chars"),
    "callable": ("check",),
}


class Guardrail(BaseModel):
    """A check on text, and what to do when the text fails it."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    type: Literal[
        "pii", "secrets", "banned_words", "banned_patterns", "required_patterns", "length", "callable"
    ]
    action: Literal["block", "redact", "warn"] = "block"
    kinds: tuple[PiiKind, ...] = Field((), description="For pii: what to look for. Default: every kind.")
    words: tuple[str, ...] = Field((), description="For banned_words: whole words or phrases, in any case.")
    patterns: tuple[str, ...] = Field((), description="Python regular expressions.")
    max_chars: int | None = Field(None, ge=1, description="For length. `redact` cuts the text to this.")
    min_chars: int | None = Field(None, ge=1, description="For length.")
    check: str | None = Field(
        None,
        description="For callable: `module:attr` of a function of the text. It returns True or None to "
        "pass, and False or a reason to fail. Under `redact` it returns the text to use.",
    )

    @field_validator("words")
    @classmethod
    def _no_blank_words(cls, words: tuple[str, ...]) -> tuple[str, ...]:
        if not all(word.strip() for word in words):
            raise ValueError("a banned word is blank; remove it")
        return words

    @field_validator("patterns")
    @classmethod
    def _patterns_compile(cls, patterns: tuple[str, ...]) -> tuple[str, ...]:
        for pattern in patterns:
            if not pattern:
                raise ValueError("a pattern is empty; remove it")
            try:
                re.compile(pattern)
            except (re.error, OverflowError) as error:
                raise ValueError(f'"{pattern}" is not a valid regular expression: {error}') from None
        return patterns

    @field_validator("check")
    @classmethod
    def _check_is_a_path(cls, check: str | None) -> str | None:
        if check is not None and not re.fullmatch(r"[\w.]+[:.][\w.]+", check):
            raise ValueError(f'"{check}" is not an import path; write it as module:function')
        return check

    @model_validator(mode="after")
    def _fields_suit_the_type(self) -> Self:
        own = _FIELDS[self.type]
        given = {name for names in _FIELDS.values() for name in names if getattr(self, name)}
        if stray := sorted(given - set(own)):
            takes = " and ".join(own) or "no other field"
            raise ValueError(f"a {self.type} guardrail has no {' or '.join(stray)}; it takes {takes}")
        if not given and self.type not in ("pii", "secrets"):
            raise ValueError(f"a {self.type} guardrail needs {' or '.join(own)}")
        if self.min_chars and self.max_chars and self.min_chars > self.max_chars:
            raise ValueError("min_chars is above max_chars, so no text could pass")
        if self.action == "redact" and (self.type == "required_patterns" or self.min_chars):
            raise ValueError("redact can't supply text that is missing; use action block or warn")
        return self
