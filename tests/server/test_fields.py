"""The form that is made from a tool's schema, and how text is shown."""

import re
from datetime import date
from decimal import Decimal
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from steadycrew.errors import UsageError
from steadycrew.server.console.fields import MISSING, completed, edited, fields_of
from steadycrew.server.console.text import exact, labelled, markdown


class Line(BaseModel):
    sku: str
    count: int = 1


class Payment(BaseModel):
    amount: Decimal
    reference: str
    currency: Literal["EUR", "USD"]
    lines: list[Line]
    urgent: bool = False
    due: date | None = None
    copies: list[str] = []
    fee: float = 0
    codes: list[int] = []


SCHEMA = Payment.model_json_schema()
ARGS = {
    "amount": "12.50",
    "reference": "007",
    "currency": "EUR",
    "lines": [{"sku": "a", "count": 1}],
    "fee": 2,
}
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=8,
)


def submitted(schema, value, **typed):
    """The value after a browser has sent the form, with the fields that `typed` names by label changed."""
    fields = fields_of(schema, value)
    assert typed.keys() <= {one.label for one in fields}
    texts = {one.name: typed.get(one.label, one.text).replace("\0", "\ufffd") for one in fields}
    return edited(schema, value, {name: re.sub(r"\r\n|\r|\n", "\r\n", text) for name, text in texts.items()})


@given(st.dictionaries(st.sampled_from(list(Payment.model_fields)) | st.text(max_size=4), VALUES, max_size=5))
def test_a_form_that_is_left_alone_changes_nothing(args):
    for schema in (SCHEMA, None):
        assert repr(submitted(schema, args)) == repr(args)


def test_each_field_is_read_as_its_schema_says():
    typed = {"Amount": "10.10", "Reference": "0080", "Currency": "1", "Lines 1 › Count": " 3 ", "Urgent": "0"}
    typed |= {"Due": "2030-01-31", "Copies": "a\n\nb", "Codes": "1\n 20"}
    assert submitted(SCHEMA, ARGS, **typed) == {
        "amount": "10.10",
        "reference": "0080",
        "currency": "USD",
        "lines": [{"sku": "a", "count": 3}],
        "urgent": True,
        "due": "2030-01-31",
        "copies": ["a", "b"],
        "fee": 2,
        "codes": [1, 20],
    }
    assert submitted(SCHEMA, ARGS | {"due": "2030-01-31"}, Due="")["due"] is None
    assert submitted(Line.model_json_schema(), MISSING, Sku="a", Count="2") == {"sku": "a", "count": 2}


@pytest.mark.parametrize("typed", ["", "1,000", "12,50", "$5", "1e3", "nan", "1_0", "1 000", "٣"])
def test_a_number_that_could_be_misread_is_refused(typed):
    for name in ("Fee", "Amount"):
        with pytest.raises(UsageError, match=f"{name} must be a number"):
            submitted(SCHEMA, ARGS, **{name: typed})


def test_defaults_are_shown_at_any_depth_and_in_the_tools_order():
    shown = completed(SCHEMA, {"other": 1, "lines": [{"sku": "a"}], "amount": 5})
    assert list(shown)[:3] == ["amount", "lines", "urgent"]
    assert (shown["lines"], shown["other"]) == ([{"sku": "a", "count": 1}], 1)


def test_a_form_that_lacks_a_field_is_refused_and_a_huge_value_still_has_one():
    with pytest.raises(UsageError, match="lacks the field Amount"):
        edited(SCHEMA, ARGS, {})
    many = ARGS | {"lines": ARGS["lines"] * 500}
    assert submitted(SCHEMA, many, Reference="x") == many | {"reference": "x"}


def test_nothing_can_hide_in_a_value_or_pass_for_another_argument():
    assert exact("pay\u202e1\u200b0\nnext") == "pay\\u202e1\\u200b0\nnext"
    assert [exact(one) for one in (129.0, 0.1 + 0.2, 10**20, True)] == [
        "129",
        "0.30000000000000004",
        str(10**20),
        "Yes",
    ]
    assert [shown for shown, *_ in labelled({"amount": 1, "Amount": 9})] == ["amount", "Amount"]


def test_markdown_makes_no_html_image_script_or_link_into_the_console():
    html = markdown(
        "<b>x</b> ![i](https://a.test/i) [s](javascript:x) [r](/signin) [p](//a.test)\n\n|a|\n|-:|\n|1|"
    )
    assert re.findall(r'href="(.*?)"', html) == ["https://a.test/i"]
    assert "&lt;b&gt;" in html and '<td class="right">' in html and not re.search("<img|style=", html)
