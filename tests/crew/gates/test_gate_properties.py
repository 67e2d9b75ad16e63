"""For any typed arguments and limits, a gate agrees with Python's own comparison of the values, or asks."""

import functools
import operator
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from enum import Enum, IntEnum
from uuid import UUID

from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.tools import StructuredTool
from pydantic import create_model
from pydantic_core import to_jsonable_python

from steadycrew.crew.code.arguments import checked_arguments
from steadycrew.crew.gates.expressions import evaluate

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=500)
NO_ANSWER = object()
OPERATORS = {
    ">": operator.gt,
    ">=": operator.ge,
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
}
# Ways to write one comparison.
FORMS = [
    "args.value {0} context.limit",
    "args.order.value {0} context.limit",
    "args['order']['value'] {0} context.limit",
    "args.value == args.value {0} context.limit",
    "args.all|select('{0}', context.limit)|list|length == 1",
    "[args.order]|selectattr('value', '{0}', context.limit)|list|length == 1",
    "args.all|max {0} context.limit",
]


class Kind(Enum):
    WIRE = "wire"
    CARD = "card"


class Level(IntEnum):
    LOW = 9
    HIGH = 10


ZONES = st.sampled_from([UTC, timezone(timedelta(hours=9)), timezone(timedelta(hours=-5, minutes=-30))])
DAYS = {"min_value": datetime(2030, 1, 1), "max_value": datetime(2030, 1, 4)}
DECIMALS = st.decimals(-(10**6), 10**6, places=2)
# Within a family, any two values have an order.
EXACT = st.integers() | DECIMALS | st.sampled_from(Level)
FAMILIES = [
    EXACT,
    st.floats(allow_nan=False, allow_infinity=False),
    st.dates(),
    st.datetimes(),
    st.datetimes(**DAYS, timezones=ZONES),
    st.times(),
    st.timedeltas(timedelta(days=-300), timedelta(days=300)),
    st.sampled_from(Kind) | st.text("abcXYZ "),
]
ANYTHING = st.one_of(*FAMILIES, st.none(), st.booleans(), st.floats(), st.uuids())


def pairs(values):
    return st.tuples(values, values) | values.map(lambda value: (value, value))


@functools.cache
def tool_for(kind):
    order = create_model("Order", value=(kind, ...))
    schema = create_model("Pay", value=(kind, ...), order=(order, ...), all=(list[kind], ...))
    return StructuredTool(name="pay", description="Pay", args_schema=schema, func=dict)


def as_json(value):
    return to_jsonable_python(value)


def gate_says(form, symbol, value, limit):
    """The call comes as a model would send it, in JSON."""
    sent = as_json(value)
    args = checked_arguments(tool_for(type(value)), {"value": sent, "order": {"value": sent}, "all": [sent]})
    try:
        return evaluate(form.format(symbol), args=args, context={"limit": limit})
    except Exception:
        return NO_ANSWER


def python_says(symbol, value, limit):
    try:
        return OPERATORS[symbol](*(one.value if isinstance(one, Enum) else one for one in (value, limit)))
    except (TypeError, ArithmeticError):
        return NO_ANSWER


def is_day_against_moment(value, limit):
    return {type(value), type(limit)} == {date, datetime}


forms, symbols = st.sampled_from(FORMS), st.sampled_from(list(OPERATORS))
near_misses = DECIMALS.flatmap(lambda amount: st.permutations([amount, float(amount)]))


@seeded
@given(forms, symbols, pairs(ANYTHING) | near_misses)
def test_a_call_goes_unasked_only_if_python_says_that_it_may(form, symbol, pair):
    value, limit = pair
    if is_day_against_moment(value, limit):  # Python has no order for these. The gate goes by the day.
        expected = python_says(symbol, *(date(one.year, one.month, one.day) for one in pair))
    elif isinstance(value, UUID) and isinstance(limit, UUID):
        expected = python_says(symbol, str(value), str(limit))
    else:
        expected = python_says(symbol, value, limit)
    assert gate_says(form, symbol, value, limit) in (expected, NO_ANSWER)


@seeded
@given(forms, symbols, st.one_of(map(pairs, FAMILIES)), st.booleans())
def test_values_that_have_an_order_get_pythons_answer_even_if_the_limit_came_as_json(
    form, symbol, pair, sent
):
    value, limit = pair
    assert gate_says(form, symbol, value, as_json(limit) if sent else limit) is python_says(symbol, *pair)


@seeded
@given(forms, st.sampled_from([">", ">=", "<", "<="]), pairs(st.integers() | DECIMALS), st.booleans())
def test_text_that_spells_a_number_is_ordered_as_that_number(form, symbol, pair, both):
    value, limit = pair
    assert gate_says(form, symbol, str(value) if both else value, str(limit)) is python_says(symbol, *pair)


@seeded
@given(st.lists(DECIMALS), DECIMALS, st.sampled_from([float, str, Decimal]))
def test_sums_of_money_are_exact_whatever_type_the_fee_has(amounts, fee, kind):
    values = {"args": {"amounts": amounts, "zero": Decimal(0)}, "fee": kind(fee), "total": sum(amounts) + fee}
    assert evaluate("args.amounts|sum + args.zero + fee == total", **values)
