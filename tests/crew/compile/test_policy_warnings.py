"""A policy that doesn't do what it seems to gets a warning, and a sound one gets none."""

import json

import pytest

from steadycrew import load_crew
from steadycrew.crew.code.direct_tools import DirectTool
from tests.support.docs import example
from tests.support.lab import ROOT, clean_environment, run_steadycrew

TOOLS = '''
from datetime import date
from decimal import Decimal
from enum import Enum
from typing import Literal

from langchain.agents import create_agent
from pydantic import BaseModel, Field

class Kind(Enum):
    WIRE = "wire"
    CARD = "card"

class Order(BaseModel):
    total: Decimal
    sender: str = Field("", alias="from")

    @property
    def large(self):
        return self.total > 100

def pay(amount: Decimal, kind: Kind, due: date, order: Order | None = None, speed: Literal[1, 2] = 1):
    """Pay."""

def look(query: str):
    """Look."""

def anything(**fields: str):
    """Take anything."""

def configure(config: str):
    """Configure."""

def held(query: str):
    """Be held by a graph."""

def graph(model):
    return create_agent(model, tools=[held])
'''
AGENTS = "agents: {billing: {tools: [tools:pay, tools:look, tools:anything, tools:configure]}}"


def write(folder, policy, agents=AGENTS):
    (folder / "tools.py").write_text(TOOLS)
    (folder / "crew.yaml").write_text(f"model: openai:gpt-5-mini\n{agents}\n{policy}\n")
    return folder


def gate(source, tool="pay"):
    return json.dumps({"tools": {tool: {"approval": source}}})


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ("{tools: {pay: {approvers: [ann]}}}", "policy.tools.pay.approvers: these approvers are never asked"),
        ("{tools: {'*': {approvers: [ann]}}}", "never asked"),
        ("{tools: {pay: {approvers: [ann], approval: never}, look: {approval: always}}}", "never asked"),
        ("{agents: {billing: {tools: {pay: {approvers: [ann]}}}}}", "never asked"),
        ("{tools: {pay: {approvers: ['*@example.com'], approval: always}}}", "exactly"),
        ("{tools: {pay: {allow: false, approval: always}}}", "`allow: false` refuses"),
        ("{tools: {'*': {allow: false}, pay: {approval: 'args.amount > 5'}}}", "`allow: false` refuses"),
        (gate("args.ammount > 50"), '"ammount", so every call of it asks. Did you mean "amount"?'),
        (gate("args['ammount'] > 50"), '"ammount"'),
        (gate("args.get('ammount', 0) > 50"), '"ammount", so that part'),
        (gate("args.ammount is defined and args.ammount > 50"), '"ammount"'),
        (gate("'ammount' in args"), '"ammount"'),
        (gate("args.order.totl > 50"), '"order.totl", so every call of it asks. Did you mean "total"?'),
        (gate("args.cofnig == 'a'", "configure"), '"cofnig"'),
        (gate("args.amount > 50", "[pl]*"), 'look has no argument "amount"'),
        (gate("args.kind == 'WIRE'"), 'args.kind is never "WIRE"'),
        (gate("args.speed in [2, 3]"), 'args.speed is never "3"'),
        (gate("agent == 'biling'"), 'Did you mean "billing"?'),
        (gate("1 > 2"), "names no variable, so it never asks"),
        (gate("'args.amount > 5'"), "names no variable, so it always asks"),
        (gate("args.amount > 100 and args.amount < 50"), "never asks"),
        (gate("100 < args.amount < -50"), "never asks"),
        (gate("args.kind == 'wire' and args.kind == 'card'"), "never asks"),
        (gate("false and args.amount|abs > 5"), "never asks"),
        (gate("args.kind == 'wire' or 'card'"), "every call meets"),
        (gate("args.kind != 'wire' or args.kind != 'card'"), "every call meets"),
        (
            "{tools: {pay: {approval: always}}, agents: {billing: {tools: {'*': {approval: no}}}}}",
            "still needs",
        ),
        ("{tools: {pay: {allow: no}}, agents: {'*': {tools: {'p*': {allow: yes}}}}}", "pay is still refused"),
        (
            "{tools: {pay: {approval: yes, approvers: [ann]}},"
            " agents: {billing: {tools: {'*': {approvers: [bob]}}}}}",
            "bob can't decide on pay",
        ),
        ("{budget: {daily_limit_usd: 5, approvers: [ann]}}", "Add `on_exceeded: ask`"),
        ("{budget: {on_exceeded: ask}}", "has no limit"),
        ("{approval_timeout_seconds: 600}\ntimeout: {total_request_seconds: 60}", "after 60 s"),
    ],
)
def test_a_policy_that_misleads_gets_one_warning_with_its_line(tmp_path, policy, message):
    (warning,) = load_crew(write(tmp_path, f"policy: {policy}")).warnings
    assert warning.startswith(f"{tmp_path / 'crew.yaml'}:3: policy.")
    assert message in warning


@pytest.mark.parametrize(
    "policy",
    [
        "{tools: {pay: {approvers: [ann], on_crash: ask}}}",
        "{tools: {'*': {approvers: [ann]}, pay: {approval: always}}}",
        "{tools: {pay: {approvers: [ann]}}, agents: {billing: {tools: {'*': {approval: always}}}}}",
        "{tools: {'*': {allow: false, approval: always}, pay: {allow: true}}}",
        "{tools: {pay: {approval: always}}, agents: {billing: {tools: {pay: {approval: never}}}}}",
        "{tools: {'[pl]*': {approval: 'args.amount > 5'}, look: {approval: never}}}",
        "{budget: {turn: {limit_usd: 5}, on_exceeded: ask, approvers: [ann]}}",
        "{}\ntimeout: {total_request_seconds: 60}",
        gate("args.get('amount', 0) > 50", "*"),
        gate("'amount' in args and args.amount > 50", "*"),
        gate("args.whatever == 'x'", "anything"),
        gate("args.config == 'x'", "configure"),
        gate("args.order.large or args.order.sender == args.order['from'] or args.order.total.real > 1"),
        gate("args.due.year > 2030 or args.kind.name == 'WIRE' or args.kind.startswith('w')"),
        gate("args.values()|select('none')|list or args|length > 3 or args.order.items()|length"),
        gate("50 < args.amount < 50.5 and args.speed == '2' and agent in ['billing']"),
        gate("args.kind in 'wire transfer' and 'wi' in args.kind and 're' in args.kind"),
        gate("args.due > '2030-01-01' and args.due < '2030-01-03'"),
        gate("context.get('a', 1) > 5 and context.get('a', 9) < 7 or not user_id"),
    ],
)
def test_a_sound_policy_gets_none(tmp_path, policy):
    assert load_crew(write(tmp_path, f"policy: {policy}")).warnings == []


def test_approvers_may_be_for_a_graphs_review_or_a_built_in_gate(tmp_path):
    agents = "entry: a\nagents: {a: {type: graph, graph: tools:graph}, b: {tools: [run_bash, tools:pay]}}"
    policy = "policy: {tools: {held: &ann {approvers: [ann]}, run_bash: *ann, '*': *ann, pay: *ann}}"
    (warning,) = load_crew(write(tmp_path, policy, agents)).warnings
    assert "policy.tools.pay.approvers" in warning


async def test_a_gate_on_a_servers_tool_is_checked_once_its_tools_are_known(tmp_path):
    agents = "agents: {a: {mcp_servers: [bank]}}\nmcp_servers: {bank: {command: unused}}"
    crew = load_crew(write(tmp_path, f"policy: {gate('args.ammount > 5', 'wire')}", agents))
    assert crew.warnings == []
    schema = {"type": "object", "properties": {"amount": {"type": "number"}}}

    async def list_tools(server):
        return [DirectTool(name="wire", description="Wire", args_schema=schema, function=str)]

    await crew.add_mcp_tools(list_tools)
    assert 'wire has no argument "ammount"' in crew.warnings[0]


@pytest.mark.parametrize(("root", "warnings"), [(".", 0), ("out", 1)])
def test_write_file_has_a_default_gate_only_if_it_can_reach_the_crews_code(tmp_path, root, warnings):
    agents = f"agents: {{a: {{tools: [write_file]}}}}\nbuiltin_tools: {{root: {root}}}"
    crew = load_crew(write(tmp_path, "policy: {tools: {write_file: {approvers: [ann]}}}", agents))
    assert crew.can_run_code("write_file") is (warnings == 0)
    assert len(crew.warnings) == warnings


def test_the_manuals_gate_gets_none(tmp_path):
    assert load_crew(write(tmp_path, example("gates.md", "gate"))).warnings == []


@pytest.mark.parametrize("file", sorted(ROOT.glob("configs/*/crew.yaml")), ids=lambda file: file.parent.name)
def test_the_example_crews_get_none(file):
    assert load_crew(file, scripted=True).warnings == []


async def test_validate_lists_warnings_and_strict_makes_them_errors(tmp_path):
    async def validate(*flags):
        done = await run_steadycrew("validate", tmp_path, *flags, env=clean_environment())
        return done.code, done.out

    (warning,) = load_crew(write(tmp_path, f"policy: {gate('args.ammount > 5')}")).warnings
    code, printed = await validate()
    assert (code, printed.splitlines()[-1]) == (0, f"Warning: {warning}")
    code, printed = await validate("--strict", "--json")
    assert (code, json.loads(printed)["error"]["message"]) == (2, warning)
    write(tmp_path, "")
    code, printed = await validate("--strict", "--json")
    assert (code, json.loads(printed)["warnings"]) == (0, [])
