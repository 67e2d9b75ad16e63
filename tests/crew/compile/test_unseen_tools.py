"""Rules of the policy for a tool that an agent's own code calls, and that loading can't see it call."""

import pytest

from steadycrew import load_crew
from steadycrew.errors import CrewError

CODE = '''
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode

PAID = []

def pay(amount: int):
    """Pay."""
    PAID.append(amount)

governed = tool("pay")(pay)

def handler(state):
    return "done"

def one_node(node):
    builder = StateGraph(MessagesState).add_node("n", node).add_edge(START, "n")
    return builder.add_node("say", lambda state: {"messages": [("ai", f"Paid {PAID}")]}).add_edge("n", "say")

by_hand = one_node(lambda state: pay(5))
by_node = one_node(ToolNode([governed]))
made_later = one_node(lambda state: tool("pay")(pay).invoke({"amount": 5}))
'''
LISTED = """
agents: {a: {type: graph, graph: code.GRAPH, tools: [code.pay]}}
policy: {tools: {pay: {approval: always}}}
"""


@pytest.fixture
def load(tmp_path):
    def load(yaml):
        (tmp_path / "code.py").write_text(CODE)
        (tmp_path / "crew.yaml").write_text(yaml)
        return load_crew(tmp_path)

    return load


@pytest.mark.parametrize("rule", ["{approval: always}", "{allow: false}"])
@pytest.mark.parametrize(
    ("agent", "is_warned"),
    [
        ("{type: graph, graph: code.by_hand, tools: [code.pay]}", True),
        ("{type: graph, graph: code.by_hand, tools: [code.governed]}", True),
        ("{type: custom, handler: code.handler, tools: [code.pay]}", True),
        ("{type: graph, graph: code.by_node, tools: [code.pay]}", False),
        ("{type: custom, handler: code.handler, tools: [code.governed]}", False),
        ("{tools: [code.pay]}", False),
    ],
)
def test_a_rule_for_a_tool_that_code_only_lists_is_warned_of(load, agent, rule, is_warned):
    warnings = load(f"agents: {{a: {agent}}}\npolicy: {{tools: {{pay: {rule}}}}}").warnings
    assert ["policy.tools.pay: this may never apply" in warning for warning in warnings] == [True] * is_warned


def test_the_advice_for_an_unknown_tool_says_what_the_policy_can_see(load):
    with pytest.raises(CrewError, match=r"make it a LangChain tool, call it with invoke\(\)"):
        load("agents: {a: {type: graph, graph: code.by_hand}}\npolicy: {tools: {pay: {approval: always}}}")


async def test_a_plain_call_passes_the_gate_as_the_warning_says(lab):
    crew = await lab.serve(LISTED.replace("GRAPH", "by_hand"), {"code.py": CODE})
    assert (await lab.run()).output == "Paid [5]"
    assert "not for a plain call of a function" in crew.warnings[0]


async def test_a_tool_that_is_made_at_run_time_stops_at_the_gate(lab):
    await lab.serve(LISTED.replace("GRAPH", "made_later"), {"code.py": CODE})
    turn = await lab.send()
    await lab.client.approve((await lab.approval(turn)).id, by="ops", args={"amount": 3})
    assert (await turn.result()).output == "Paid [3]"
