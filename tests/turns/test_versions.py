"""Workers with two versions of a crew run side by side, as in a rolling deploy."""

import io
import subprocess
import tarfile

import pytest

from steadycrew.core.display import approval_subject
from steadycrew.errors import DecisionError
from tests.support.desk import results
from tests.support.lab import ROOT, eventually
from tests.support.provider import call, calls, say

FIRST_RELEASE = "6d3c74d"
TOOLS = """
    from langchain.agents import create_agent
    from ledger import note

    def look() -> str:
        "Look."
        return "seen"

    def pay(amount: int) -> str:
        "Pay."
        note("pay", amount=amount)
        return "paid"

    def graph(model, tools):
        return create_agent(model, tools)
"""
WIRE = """
    def wire(number: int) -> str:
        "Wire money."
        note("wire")
        return "wired"
"""
FILES = {"tools.py": TOOLS}
AGENTS = {
    "llm": "agents: {a: {tools: [tools:look, tools:pay]}}\n",
    "graph": "agents: {a: {type: graph, graph: 'tools:graph', tools: [tools:look, tools:pay]}}\n",
}


def crew(rule, agent="llm"):
    return AGENTS[agent] + f"policy: {{tools: {{pay: {rule}}}}}"


@pytest.mark.parametrize("execution", ["{}", "{local_steps: true}"], ids=["regular", "local"])
async def test_a_step_goes_to_a_worker_that_has_its_tool(lab, provider, execution):
    lab.write(f"agents: {{a: {{tools: [tools:look]}}}}\nexecution: {execution}", FILES)
    await lab.spawn()
    new = await lab.serve(
        f"agents: {{a: {{tools: [tools:wire]}}}}\nexecution: {execution}", {"tools.py": TOOLS + WIRE}
    )
    wires = calls(*(("wire", {"number": number}) for number in range(3)))
    provider.respond = lambda request: "Done" if request.last == "wired" else wires

    # The old worker alone takes the turns up, and has to wait for the new one to come back.
    await lab.stop()
    turns = [await lab.send(crew_version=new.version) for _ in range(3)]

    async def is_running():
        return (await turns[-1].state()).status == "running"

    await eventually(is_running)
    await lab.serve()
    assert [(await turn.result()).output for turn in turns] == ["Done"] * 3
    assert len(lab.ledger("wire")) == 9


@pytest.mark.parametrize("agent", AGENTS)
async def test_the_newest_versions_ban_and_gate_hold_for_older_turns(lab, provider, agent):
    old = await lab.serve(crew("{cost_usd: 0}", agent), FILES)
    provider.respond = lambda request: "Done" if results(request) else call("pay", amount=5)

    gating = await lab.serve(crew("{approval: 'args.amount > 1'}", agent), FILES)
    approval = await lab.approval(turn := await lab.send(crew_version=old.version))
    assert gating.version in approval.reason

    await lab.serve(crew("{allow: false}", agent), FILES)
    await lab.client.approve(approval.id)
    await turn.result()
    await lab.run(crew_version=old.version)
    assert lab.ledger() == []
    assert "doesn't allow" in provider.requests[-1].last


async def test_a_tool_that_new_code_gives_an_older_turns_graph_has_its_price(lab, provider):
    old = await lab.serve("agents: {a: {type: graph, graph: 'tools:graph', tools: [tools:look]}}", FILES)
    await lab.stop()
    await lab.serve(crew("{cost_usd: 2}", "graph"), FILES)
    provider.queue(call("pay", amount=5), say("Done"))
    await lab.run(crew_version=old.version)
    assert (await lab.client.budget(lab.name)).by_tool == {"pay": 2}


async def test_the_newest_version_lifts_no_gate_and_says_who_may_decide(lab, provider):
    old = await lab.serve(crew("{approval: always, approvers: [leaver]}"), FILES)
    provider.respond = lambda request: "Done" if results(request) else call("pay", amount=5)
    approval = await lab.approval(turn := await lab.send())

    await lab.serve(crew("{approval: 'args.amount > 100', approvers: [joiner]}"), FILES)
    assert [one.approvers for one in (await lab.client.approvals(lab.name)).items] == [["joiner"]]
    with pytest.raises(DecisionError, match="only joiner"):
        await lab.client.approve(approval.id, by="leaver")
    await lab.client.approve(approval.id, by="joiner")
    assert (await turn.result()).output == "Done"

    assert (await lab.approval(await lab.send(crew_version=old.version))).approvers == ["joiner"]
    assert len(lab.ledger()) == 1


async def test_versions_are_ordered_by_their_first_start_and_the_newest_is_one_that_is_served(lab):
    newest = lab.client._connections.store.workers(lab.name).newest
    first = await lab.serve(crew("{cost_usd: 1}"), FILES)
    await lab.stop()
    second = await lab.serve(crew("{cost_usd: 2}"), FILES)
    await lab.stop()
    assert await newest() == second.version

    await lab.serve(crew("{cost_usd: 1}"), FILES)
    assert await newest() == first.version
    await lab.stop()

    await lab.serve(crew("{cost_usd: 2}"), FILES)
    await lab.serve(crew("{cost_usd: 1}"), FILES)
    assert await newest() == second.version


async def test_a_waiting_call_is_made_after_its_tool_gains_an_optional_argument(lab, provider):
    await lab.serve(crew("{approval: always}"), FILES)
    provider.queue(call("pay", amount=5), say("Done"))
    approval = await lab.approval(turn := await lab.send())
    await turn._catch_up()
    await lab.stop()
    await lab.serve(
        crew("{approval: always}"), {"tools.py": TOOLS.replace("amount: int", "amount: int, memo=''")}
    )
    await lab.client.approve(approval.id, args={"amount": 4})
    assert (await turn.result()).output == "Done"
    assert lab.ledger() == [{"what": "pay", "amount": 4}]


async def test_a_default_is_shown_to_the_approver_and_a_deploy_does_not_change_it(lab, provider):
    def with_default(amount):
        return {"tools.py": TOOLS.replace("amount: int", f"amount: int = {amount}")}

    await lab.serve(crew("{approval: always}"), with_default(5))
    provider.queue(call("pay"), say("Done"))
    approval = await lab.approval(turn := await lab.send())
    assert (approval.args, approval_subject(approval)) == ({}, "pay(amount=5)")
    await turn._catch_up()
    await lab.stop()
    await lab.serve(crew("{approval: always}"), with_default(5000))
    await lab.client.approve(approval.id)
    await turn.result()
    assert lab.ledger() == [{"what": "pay", "amount": 5}]


async def test_turns_that_the_first_release_left_waiting_go_on(lab, provider, tmp_path):
    archive = subprocess.run(["git", "archive", FIRST_RELEASE, "steadycrew"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this copy has no history to take the first release from")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(tmp_path / "release", filter="data")
    yaml = """
        agents:
          supervisor: {type: supervisor}
          clerk: {tools: [tools:pay], return_direct: true}
          analyst: {type: graph, graph: 'tools:graph', tools: [tools:pay], return_direct: true}
        policy: {tools: {pay: {approval: always}}}
    """
    lab.write(yaml, {"tools.py": TOOLS + "    import steadycrew; note('loaded', at=steadycrew.__file__)\n"})
    released = await lab.spawn(env={"PYTHONPATH": str(tmp_path / "release"), "PYTHONSAFEPATH": "1"})
    assert lab.ledger("loaded")[0]["at"].startswith(str(tmp_path))
    waiting = []
    for amount, agent in enumerate(("clerk", "analyst")):
        provider.queue(call(f"transfer_to_{agent}", task="Pay"), call("pay", amount=amount))
        turn = await lab.send()
        waiting.append((turn, await lab.approval(turn)))
        # The release dropped a decision that no step waited for, and its history has to replay as it did.
        stray = {"approval_id": f"{turn.turn_id}.unknown", "decision": "approve"}
        await lab.temporal.get_workflow_handle(turn.turn_id).signal("decide", stray)
        await turn._catch_up()
    await lab.kill(released)

    await lab.serve()
    provider.respond = lambda request: "Done"
    for turn, approval in waiting:
        await lab.client.approve(approval.id)
        assert (await turn.result()).output == "Done"
    assert [entry["amount"] for entry in lab.ledger("pay")] == [0, 1]
