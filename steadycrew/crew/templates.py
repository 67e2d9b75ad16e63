"""The two kinds of template in a crew: Jinja, run in its sandbox, and the `{placeholders}` of a prompt."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from jinja2 import StrictUndefined, Template, TemplateError, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from steadycrew.core.base import as_text
from steadycrew.core.errors import CrewError
from steadycrew.core.suggestions import nearest

_PLACEHOLDER = re.compile(r"\{(\w+|slots\.[\w.-]+|steadycrew\.\w+)\}")
# The placeholders that work in every kind of prompt. They have a prefix because prompts that were written
# before them may well have "{date}" as text.
TURN_PLACEHOLDERS = ("steadycrew.date", "steadycrew.weekday", "steadycrew.timezone", "steadycrew.tenant")
# One of those in a Jinja template, unless it is already the inside of "{{...}}".
_IN_TEMPLATE = re.compile(rf"(?<!\{{)\{{({'|'.join(map(re.escape, TURN_PLACEHOLDERS))})\}}")
_ALMOST_PLACEHOLDER = re.compile(r"\{+ *(steadycrew\.\w+) *\}", re.IGNORECASE)


class _Environment(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """`args.items` is the argument called items, not the method of a dict."""
        if isinstance(obj, dict) and attribute in obj:
            return obj[attribute]
        return super().getattr(obj, attribute)


def _as_json_if_structured(value: Any) -> Any:
    """Have `{{ value }}` write a list or a mapping as JSON, and not as Python would print it."""
    return as_text(value) if isinstance(value, dict | list) else value


_JINJA = _Environment(undefined=StrictUndefined, finalize=_as_json_if_structured, keep_trailing_newline=True)
# Jinja's own `tojson` escapes for HTML, which a prompt has no use for.
_JINJA.filters["tojson"] = lambda value, indent=None: json.dumps(value, ensure_ascii=False, indent=indent)


@lru_cache(maxsize=1024)
def _template(source: str) -> Template:
    return _JINJA.from_string(source)


@lru_cache(maxsize=1024)
def _expression(source: str) -> Callable[..., Any]:
    return _JINJA.compile_expression(source, undefined_to_none=False)


def render(source: str, **values: Any) -> str:
    return _template(source).render(**values)


def render_prompt(source: str, turn: Mapping[str, str], **values: Any) -> str:
    """Render a template that may also hold the placeholders whose values are in `turn`.

    Each becomes a variable. Filled in beforehand, a tenant's id would be run as part of the template.
    Filled in afterwards, they would also be looked for in the user's text.
    """
    facts = {name.removeprefix("steadycrew."): value for name, value in turn.items()}
    return render(_IN_TEMPLATE.sub(r"{{ \1 }}", source), steadycrew=facts, **values)


def variables(source: str) -> set[str]:
    return meta.find_undeclared_variables(_JINJA.parse(source))


def check_template(source: str, known: set[str]) -> None:
    try:
        _template(source)
    except (TemplateError, RecursionError) as error:
        raise CrewError(f"this doesn't parse: {error}.") from None
    if unknown := sorted(variables(source) - known):
        raise CrewError(f'there is no variable "{unknown[0]}" here.' + nearest(unknown[0], known))


def check_expression(source: str, known: set[str]) -> None:
    try:
        _expression(source)
    except (TemplateError, RecursionError) as error:
        raise CrewError(f"this is neither always, never nor an expression: {error}.") from None
    check_template(f"{{{{ {source} }}}}", known)


def placeholders(prompt: str) -> set[str]:
    return set(_PLACEHOLDER.findall(prompt))


def placeholder_faults(prompt: str, *, is_template: bool = False) -> Iterator[str]:
    """A warning for each thing in `prompt` that is meant as one of `TURN_PLACEHOLDERS`, and is not quite."""
    for found in _ALMOST_PLACEHOLDER.finditer(prompt):
        name = found[1]
        if name not in TURN_PLACEHOLDERS:
            yield f"there is no placeholder {{{name}}}." + nearest(name, TURN_PLACEHOLDERS)
        elif found[0] != f"{{{name}}}" and not (is_template and found[0].startswith("{{")):
            yield f"write {{{name}}} with one pair of braces and no spaces."


def fill(prompt: str, values: Mapping[str, str]) -> str:
    """Fill in the placeholders. It takes one pass, so a value is never read as one. Other braces are kept."""
    return _PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), prompt)
