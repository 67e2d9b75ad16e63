"""Every condition of an edge."""

import json

import pytest

from tests.support.pipelines import code
from tests.support.provider import say

DATA = '{"order": {"lines": [{"sku": "A"}], "paid": true, "count": 1}, "note": "Disapproved, 很好, нет"}'
REPLY = f"```json\n{DATA}\n```"
YES, NO = {"type": "jinja2", "template": "1"}, {"type": "jinja2", "template": " False "}
PRICED = "price: {input_per_million_usd: 1000, output_per_million_usd: 1000}"

# The reply is the first to reach the edge, and its 30 + 10 tokens cost $0.04.
CASES = [
    ({"type": "match", "field": "order.lines.0.sku", "value": "A"}, True),
    ({"type": "match", "field": "order.lines.1.sku", "value": "A"}, False),
    ({"type": "match", "field": "order.paid", "value": True}, True),
    ({"type": "match", "field": "order.count", "value": True}, False),
    ({"type": "match", "field": "order.missing", "value": None}, False),
    ({"type": "word_match", "words": ["disapproved", "absent"]}, True),
    ({"type": "word_match", "words": ["disapproved", "absent"], "mode": "all"}, False),
    ({"type": "word_match", "words": ["disapproved"], "case_sensitive": True}, False),
    ({"type": "word_match", "words": ["approved"]}, False),
    ({"type": "word_match", "words": ["好"]}, True),
    ({"type": "word_match", "words": ["не"]}, False),
    ({"type": "message_count", "max_messages": 1}, False),
    ({"type": "time", "duration": 0.001}, True),
    ({"type": "time", "duration": "01:00:00"}, False),
    ({"type": "token_threshold", "max_tokens": 40}, True),
    ({"type": "token_threshold", "max_tokens": 41}, False),
    ({"type": "token_threshold", "max_tokens": 30, "count_type": "prompt"}, True),
    ({"type": "token_threshold", "max_tokens": 11, "count_type": "completion"}, False),
    ({"type": "cost", "max_cost": 0.04}, True),
    ({"type": "cost_limit", "max_cost": 0.04}, True),
    ({"type": "cost_limit", "max_cost": 0.041}, False),
    ({"type": "callable", "predicate": "steps.is_first"}, True),
    ({"type": "callable", "predicate": "steps:is_free"}, False),
    ({"type": "jinja2", "template": "{{ 'sku' in message.text and steps.a == input }}"}, True),
    ({"type": "jinja2", "template": "{% if stats.message_count %}yes{% endif %}"}, False),
    ({"type": "and", "conditions": [YES, {"type": "or", "conditions": [NO, YES]}]}, True),
    ({"type": "or", "conditions": [NO, {"type": "and", "conditions": [YES, NO]}]}, False),
]
FUNCTIONS = """
def is_first(message, stats):
    return (message.name, message.cost_usd, stats.message_count, stats.token_count) == ("a", 0.04, 0, 40)

async def is_free(message, stats):
    return stats.total_cost == 0

def passed(message, case):
    note("passed", case=case)
"""


def priced(lab):
    return f"model: {{name: 'openai:m', base_url: '{lab.provider.url}', {PRICED}}}\n"


async def test_each_condition_holds_exactly_when_it_should(lab, provider):
    connections = [
        {
            "type": "callable",
            "callable": "steps.passed",
            "kw_args": {"case": case},
            "filter_condition": written,
        }
        for case, (written, _) in enumerate(CASES)
    ]
    agents = json.dumps({"a": {"connections": connections}}, ensure_ascii=False)
    await lab.serve(f"{priced(lab)}agents: {agents}", code(FUNCTIONS))
    provider.queue(say(REPLY, input_tokens=30, output_tokens=10))
    await lab.run()
    passed = {entry["case"] for entry in lab.ledger("passed")}
    assert [(written, case in passed) for case, (written, _) in enumerate(CASES)] == CASES


@pytest.mark.parametrize(
    ("condition", "calls"),
    [
        ("{type: message_count, max_messages: 2}", 3),
        ("{type: cost, max_cost: 0.08}", 2),
        ("{type: cost_limit, max_cost: 0.08}", 4),
        ("{type: token_threshold, max_tokens: 100}", 3),
    ],
)
async def test_totals_grow_round_a_cycle(lab, provider, condition, calls):
    await lab.serve(
        f"{priced(lab)}agents: {{a: {{connections: [{{name: a, stop_condition: {condition}}}]}}}}"
    )
    provider.queue(
        *(say(f"Reply {n}", input_tokens=30, output_tokens=10 if n < 4 else 50) for n in range(1, 5))
    )
    assert (await lab.run()).output == f"Reply {calls}"


async def test_a_cost_condition_sees_through_a_free_step(lab, provider):
    price = "{input_per_million_usd: 0, output_per_million_usd: 1000}"
    yaml = f"""
    model: {{name: m, base_url: '{provider.url}', price: {price}}}
    agents: {{writer: {{}}, checker: {{type: custom, handler: 'check:check'}}}}
    graph:
      steps: [{{id: writer}}, {{id: checker}}]
      edges:
        - {{from: writer, to: checker}}
        - {{from: checker, to: writer, stop_condition: {{type: cost, max_cost: 0.25}}}}
    """
    await lab.serve(yaml, {"check.py": "def check(state): return state['task']"})
    provider.respond = lambda request: say("Draft", input_tokens=1, output_tokens=100)
    assert (await lab.run()).usage.cost_usd == 0.3
