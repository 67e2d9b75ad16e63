"""Apply guardrails to an input or an output.

Errors and warnings are stored and shown, so they say what kind of thing was found and never quote it.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from steadycrew.activities.guardrails.sensitive import PII, SECRETS, Finder
from steadycrew.core.errors import GuardrailError
from steadycrew.core.settings.guardrail import Guardrail
from steadycrew.core.wire.plan import Plan
from steadycrew.core.words import find_word

# These judge a whole text, and make no sense for one string inside structured data.
WHOLE_TEXT_RULES = ("required_patterns", "length")


class _Hit(NamedTuple):
    start: int
    end: int
    kind: str


class _Failure(NamedTuple):
    cause: str
    # The text to go on with, if the rule's action is `redact`.
    redacted: str = ""


def guardrails_between(plan: Plan, node: str, side: Literal["input", "output"]) -> list[Guardrail]:
    """Those between the user and the agent: the crew's, its entry's, and the agent's own."""
    agents = [plan.nodes[key].guardrails for key in dict.fromkeys([plan.entry, node]) if key in plan.nodes]
    return [rule for owner in (plan.guardrails, *agents) for rule in getattr(owner, side)]


def apply_guardrails(
    rules: Sequence[Guardrail],
    text: str,
    where: str,
    resolve: Callable[[str], Any],
    *,
    remedy: str = "Change the text, or the guardrail's action.",
) -> tuple[str, list[str]]:
    """Run the rules in order, each on what the last one left. Return the text and any warnings.

    `where` names the text in messages, and `resolve` imports a rule's `check`. A redaction is reported
    as a warning too. A rule that blocks raises `GuardrailError`, whose message ends in `remedy`.
    """
    warnings: list[str] = []
    for rule in rules:
        failure = _run_users_check(rule, text, where, resolve) if rule.check else _run_built_in(rule, text)
        if failure is None:
            continue
        if rule.action == "block":
            raise GuardrailError(
                f"The {rule.type} guardrail blocked {where}: {failure.cause}. {remedy}",
                guardrail=rule.type,
                where=where,
            )
        if rule.action == "redact":
            text = failure.redacted
        verb = "redacted" if rule.action == "redact" else "flagged"
        warnings.append(f"The {rule.type} guardrail {verb} {where}: {failure.cause}.")
    return text, warnings


def _run_built_in(rule: Guardrail, text: str) -> _Failure | None:
    match rule.type:
        case "length":
            if rule.max_chars and len(text) > rule.max_chars:
                cause = f"it has {len(text):,} characters, and max_chars is {rule.max_chars:,}"
                return _Failure(cause, text[: rule.max_chars])
            if rule.min_chars and len(text) < rule.min_chars:
                return _Failure(f"it has {len(text):,} characters, and min_chars is {rule.min_chars:,}")
            return None
        case "required_patterns":
            missing = [f'"{pattern}"' for pattern in rule.patterns if not re.search(pattern, text)]
            return _Failure(f"nothing in it matches {', '.join(missing)}") if missing else None
        case "pii":
            hits = _find({kind: PII[kind] for kind in rule.kinds} or PII, text)
        case "secrets":
            hits = _find(SECRETS, text)
        case "banned_words":
            spans = (span for word in rule.words for span in find_word(word, text, is_banned=True))
            hits = [_Hit(start, end, "banned_word") for start, end in spans]
        case _:
            hits = _matches(rule.patterns, text, "banned_pattern")
    if not hits:
        return None
    return _Failure(f"found {', '.join(sorted({hit.kind for hit in hits}))}", _redact(text, hits))


def _run_users_check(
    rule: Guardrail, text: str, where: str, resolve: Callable[[str], Any]
) -> _Failure | None:
    def broken(cause: str) -> GuardrailError:
        return GuardrailError(f"The guardrail {rule.check} could not check {where}: {cause}.")

    check = resolve(str(rule.check))
    try:
        result = check(text)
    except Exception as error:
        # Only the exception's type is given, since its message may quote the text.
        raise broken(f"it raised {type(error).__name__}. Fix the function") from None
    if inspect.iscoroutine(result):
        result.close()
        raise broken("it is async. Make it a plain function")
    if result is None or result is True:
        return None
    if rule.action == "redact":
        if not isinstance(result, str):
            raise broken(f"it returned {type(result).__name__}. Under redact, return the text to use")
        return None if result == text else _Failure(f"{rule.check} changed it", result)
    if result is False:
        return _Failure(f"it failed {rule.check}")
    if not isinstance(result, str) or not result:
        raise broken("its result is no verdict. Return True or None to pass, and False or a reason to fail")
    # The user's reason may quote the text, so anything sensitive is taken out of it.
    return _Failure(_redact(result, _find({**PII, **SECRETS}, result)).rstrip("."))


def _find(finders: Mapping[str, Finder], text: str) -> list[_Hit]:
    return [_Hit(start, end, kind) for kind, find in finders.items() for start, end in find(text)]


def _matches(patterns: Iterable[str], text: str, kind: str) -> list[_Hit]:
    return [_Hit(*match.span(), kind) for each in patterns for match in re.finditer(each, text) if match[0]]


def _redact(text: str, hits: list[_Hit]) -> str:
    """Replace each hit with a mark. Hits that overlap share one."""
    pieces: list[str] = []
    position = 0
    for start, end, kind in sorted(hits):
        if start >= position:
            pieces += text[position:start], f"[REDACTED:{kind}]"
        position = max(position, end)
    return "".join(pieces) + text[position:]
