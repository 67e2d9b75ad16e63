"""Arguments that a model sends as JSON inside a string."""

from decimal import Decimal
from typing import Any, Literal

import pytest
from pydantic import BaseModel, create_model

from steadycrew.crew.code.json_arguments import decoded_arguments
from tests.support.provider import call, say


class Line(BaseModel):
    note: str
    sizes: list[int]
    parts: list["Line"] = []


class Gift(BaseModel):
    to: str


@pytest.mark.parametrize(
    ("kind", "sent", "expected"),
    [
        (list[int], "[1, 2]", [1, 2]),
        (list[int], '"[1, 2]"', [1, 2]),
        (list[int] | None, "null", None),
        (list[str], '["[1]"]', ["[1]"]),
        (dict[str, list[int]], {"a": "[1]"}, {"a": [1]}),
        (dict, '{"a": "[1]"}', {"a": "[1]"}),
        (tuple[str, list[int]], ["[1]", "[1]"], ["[1]", [1]]),
        (bool, "false", False),
        (float, "12", 12),
        (Literal[1, 2], "2", 2),
        (list[Line], ['{"note": "[1]", "sizes": "[1]"}'], [{"note": "[1]", "sizes": [1]}]),
        (Line, {"parts": [{"parts": "[]"}]}, {"parts": [{"parts": []}]}),
        (Line | Gift, {"sizes": "[1]"}, {"sizes": [1]}),
    ],
)
def test_a_string_is_decoded_where_the_schema_asks_for_what_it_holds(kind, sent, expected):
    schema = create_model("Arguments", value=(kind, ...)).model_json_schema()
    assert decoded_arguments(schema, {"value": sent}) == {"value": expected}


@pytest.mark.parametrize(
    ("kind", "sent"),
    [
        (str, "[1, 2]"),
        (str | None, "null"),
        (str | list[int], "[1]"),
        (Any, "[1]"),
        (Decimal, "1.10"),
        (Literal["1", 2], "1"),
        (list[int], '{"a": 1}'),
        (list[int], "[1, 2"),
        (list[float], "[NaN]"),
        (int, "true"),
        (float | None, "1e999"),
    ],
)
def test_any_other_string_is_left_as_it_is(kind, sent):
    schema = create_model("Arguments", value=(kind, ...)).model_json_schema()
    assert decoded_arguments(schema, {"value": sent, "unknown": "[]"}) == {"value": sent, "unknown": "[]"}


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ({"type": ["array", "null"]}, [1]),
        ({"allOf": [{"type": "array"}, {"description": "Sizes"}]}, [1]),
        ({"oneOf": [{"type": "array"}, {"$ref": "#/properties/value"}]}, [1]),
        ({"$ref": "other.json#/sizes"}, "[1]"),
        (True, "[1]"),
    ],
)
def test_a_schema_that_was_not_made_by_pydantic_is_read_too(rule, expected):
    assert decoded_arguments({"properties": {"value": rule}}, {"value": "[1]"}) == {"value": expected}


SHOP = """
import json
from typing import Annotated
from langchain.agents import create_agent
from pydantic import BeforeValidator
from ledger import note

def order(items: list[int], memo: str):
    note("order", items=items, memo=memo)

def total(items: Annotated[list[int], BeforeValidator(json.loads)]):
    return sum(items)

def graph(model, tools):
    return create_agent(model, tools)
"""
ACTION = '<action type="order">{"items": "[1, 2, 3]", "memo": "[4]"}</action>'
COMPLETE = '<action type="complete">{"content": "Done"}</action>'


@pytest.mark.parametrize(
    ("reply_format", "replies"),
    [("tools", [call("order", items="[1, 2, 3]", memo="[4]"), "Done"]), ("tags", [ACTION, COMPLETE])],
)
async def test_the_gate_and_the_approver_see_the_decoded_arguments(lab, provider, reply_format, replies):
    gate = "policy: {tools: {order: {approval: 'args.items | length == 3'}}}"
    agents = f"agents: {{a: {{reply_format: {reply_format}, tools: [tools:order]}}}}"
    await lab.serve(f"{agents}\n{gate}", {"tools.py": SHOP})
    provider.queue(*replies)
    turn = await lab.send()
    approval = await lab.approval(turn)
    assert approval.args == {"items": [1, 2, 3], "memo": "[4]"}
    await lab.client.approve(approval.id)
    await turn.result()
    assert lab.ledger() == [{"what": "order", **approval.args}]


async def test_a_tool_that_decodes_its_own_arguments_gets_them_as_they_were_sent(lab, provider):
    await lab.serve("agents: {a: {tools: [tools:total]}}", {"tools.py": SHOP})
    provider.queue(call("total", items="[1, 2]"), say("Done"))
    await lab.run()
    assert provider.requests[1].last == "3"


async def test_a_graph_gets_its_calls_as_the_model_sent_them(lab, provider):
    await lab.serve(
        "agents: {a: {type: graph, graph: 'tools:graph', tools: [tools:order]}}", {"tools.py": SHOP}
    )
    provider.queue(call("order", items="[1]", memo=""), say("Done"))
    await lab.run()
    assert '"items": "[1]"' in provider.requests[1].text and not lab.ledger()
