"""How a gate compares two values, and does arithmetic on them.

A comparison that could fairly be read in two ways, with different answers, raises `NoHonestAnswer`. Its
message names the kinds of value and never the values, since the approver is shown it and the turn's `context`
may hold secrets. docs/gates.md lists the rules.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal, InvalidOperation
from fractions import Fraction
from typing import Any

from jinja2 import Undefined
from pydantic import TypeAdapter

from steadycrew.core.base import UUID_PATTERN
from steadycrew.crew.gates.values import NoHonestAnswer, Unknown, Unordered, json_text

_NUMBERS = (int, float, Decimal, Fraction)
_TIMES = (date, time, timedelta)
_PLAINLY_A_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?")
_DIGIT = re.compile(r"\d")
_NO = {"false", "no", "off", "0"}
_YES_OR_NO = {"true", "yes", "on", "1"} | _NO
_DURATION = TypeAdapter(timedelta)
# Python would take minutes to turn "1e999999999" into an int.
_MOST_DIGITS = 4000

ORDERINGS = {"gt": operator.gt, "gteq": operator.ge, "lt": operator.lt, "lteq": operator.le}
ARITHMETIC = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
}


class FloatLiteral(float):
    """A float that is written in the gate itself. There `19.99` means exactly 19.99, with no rounding."""


def compare(left: Any, name: str, right: Any) -> bool:
    """`name` is Jinja's for the operator: eq, ne, in, notin, or one of `ORDERINGS`."""
    if name in ("eq", "ne"):
        return same(left, right) == (name == "eq")
    if name in ("in", "notin"):
        return _contains(right, left) == (name == "in")
    return _agreed(ORDERINGS[name](sign, 0) for sign in _possible_orders(left, right))


def order(left: Any, right: Any) -> int:
    """-1, 0 or 1, for sorting."""
    if compare(left, "gt", right):
        return 1
    return -1 if compare(left, "lt", right) else 0


def same(left: Any, right: Any) -> bool:
    _require_values(left, right)
    if isinstance(left, str) != isinstance(right, str):
        return _same_as_text(right, left) if isinstance(left, str) else _same_as_text(left, right)
    if any(isinstance(left, kind) and isinstance(right, kind) for kind in (_NUMBERS, _TIMES)):
        return _agreed(sign == 0 for sign in _possible_orders(left, right))
    if isinstance(left, list | tuple) and isinstance(right, list | tuple):
        if isinstance(left, Unordered) or isinstance(right, Unordered):
            return all(_contains(right, one) for one in left) and all(_contains(left, one) for one in right)
        return len(left) == len(right) and all(map(same, left, right))
    if isinstance(left, dict) and isinstance(right, dict):
        return len(left) == len(right) and all(key in left and same(left[key], right[key]) for key in right)
    if (
        isinstance(left, str)
        and left != right
        and left.lower() == right.lower()
        and UUID_PATTERN.fullmatch(left)
    ):
        raise NoHonestAnswer("two UUIDs differ only in upper and lower case")
    return bool(left == right)


def as_condition(value: Any) -> Any:
    """Return `value` to be tested for truth. Refuse text such as "false", which Python counts as true."""
    if isinstance(value, str) and value.strip().lower() in _NO:
        raise NoHonestAnswer('text such as "false" is used as a condition')
    return value


def _same_as_text(value: Any, text: str) -> bool:
    """Whether `value`, which is not text, equals `text`."""
    if isinstance(value, bool):
        if text.strip().lower() in _YES_OR_NO:
            raise NoHonestAnswer("true or false is compared with text")
        return False
    if json_text(value) == text and value == value:  # NaN is not equal even to itself.
        return True
    if isinstance(value, _NUMBERS) and spelt_number(text) is not None:
        equal = _possible_orders(value, text) == {0}
        if equal and not _PLAINLY_A_NUMBER.fullmatch(text):
            raise NoHonestAnswer('text such as "007" may be a number or a code')
        return equal
    if isinstance(value, _TIMES) and _DIGIT.search(text):
        return _agreed(sign == 0 for sign in _possible_orders(value, text))
    return False


def _contains(container: Any, item: Any) -> bool:
    _require_values(container, item)
    container = json_text(container)
    if isinstance(container, str):
        return json_text(item) in container
    if isinstance(container, dict) and json_text(item) in container:
        return True
    # One sure match settles it, even if another member can't be compared.
    doubt = None
    for member in container:
        try:
            if same(item, member):
                return True
        except NoHonestAnswer as error:
            doubt = error
    if doubt:
        raise doubt
    return False


def _require_values(*values: Any) -> None:
    """Raise if one of the values is missing, or can't be known before the tool runs."""
    for value in values:
        if isinstance(value, Undefined | Unknown):
            bool(value)  # Raises the error that says what is missing.


def _agreed(answers: Iterable[bool]) -> bool:
    """The answer that every reading of the values gives. Raises if they differ."""
    answer, *others = set(answers)
    if others:
        raise NoHonestAnswer("the two values are of different precision, and too close to tell apart")
    return answer


def _sign(left: Any, right: Any) -> int:
    if left > right:
        return 1
    return -1 if left < right else 0


def _possible_orders(left: Any, right: Any) -> set[int]:
    """How `left` may stand to `right`: less (-1), equal (0) or greater (1).

    The set has more than one member if the two values can fairly be read in more than one way.
    """
    _require_values(left, right)
    if isinstance(left, str) and isinstance(right, str):
        return _orders_of_texts(left, right)
    if isinstance(left, _NUMBERS) or isinstance(right, _NUMBERS):
        return _orders_of_numbers(left, right)
    if isinstance(left, _TIMES) or isinstance(right, _TIMES):
        return _orders_of_times(_time_like(left, right), _time_like(right, left))
    if {type(left), type(right)} <= {list, tuple}:
        # As in Python, the first pair that differs decides. If none does, the lengths do.
        differing = (pair for pair in zip(left, right, strict=False) if not same(*pair))
        return _possible_orders(*next(differing, (len(left), len(right))))
    raise NoHonestAnswer(f"{_kind(left)} and {_kind(right)} have no order")


def _orders_of_numbers(left: Any, right: Any) -> set[int]:
    one, other = number(left), number(right)
    if not (isinstance(one, Decimal) or isinstance(other, Decimal)):
        return {_sign(one, other)}
    as_printed = _sign(_exact(one), _exact(other))
    if isinstance(left, str | FloatLiteral) or isinstance(right, str | FloatLiteral):
        return {as_printed}
    # To Python the float 19.99 is less than Decimal("19.99"), though they print the same.
    return {as_printed, _sign(one, other)}


def _orders_of_texts(left: str, right: str) -> set[int]:
    if spelt_number(left) is not None and spelt_number(right) is not None:
        return {_sign(number(left), number(right))}
    if (one := _spelt_time(left)) is not None and (other := _spelt_time(right)) is not None:
        return _orders_of_times(one, other)
    # By the alphabet, "25,000" is less than "5,000", and "31/01/2030" is after "01/02/2030".
    if _DIGIT.search(left) or _DIGIT.search(right):
        raise NoHonestAnswer("text with digits has an order only as a plain number or an ISO date or time")
    return {_sign(left, right)}


def _orders_of_times(left: Any, right: Any) -> set[int]:
    if isinstance(right, datetime) and isinstance(left, date) and not isinstance(left, datetime):
        return {-sign for sign in _orders_of_times(right, left)}
    if isinstance(left, datetime) and isinstance(right, date) and not isinstance(right, datetime):
        # A time with a zone may fall on one day there, and on another in UTC.
        days = {left.date(), left.astimezone(UTC).date() if left.tzinfo else left.date()}
        # A time on the very day can be read as equal to it, or as later than its midnight.
        return {_sign(day, right) for day in days} | ({1} if right in days else set())
    try:
        return {_sign(left, right)}
    except TypeError as error:
        raise NoHonestAnswer(str(error)) from None


def _kind(value: Any) -> str:
    if value is None:
        return "none"
    return "text" if isinstance(value, str) else f"a value of type {type(value).__name__}"


def spelt_number(text: str) -> Decimal | None:
    with suppress(InvalidOperation):
        return Decimal(text)
    return None


def number(value: Any) -> Any:
    """A number, or the number that a text spells."""
    _require_values(value)
    found = spelt_number(value) if isinstance(value, str) else value
    if not isinstance(found, _NUMBERS):
        raise NoHonestAnswer(f"a number is needed, and this is {_kind(value)}")
    if found.is_nan() if isinstance(found, Decimal) else found != found:
        raise NoHonestAnswer("NaN is neither more nor less than any number")
    if isinstance(found, Decimal) and abs(found.adjusted()) > _MOST_DIGITS:
        raise NoHonestAnswer(f"a number has over {_MOST_DIGITS:,} digits")
    return found


def _exact(value: Any) -> Any:
    """A float as the decimal number that it prints as."""
    return Decimal(float.__repr__(value)) if isinstance(value, float) else value


def _spelt_time(text: str) -> date | time | timedelta | None:
    readers: list[Callable[[str], date | time | timedelta]] = [date.fromisoformat, datetime.fromisoformat]
    # These two would also accept text that is not meant as a time, such as "1200", so its shape comes first.
    if text[2:3] == ":":
        readers.append(time.fromisoformat)
    if text.startswith(("P", "-P")):
        readers.append(_DURATION.validate_python)
    for read in readers:
        with suppress(ValueError):
            return read(text)
    return None


def _time_like(value: Any, other: Any) -> Any:
    """Read `value` as a date, time or duration, in order to use it with `other`, which is one."""
    found = _spelt_time(value) if isinstance(value, str) else value
    if not isinstance(found, _TIMES):
        raise NoHonestAnswer(f"{_kind(other)} needs another, or ISO 8601 text, and this is {_kind(value)}")
    return found


def calculate(left: Any, symbol: str, right: Any) -> Any:
    """Do arithmetic. Text that spells a number or a time is taken as one."""
    _require_values(left, right)
    apply = ARITHMETIC[symbol]
    sides = (left, right)
    numeric = [
        isinstance(side, _NUMBERS) or (isinstance(side, str) and spelt_number(side) is not None)
        for side in sides
    ]
    texts = [isinstance(side, str) for side in sides]
    if all(numeric):
        if symbol == "+" and all(texts):
            raise NoHonestAnswer("+ could add these two texts or join them. Use |float to add, or ~ to join")
        one, other = number(left), number(right)
        if isinstance(one, Decimal) or isinstance(other, Decimal):
            return apply(_exact(one), _exact(other))
        return apply(one, other)
    if any(texts) and any(isinstance(side, _TIMES) for side in sides):
        with suppress(NoHonestAnswer, TypeError):
            return apply(_time_like(left, right), _time_like(right, left))
    if any(texts) and symbol == "*":
        raise NoHonestAnswer("text that isn't a number can't be multiplied")
    if (any(texts) and symbol == "+") or (texts[0] and symbol == "%"):
        return apply(json_text(left), json_text(right))
    return apply(left, right)
