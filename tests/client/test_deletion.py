import secrets

import pytest
from temporalio.service import RPCError

from steadycrew.errors import AccessError, ModelError, NotFoundError, StateLostError, UsageError
from steadycrew.store.session.sessions import SessionData
from tests.support.lab import eventually
from tests.support.provider import call, fail, say

CREW = """
agents: {a: {tools: [tools:keep, tools:refund]}}
policy:
  tools: {'*': {cost_usd: 0.01}, refund: {approval: always}}
  budget: {turn: {limit_usd: 9}, session: {limit_usd: 99}, user: {limit_usd: 99}}
"""
TOOLS = {
    "tools.py": '''
    from steadycrew import tool_context

    async def keep(text: str):
        """Remember something."""
        context = tool_context()
        context.slots.set("note", text)
        context.slots.set("lasting", "kept", tier="long_term")
        await context.session.store_memory(text, text)
        return "kept"

    async def refund(text: str):
        """Refund."""
    '''
}


@pytest.fixture
def mark(provider):
    """A text that is in every id and message of what is to be deleted."""

    def respond(request):
        tool, _, text = request.last.partition(" ")
        return call(tool, text=text) if text else say("Done")

    provider.respond = respond
    return f"mark{secrets.token_hex(4)}"


async def traces(lab, *marks):
    contents = await lab.redis_contents()
    return {key: value for key, value in contents.items() if any(mark in key + value for mark in marks)}


async def runs_of(lab, turn, count):
    async def listed():
        runs = [run async for run in lab.temporal.list_workflows(f"WorkflowId = '{turn.turn_id}'")]
        return len(runs) >= count and [(run.id, run.run_id) for run in runs]

    return await eventually(listed)


async def histories_are_gone(lab, runs):
    async def is_gone(turn_id, run_id):
        try:
            await lab.temporal.get_workflow_handle(turn_id, run_id=run_id).fetch_history()
        except RPCError:
            return True

    for run in runs:
        await eventually(lambda run=run: is_gone(*run), 150)


async def a_session_with_every_kind_of_turn(lab, provider, mark):
    owner = {"session_id": f"s-{mark}", "user_id": "u1"}
    provider.queue(fail(401))
    retried = await lab.send(f"keep {mark}", **owner)
    with pytest.raises(ModelError):
        await retried.result()
    await (await lab.client.retry(retried.turn_id)).result()
    waiting = await lab.send(f"refund {mark}", **owner)
    await lab.approval(waiting)
    return [retried, waiting, await lab.send(f"keep {mark}", **owner)]


async def test_deleting_a_session_cancels_its_turns_and_leaves_only_stripped_audit_events(
    lab, provider, mark
):
    await lab.serve(CREW, TOOLS)
    await lab.run("keep other", session_id="other", user_id="u1")
    turns = await a_session_with_every_kind_of_turn(lab, provider, mark)
    with pytest.raises(AccessError):
        await lab.client.delete_session(lab.name, f"s-{mark}", user_id="u2")

    done = await lab.cli("session", "delete", lab.name, f"s-{mark}", "--json")
    counts = {"sessions": 1, "turns": 3, "cancelled": 2, "histories": 4, "memories": 1, "slots": 1}
    assert done.json == {**counts, "schedules": 0, "audit_events_stripped": 1}
    assert await traces(lab, mark) == {}
    assert [*await traces(lab, *(turn.turn_id for turn in turns))] == [f"sc1:{{crew:{lab.name}}}:audit"]
    kept, stripped = (await lab.client.audit(lab.name)).items
    assert (stripped.tool, stripped.cost_usd, stripped.args, stripped.user_id) == ("keep", 0.01, None, None)
    assert kept.args == {"text": "other"}
    other = await lab.client.session(lab.name, "other")
    assert (other.slots["lasting"], [memory.key for memory in other.memories]) == ("kept", ["other"])
    assert not (await lab.client.approvals(lab.name)).items
    with pytest.raises(NotFoundError):
        await lab.client.delete_session(lab.name, f"s-{mark}")


@pytest.mark.long
async def test_deleting_removes_every_run_from_temporal(lab, provider, mark):
    await lab.serve(CREW + "limits: {max_history_events: 1}", TOOLS)
    turns = await a_session_with_every_kind_of_turn(lab, provider, mark)
    runs = [
        run for turn, count in zip(turns, (3, 2, 1), strict=True) for run in await runs_of(lab, turn, count)
    ]
    assert (await lab.client.delete_session(lab.name, f"s-{mark}")).histories >= len(runs)
    await histories_are_gone(lab, runs)


async def test_deleting_a_user_needs_no_worker_and_spares_their_namesake_in_another_tenant(lab, mark):
    await lab.serve(CREW, TOOLS)
    user = f"user-{secrets.token_hex(4)}"
    await lab.run(f"keep {mark}", user_id=user, tenant_id="acme")
    await lab.approval(await lab.send(f"refund {mark}", user_id=user, tenant_id="acme"))
    await lab.run("keep other", user_id=user, tenant_id="globex")
    await lab.stop()
    with pytest.raises(UsageError, match="acme, globex"):
        await lab.client.delete_user(user)

    done = (await lab.cli("user", "delete", user, "--tenant", "acme", "--json")).json
    assert (done["sessions"], done["turns"], done["cancelled"], done["histories"]) == (2, 2, 1, 2)
    assert await traces(lab, mark) == {}
    assert len(await lab.client.memories(lab.name, user, tenant_id="globex")) == 1
    await lab.client.delete_user(user, tenant_id="globex")
    assert await traces(lab, user) == {}
    assert not await lab.redis_contents(f"*{lab.name}*account:[stu]*")


async def expired(lab, session_id):
    async def is_gone():
        try:
            await lab.client.session(lab.name, session_id)
        except NotFoundError:
            return True

    await eventually(is_gone)


@pytest.mark.parametrize(("gone", "error"), [("*", NotFoundError), ("exchanges", StateLostError)])
async def test_a_session_that_expires_while_it_is_read_is_not_found(lab, mark, monkeypatch, gone, error):
    await lab.serve(CREW, TOOLS)
    await lab.run(f"keep {mark}", session_id=mark)
    read = SessionData.exchanges

    async def expire_and_read(session, *positions):
        await lab.redis.delete(*await lab.redis.keys(session._prefix + gone))
        return await read(session, *positions)

    monkeypatch.setattr(SessionData, "exchanges", expire_and_read)
    with pytest.raises(error):
        await lab.client.session(lab.name, mark)


async def test_what_an_expired_session_left_behind_is_deleted_too(lab, mark):
    await lab.serve(CREW + "session: {ttl_seconds: 0.2}", TOOLS)
    await lab.run(f"keep {mark}", session_id=f"s-{mark}")
    await lab.run(f"keep {mark}", session_id="reused", user_id=mark)
    await expired(lab, f"s-{mark}")
    await expired(lab, "reused")
    successor = await lab.send("refund other", session_id="reused", user_id="u2")
    await lab.approval(successor)

    for done in (await lab.client.delete_session(lab.name, f"s-{mark}"), await lab.client.delete_user(mark)):
        assert (done.turns, done.histories, done.audit_events_stripped) == (1, 1, 1)
    assert await traces(lab, mark) == {}
    assert (await successor.state()).status == "waiting"


async def test_a_workflow_that_has_since_taken_a_turns_id_is_not_deleted(lab, mark):
    await lab.serve("agents: {a: {}}")
    turn = await lab.run(session_id="s")
    theirs = await lab.temporal.start_workflow("Theirs", id=turn.turn_id, task_queue=mark)
    assert (await lab.client.delete_session(lab.name, "s")).histories == 1
    await theirs.terminate()


@pytest.mark.long
@pytest.mark.timeout(900)
async def test_nothing_is_left_of_a_session_of_500_turns(lab, provider, mark):
    await lab.serve("agents: {a: {}}\nsession: {max_turns: 2}")
    turns = [await lab.run(mark, session_id=mark) for _ in range(500)]
    done = await lab.client.delete_session(lab.name, mark)
    assert (done.turns, done.histories) == (500, 500)
    assert await traces(lab, mark, *(turn.turn_id for turn in turns)) == {}
    await histories_are_gone(lab, [(turn.turn_id, None) for turn in turns])
