"""Jinja's filters and tests, made to follow the rules by which a gate compares values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

from jinja2 import Environment, StrictUndefined, pass_environment
from jinja2.filters import make_attrgetter, make_multi_attrgetter

from steadycrew.crew.gates.comparisons import calculate, compare, number, order, spelt_number
from steadycrew.crew.gates.values import WRITTEN_AS_TEXT, NoHonestAnswer, json_text, with_json_text

Function = Callable[..., Any]

# For each operator of `compare`, the names of the Jinja tests that mean it.
_COMPARING_TESTS = {
    "eq": ("eq", "equalto", "=="),
    "ne": ("ne", "!="),
    "gt": ("gt", "greaterthan", ">"),
    "gteq": ("ge", ">="),
    "lt": ("lt", "lessthan", "<"),
    "lteq": ("le", "<="),
    "in": ("in",),
}
# These filters pass a collection's items on, so the items must keep their types. Most other filters work on
# text, and are given dates and decimals as their JSON text.
_ITEM_FILTERS = frozenset(
    {"batch", "count", "dictsort", "first", "groupby", "items", "last", "length", "list", "map", "random"}
    | {"reject", "rejectattr", "reverse", "select", "selectattr", "slice", "unique"}
)


def install(jinja: Environment) -> None:
    """Replace the environment's filters and tests with ones that follow the gate's rules."""
    filters: dict[str, Any] = jinja.filters
    tests: dict[str, Any] = jinja.tests
    for name in filters.keys() - {"default", "d", "attr", "abs", "round", "int", "float"}:
        filters[name] = _converting(json_text if name in _ITEM_FILTERS else with_json_text, filters[name])
    filters.update({name: _converting(number, filters[name]) for name in ("abs", "round")})
    filters.update({name: _never_zero_by_default(filters[name]) for name in ("int", "float")})
    filters.update(max=_extreme(max), min=_extreme(min), sort=_sort, sum=_sum, dictsort=_dictsort)
    for operator, names in _COMPARING_TESTS.items():
        tests.update(dict.fromkeys(names, functools.partial(_test, operator)))
    tests.update({name: _converting(number, tests[name]) for name in ("odd", "even")})
    tests.update(
        {name: _not_for_typed_text(name, tests[name]) for name in ("string", "sequence", "iterable")}
    )
    tests["divisibleby"] = lambda value, num: calculate(number(value), "%", number(num)) == 0


def _test(operator: str, value: Any, other: Any) -> bool:
    return compare(value, operator, other)


def _converting(convert: Function, function: Function) -> Function:
    """`function`, with `convert` applied to the value that it works on."""
    # Jinja passes some filters its environment or context first, and marks those with this attribute.
    position = 1 if hasattr(function, "jinja_pass_arg") else 0

    @functools.wraps(function)
    def converting(*args: Any, **options: Any) -> Any:
        return function(*args[:position], convert(args[position]), *args[position + 1 :], **options)

    return converting


def _never_zero_by_default(function: Function) -> Function:
    """Make `int` or `float` raise for text such as "25,000". Jinja's give 0, which is under any limit."""

    def convert(value: Any, *args: Any, **options: Any) -> Any:
        is_number = spelt_number(value) is not None if isinstance(value, str) else value is not None
        has_base = "base" in options or len(args) > 1
        # Jinja's own behaviour is right if the gate gives a base, or a default for what is no number.
        if has_base or ((args or options) and not is_number):
            return function(value, *args, **options)
        return function(number(value), StrictUndefined("this number can't be converted"))

    return convert


def _not_for_typed_text(name: str, test: Function) -> Function:
    """Make a test such as `is string` raise for a date or a decimal, which was sent as text but is none."""

    def checked(value: Any) -> Any:
        if isinstance(value, WRITTEN_AS_TEXT):
            raise NoHonestAnswer(f"a {type(value).__name__} is a {name} to the model, and not to the tool")
        return test(value)

    return checked


def _sort_key(read: Function, case_sensitive: bool) -> Function:
    def folded(value: Any) -> Any:
        if isinstance(value, list):
            return [folded(item) for item in value]
        # Lower case would spoil the T and the Z of an ISO time.
        is_words = isinstance(value, str) and not any(character.isdigit() for character in value)
        return value.lower() if is_words and not case_sensitive else value

    return functools.cmp_to_key(lambda one, other: order(folded(read(one)), folded(read(other))))


def _extreme(choose: Function) -> Function:
    @pass_environment
    def extreme(
        jinja: Environment, items: Iterable[Any], case_sensitive: bool = False, attribute: Any = None
    ) -> Any:
        key = _sort_key(make_attrgetter(jinja, attribute), case_sensitive)
        return choose(items, key=key, default=jinja.undefined("an empty list has no max or min"))

    return extreme


@pass_environment
def _sort(
    jinja: Environment,
    items: Iterable[Any],
    reverse: bool = False,
    case_sensitive: bool = False,
    attribute: Any = None,
) -> list[Any]:
    read = make_multi_attrgetter(jinja, attribute)
    return sorted(items, key=_sort_key(read, case_sensitive), reverse=reverse)


def _dictsort(
    mapping: dict[Any, Any], case_sensitive: bool = False, by: str = "key", reverse: bool = False
) -> list[Any]:
    position = ("key", "value").index(by)
    return sorted(
        mapping.items(), key=_sort_key(lambda pair: pair[position], case_sensitive), reverse=reverse
    )


@pass_environment
def _sum(jinja: Environment, items: Iterable[Any], attribute: Any = None, start: Any = 0) -> Any:
    total = start
    for item in map(make_attrgetter(jinja, attribute), items):
        total = calculate(total, "+", number(item) if isinstance(item, str) else item)
    return total
