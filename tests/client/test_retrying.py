import asyncio
from datetime import UTC, datetime

import pytest

from steadycrew.errors import (
    AccessError,
    ModelError,
    ModelUnavailableError,
    NotFoundError,
    ToolChangedError,
    TurnConflictError,
    UsageError,
)
from tests.support.lab import eventually
from tests.support.provider import call, fail, say

TOOLS = {
    "tools.py": '''
    from ledger import note
    from steadycrew import tool_context

    async def refund(order: str):
        """Refund an order."""
        note("refund", order=order, key=tool_context().idempotency_key)
        return "refunded"
    '''
}


async def failed(lab, provider, **options):
    provider.queue(fail(401))
    turn = await lab.send(**options)
    with pytest.raises(ModelError):
        await turn.result()
    return turn


async def test_one_command_finishes_fifty_turns_after_an_outage_with_fifty_refunds(lab, provider):
    crew = """
    agents: {a: {tools: [tools:refund]}}
    retry: {max_attempts: 1}
    policy: {tools: {refund: {cost_usd: 0.01}}}
    """
    await lab.serve(crew, TOOLS)
    other = await failed(lab, provider)
    after = fail(503)
    provider.respond = lambda sent: after if sent.last == "refunded" else call("refund", order=sent.last)
    outcomes = await asyncio.gather(*(lab.run(f"order {n}") for n in range(50)), return_exceptions=True)
    assert {type(outcome) for outcome in outcomes} == {ModelUnavailableError}

    after, requests = say("Refunded"), len(provider.requests)
    done = await lab.cli("retry", "--all", "--crew", lab.name, "--error", "ModelUnavailableError", "--json")
    assert (done.code, [turn["status"] for turn in done.json["items"]]) == (0, ["completed"] * 50)
    assert sorted(entry["order"] for entry in lab.ledger()) == sorted(f"order {n}" for n in range(50))
    assert len(provider.requests) == requests + 50
    assert (await lab.client.budget(lab.name)).by_tool == {"refund": 0.5}
    assert len((await lab.client.audit(lab.name)).items) == 50
    assert [turn.turn_id for turn in (await lab.client.turns(lab.name, status="failed")).items] == [
        other.turn_id
    ]


async def test_a_retry_keeps_the_decision_and_the_key_of_a_call_that_was_cut_off(lab, provider):
    stuck = TOOLS["tools.py"].replace('return "refunded"', "await __import__('asyncio').Event().wait()")
    crew = """
    agents: {a: {tools: [tools:refund]}}
    policy: {tools: {refund: {approval: always, on_crash: retry, cost_usd: 1}}}
    """
    await lab.serve(crew, {"tools.py": stuck}, worker={"drain_seconds": 0})
    provider.queue(call("refund", order="7"), say("Refunded"))
    turn = await lab.send(session_id=lab.name)
    await lab.client.approve((await lab.approval(turn)).id, by="ops", args={"order": "8"})
    await eventually(lab.ledger)
    await lab.stop()
    await lab.serve(crew, {"tools.py": TOOLS["tools.py"].replace("order: str", "order: str, bank: str")})
    with pytest.raises(ToolChangedError):
        await turn.result()
    await lab.stop()

    await lab.serve(crew, TOOLS)
    done = await lab.cli("retry", turn.turn_id)
    assert (done.code, done.out) == (0, "Refunded\n")
    first, second = lab.ledger()
    assert first == second and first["order"] == "8"
    assert [event.decision for event in (await lab.client.audit(lab.name)).items] == ["edit", "allow"]
    assert (await lab.client.budget(lab.name)).by_tool == {"refund": 1}
    session = await lab.client.session(lab.name, lab.name)
    assert [message.role for message in session.messages] == ["user", "assistant", "tool", "assistant"]


async def test_two_retries_at_once_finish_the_turn_once(lab, provider):
    await lab.serve("agents: {a: {}}")
    turn = await failed(lab, provider)
    provider.queue(say("Done"))
    await asyncio.gather(*(lab.client.retry(turn.turn_id) for _ in range(2)), return_exceptions=True)
    assert (await turn.result()).output == "Done"
    assert len(provider.requests) == 2
    assert [event.status for event in await lab.events(turn, "done")] == ["completed"]


async def test_a_retry_is_refused_once_the_session_has_moved_on(lab, provider):
    await lab.serve("agents: {a: {}}")
    old = await failed(lab, provider, session_id="s", user_id="u1")
    new = await failed(lab, provider, session_id="s", user_id="u1")
    with pytest.raises(AccessError):
        await lab.client.retry(new.turn_id, user_id="u2")
    provider.queue(say("Done"))
    done = await lab.cli("retry", "--all", "--crew", lab.name, "--json")
    assert (done.code, [turn["status"] for turn in done.json["items"]]) == (1, ["failed", "completed"])
    assert "moved on" in done.json["refused"][old.turn_id]["message"]
    with pytest.raises(TurnConflictError, match="Only a failed turn"):
        await lab.client.retry(new.turn_id)
    with pytest.raises(NotFoundError):
        await lab.client.retry("no-such-turn")


async def test_retrying_all_exits_with_3_if_a_turn_then_waits_for_a_person(lab, provider):
    await lab.serve("agents: {a: {tools: [tools:refund]}}\npolicy: {tools: {'*': {approval: always}}}", TOOLS)
    turn = await failed(lab, provider)
    provider.queue(call("refund", order="7"))
    done = await lab.cli("retry", "--all", "--crew", lab.name)
    assert (done.code, done.out.split()) == (3, [turn.turn_id, "waiting"])


async def test_turns_are_found_by_status_error_time_and_owner(lab, provider):
    await lab.serve("agents: {a: {tools: [tools:refund]}}\npolicy: {tools: {'*': {approval: always}}}", TOOLS)
    broken = await failed(lab, provider, user_id="u1")
    between = datetime.now(UTC)
    provider.queue(say("Done"), call("refund", order="7"))
    done = await lab.run(tenant_id="t")
    waiting = await lab.send(session_id="s")
    await lab.approval(waiting)

    async def found(**filters):
        return [turn.turn_id for turn in (await lab.client.turns(lab.name, **filters)).items]

    assert await found(since=between) == [waiting.turn_id, done.turn_id]
    for filters in ({"until": between}, {"error": "ModelError"}, {"status": "failed"}, {"user_id": "u1"}):
        assert await found(**filters) == [broken.turn_id]
    assert await found(status="waiting") == await found(session_id="s") == [waiting.turn_id]
    assert await found(tenant_id="t") == [done.turn_id]
    first = await lab.client.turns(lab.name, limit=2)
    assert await found(cursor=first.next_cursor) == [broken.turn_id]
    with pytest.raises(UsageError, match='Did you mean "ModelError"'):
        await found(error="ModelEror")

    await lab.temporal.get_workflow_handle(waiting.turn_id).terminate()
    listed = await lab.cli("turns", "--crew", lab.name, "--status", "cancelled", "--since", "1h")
    assert [line.split()[0] for line in listed.out.splitlines()] == ["TURN", waiting.turn_id]
