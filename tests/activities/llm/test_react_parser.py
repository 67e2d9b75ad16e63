"""Reading ReAct replies, well formed or not."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steadycrew.activities.llm.react import Action, parse

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)

PIECES = [
    "<thought>",
    "</thought>",
    '<action type="x">',
    "</action>",
    "<action",
    "```",
    "<think>",
    *'{}[]":, \n\\',
]
texts = st.lists(st.sampled_from(PIECES) | st.text(max_size=4), max_size=8).map("".join)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | texts, lambda inner: st.lists(inner, max_size=2), max_leaves=3
)
params = st.dictionaries(texts, values, max_size=2)
names = st.from_regex(r"[a-z][a-z_]{0,8}", fullmatch=True)
fences = st.sampled_from(["{}", "```json\n{}\n```", "\n {} \n"])


@seeded
@given(texts.filter(lambda text: "</thought>" not in text), names, params, fences)
def test_tags_are_read_back_even_when_thought_and_parameters_hold_tags(thought, name, given, fence):
    reply = (
        f'Well.<thought>{thought}</thought>\n<action type="{name}">{fence.format(json.dumps(given))}</action>'
    )
    assert parse(reply) == Action(thought.strip(), name, given)


@seeded
@given(texts, names, params, fences)
def test_an_object_is_read_back(thought, name, given, fence):
    reply = json.dumps({"thought": thought, "action": name, "action_params": given})
    assert parse(fence.format(reply)) == Action(thought.strip(), name, given)


@seeded
@given(names, st.dictionaries(names, st.integers(), min_size=1), st.data())
def test_a_reply_that_is_cut_short_is_never_an_action(name, given, data):
    tags = f'<thought>t</thought><action type="{name}">{json.dumps(given)}</action>'
    reply = data.draw(st.sampled_from([tags, json.dumps({"action": name, "action_params": given})]))
    with pytest.raises(ValueError):
        parse(reply[: data.draw(st.integers(0, len(reply) - 1))])


@seeded
@given(texts)
def test_any_text_is_an_action_or_a_complaint(text):
    try:
        assert isinstance(parse(text).params, dict)
    except ValueError as complaint:
        assert str(complaint).startswith("it")


@pytest.mark.parametrize("body", ['{"amount": NaN}', "[1]", "[" * 100_000, "{'a': 1}"], ids=range(4))
def test_parameters_that_are_no_json_object_are_refused(body):
    with pytest.raises(ValueError, match="no JSON object"):
        parse(f'<action type="a">{body}</action>')
