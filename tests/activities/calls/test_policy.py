import pytest

from steadycrew import load_crew
from steadycrew.core.settings.policy import Policy
from steadycrew.errors import CrewError, DecisionError
from tests.support.docs import example
from tests.support.provider import call, calls, say

TOOLS = {
    "tools.py": '''
    from ledger import note

    def refund(order: int, amount: float):
        """Refund an order."""
        note("refund", amount=amount)
        return "refunded"

    def lookup_order(order: int):
        """Look an order up."""
        note("lookup_order")
        return "found"
    '''
}
ALWAYS, NEVER = {"approval": "always"}, {"approval": "never"}
ALLOW, DENY = {"allow": True}, {"allow": False}


@pytest.mark.parametrize(
    ("crew", "every", "own", "expected"),
    [
        ({"*": DENY, "refund": ALLOW}, {}, {}, ALLOW),
        ({"ref*": NEVER, "*": ALWAYS}, {}, {}, NEVER),
        ({"ref*": ALLOW, "*und": DENY}, {}, {}, DENY),
        ({"ref*": DENY, "*und": ALLOW}, {}, {}, DENY),
        ({"*": {"cost_usd": 1}, "refund": ALWAYS}, {}, {}, {"cost_usd": 1, **ALWAYS}),
        ({"refund": DENY}, {}, {"refund": ALLOW}, ALLOW),
        ({}, {"*": DENY}, {"refund": ALLOW}, ALLOW),
        ({"refund": ALLOW}, {}, {"*": DENY}, DENY),
        ({"*": DENY}, {}, {"*": ALLOW}, DENY),
        ({"*": ALWAYS}, {}, {"ref*": NEVER}, ALWAYS),
        ({"refund": {"approval": "x"}}, {"*": NEVER}, {}, {"approval": "x"}),
        ({"refund": NEVER}, {}, {"*": {"approval": "y"}}, {"approval": "y"}),
        ({"refund": {"approval": "x"}}, {}, {"*": {"approval": "y"}}, {"approval": "(x) or (y)"}),
        ({"refund": {"approvers": ["a", "b"]}}, {}, {"*": {"approvers": ["b", "c"]}}, {"approvers": ["b"]}),
        ({"refund": {"approvers": ["a"]}}, {}, {"*": {"approvers": ["c"]}}, {"approvers": ["a"]}),
        ({"refund": {"approvers": ["a"]}}, {}, {"*": {"approvers": []}}, {"approvers": ["a"]}),
        ({"refund": {"cost_usd": 2}}, {}, {"*": {"cost_usd": 1}}, {"cost_usd": 2}),
        ({"refund": {"on_crash": "ask"}}, {}, {"*": {"on_crash": "retry"}}, {"on_crash": "ask"}),
        ({"refund": {"timeout_seconds": 9}}, {}, {"*": {"timeout_seconds": 5}}, {"timeout_seconds": 5}),
    ],
)
def test_a_name_overrides_and_an_agents_pattern_only_tightens(crew, every, own, expected):
    agents = {"*": {"tools": every}, "billing": {"tools": own}, "other": {"tools": {"refund": DENY}}}
    policy = Policy.model_validate({"tools": crew, "agents": agents})
    assert policy.rule("billing", "refund").model_dump(exclude_none=True) == expected


async def test_the_manuals_policy_denies_one_agent_and_gates_another(lab, provider):
    await lab.serve(example("governance.md", "policy"), TOOLS)
    provider.queue(
        calls(("refund", {"order": 1, "amount": 5}), ("lookup_order", {"order": 1})),
        call("transfer_to_billing", task="Refund it"),
        call("refund", order=1, amount=80),
        say("Refunded"),
    )
    turn = await lab.send(user_id="u1")
    approval = await lab.approval(turn)
    for outsider in ("intern@example.com", None):
        with pytest.raises(DecisionError, match="only finance@example.com"):
            await lab.client.approve(approval.id, by=outsider)
    with pytest.raises(DecisionError, match="only finance@example.com"):
        await lab.client.reject(approval.id, by="intern@example.com")
    edit = {"order": 1, "amount": 60}
    await lab.client.approve(approval.id, by="finance@example.com", args=edit, reason="Partial")
    await turn.result()

    assert [entry["amount"] for entry in lab.ledger("refund")] == [60]
    assert "doesn't allow triage to use refund" in str(provider.requests[1].messages)
    events = (await lab.client.audit(lab.name, tool="refund")).items
    assert [(event.decision, event.by, event.chain, event.cost_usd) for event in events] == [
        ("deny", "policy", ["triage", "refund"], 0),
        ("edit", "finance@example.com", ["triage", "billing", "refund"], 0),
        ("allow", "finance@example.com", ["triage", "billing", "refund"], 0.25),
    ]
    assert (events[1].args, events[1].reason, events[1].user_id) == (edit, "Partial", "u1")


async def test_either_of_two_gates_asks(lab, provider):
    policy = """
    agents: {billing: {tools: [tools:refund]}}
    policy:
      tools: {refund: {approval: "args.amount > 50"}}
      agents: {billing: {tools: {"*": {approval: "args.order == 7"}}}}
    """
    await lab.serve(policy, TOOLS)
    asked = [{"order": 1, "amount": 60}, {"order": 7, "amount": 1}]
    provider.queue(calls(*(("refund", args) for args in [*asked, {"order": 1, "amount": 2}])))
    approvals = await lab.approvals(await lab.send(), 2)
    assert sorted((one.args for one in approvals), key=str) == asked


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ("{tools: {refnud: {allow: false}}}", 'Did you mean "refund"'),
        ("{tools: {'x*': {allow: false}}}", r'no agent has a tool "x\*"'),
        ("{agents: {biling: {}}}", 'Did you mean "billing"'),
        ("{tools: {refund: {approval: 'arg.amount > 1'}}}", "arg"),
        ("{tools: {refund: {cost_usd: -1}}}", "cost_usd"),
        ("{budget: {timezone: Europe/Pariss}}", 'Did you mean "Europe/Paris"'),
        ("{budget: {timezone: Europe}}", "no time zone"),
        ("{rate_limits: [{per_tenant: true}]}", "give max_concurrent"),
        ("{rate_limits: [{model: gpt-5-mini, max_concurrent: 1}]}", 'Did you mean "openai:gpt-5-mini"'),
    ],
)
async def test_a_faulty_policy_is_an_error_at_load(lab, policy, message):
    folder = lab.write(f"agents: {{billing: {{tools: [tools:refund]}}}}\npolicy: {policy}", TOOLS)
    with pytest.raises(CrewError, match=f"crew.yaml:2: .*{message}"):
        load_crew(folder)
