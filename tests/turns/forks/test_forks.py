"""Forks: what comes from the record, what runs anew, and what is withheld."""

import json
import time

import pytest

from steadycrew.errors import AccessError, ModelError, NotFoundError, OldWorkerError, TurnConflictError
from tests.support.docs import example
from tests.support.provider import call, calls, fail, say
from tests.turns.forks.shop import CREWS, GATE, MENDED, approved, deploy, files, forked, received

READ_ONLY = "policy: {tools: {lookup: {read_only: true}, refund: {approval: 'args.amount > 50'}}}\n"


def origins(turn):
    return [step.origin for step in turn.steps if step.kind != "graph"]


@pytest.mark.parametrize("kind", CREWS)
async def test_a_fork_from_any_step_mends_the_answer_and_refunds_nothing(lab, kind):
    await deploy(lab, kind)
    await lab.run("Refund 1 for 10", session_id="s", user_id="ana")
    turn = await approved(lab, session_id="s", user_id="ana", decision={"args": {"order": 7, "amount": 60}})
    sent = lab.provider.requests[-1]
    await lab.run("Refund 2 for 10", session_id="s", user_id="ana")
    before = await lab.client.session(lab.name, "s")
    await deploy(lab, kind, MENDED)

    for number in [None, *range(1, len(turn.steps) + 1)]:
        asked = len(lab.provider.requests)
        fork = await forked(lab, turn, at=number)
        assert fork.output == turn.output.replace("50 days", "5 days") != turn.output
        assert (fork.forked_from, fork.user_id, fork.slots) == (turn.turn_id, "ana", {"refunded": [1, 7]})
        copied = 0 if kind == "graph" or number is None else number - 1
        assert origins(fork).count("copied") == copied and fork.withheld == []
        new_calls = [step for step in turn.steps[copied:] if step.kind == "model"]
        assert len(lab.provider.requests) - asked == fork.usage.model_calls == len(new_calls)
        # Its past is the original's: it has the first turn, and nothing of the third.
        texts = [[text for _, text, _, _ in received(one)[1:]] for one in (sent, lab.provider.requests[-1])]
        assert texts[0] == texts[1]
        assert await lab.client.request(fork.turn_id, "last") != await lab.client.request(
            turn.turn_id, "last"
        )

    assert [(one["order"], one["amount"]) for one in lab.ledger()] == [(1, 10), (7, 60), (2, 10)]
    assert await lab.client.turn(turn.turn_id).state() == turn
    assert await lab.client.session(lab.name, "s") == before
    assert (await lab.client.session(lab.name, fork.session_id)).turns == 2


@pytest.mark.parametrize("kind", ["llm", "graph"])
async def test_each_record_is_used_once_and_other_calls_are_withheld(lab, kind):
    await deploy(lab, kind, extra=READ_ONLY)
    lab.provider.queue(call("refund", order=7, amount=10), say("Done"))
    turn = await lab.run()
    same = ("refund", {"order": "7", "amount": 10.0, "reason": "none"})
    others = [("refund", {"order": 7, "amount": 99}), ("lookup", {"order": 7})]
    lab.provider.queue(calls(same), calls(same, *others), say("Done"))
    handle = await lab.client.fork(turn.turn_id)
    fork = await handle.result()

    results = [
        message["content"] for message in lab.provider.requests[-1].messages if message["role"] == "tool"
    ]
    assert results[0] == "Refunded 10 of order 7." and results[3] == '{"order": 7}'
    assert all(text.startswith("The call was not made. It was withheld") for text in results[1:3])
    assert sorted(one.args["amount"] for one in fork.withheld) == [10, 99]
    assert [one["what"] for one in lab.ledger()] == ["refund", "lookup"]
    assert len(await lab.events(handle, "warning")) == 2 and not await lab.events(handle, "approval")


async def test_a_rejection_stands_and_a_new_ban_holds(lab):
    await deploy(lab, "llm")
    turn = await lab.send("Refund 7 for 80")
    await lab.client.reject((await lab.approval(turn)).id, by="dana", reason="Too late")
    rejected, made = await turn.result(), await lab.run("Refund 8 for 10")
    for live in (False, True):
        assert "rejected by dana: Too late" in (await forked(lab, rejected, live=live)).output

    audited = len((await lab.client.audit(lab.name)).items)
    await deploy(lab, "llm", extra="policy: {tools: {refund: {allow: false}}}")
    assert "doesn't allow" in (await forked(lab, made)).output
    assert len(lab.ledger()) == 1 and len((await lab.client.audit(lab.name)).items) == audited


async def test_another_model_stays_on_the_crews_server_and_a_failed_step_can_be_forked(lab):
    await deploy(lab, "llm", extra=f"model: {lab.provider.model('openai', 'gpt-5-mini', {'seed': 7})}")
    lab.provider.queue(call("refund", order=7, amount=10), fail(401))
    with pytest.raises(ModelError) as failure:
        await lab.run()
    turn = failure.value.turn

    done = await lab.cli("fork", turn.turn_id, "--at", "last", "--model", "openai:gpt-5", "--json")
    assert (done.code, done.json["forked_from"], done.json["forked_at"]) == (0, turn.turn_id, "1-clerk/2")
    assert [one.model for one in lab.provider.requests] == ["gpt-5-mini", "gpt-5-mini", "gpt-5"]
    assert lab.provider.requests[-1].body["seed"] == 7
    assert "other code runs, and models are charged" in done.err
    models = [(await lab.client.request(done.json["turn_id"], step)).model for step in (1, 3)]
    assert models == ["openai:gpt-5-mini", "openai:gpt-5"] and len(lab.ledger()) == 1


async def test_a_fork_is_refused_with_the_reason(lab):
    await deploy(lab, "supervisor")
    await lab.run(session_id="s", user_id="ana")
    turn = await lab.run("Find 7", session_id="s", user_id="ana")
    with pytest.raises(AccessError):
        await lab.client.fork(turn.turn_id, user_id="bo")
    with pytest.raises(NotFoundError, match="Give a number from 1 to 4"):
        await lab.client.fork(turn.turn_id, at=0)
    await lab.stop()
    with pytest.raises(TurnConflictError, match="no worker serves"):
        await lab.client.fork(turn.turn_id)

    await lab.serve("agents: {boss: {type: supervisor}, clerk: {}}")
    with pytest.raises(TurnConflictError, match='gives "clerk" no tool "lookup". Fork it from an earlier'):
        await lab.client.fork(turn.turn_id, at=3)
    await lab.stop()
    edges = "topology: {edges: [{from_agent: boss, to_agent: other}]}"
    await lab.serve(CREWS["supervisor"] + "  other: {}\n" + edges, files())
    with pytest.raises(TurnConflictError, match='doesn.t let "boss" transfer to "clerk"'):
        await lab.client.fork(turn.turn_id, at=2)
    await lab.redis.zadd(f"sc1:{{crew:{lab.name}}}:workers", {"released": 1e12})
    with pytest.raises(OldWorkerError, match="uses forks.*released"):
        await lab.client.fork(turn.turn_id)
    await lab.redis.delete(*await lab.redis.keys("*{session:*"))
    with pytest.raises(TurnConflictError, match="its session has expired"):
        await lab.client.fork(turn.turn_id)
    assert len((await lab.client.turns(lab.name)).items) == 2


async def test_a_fork_is_sent_once_and_is_deleted_with_its_original(lab):
    await deploy(lab, "graph", extra=GATE)
    turn = await lab.run("Marker-7731", user_id="ana")
    fork = await forked(lab, turn, fork_id="again")
    assert await forked(lab, turn, fork_id="again") == fork
    with pytest.raises(TurnConflictError, match="is taken"):
        await lab.client.fork(turn.turn_id, fork_id="again", model="openai:gpt-5")
    await forked(lab, fork)
    assert await lab.redis.ttl((await lab.redis.keys(f"*{fork.session_id}*:exchanges"))[0]) > 0

    assert (await lab.client.delete_session(lab.name, turn.session_id)).turns == 3
    assert not [
        key for key, text in (await lab.redis_contents()).items() if "Marker" in text or "fork-" in key
    ]


async def test_the_manuals_example(lab, capsys):
    await deploy(lab, "llm")
    turn = await lab.run("Find 7")
    await deploy(lab, "llm", MENDED)
    code = {}
    exec(example("forks.md", "fork"), code)
    assert (await code["try_again"](lab.client, turn.turn_id)).output == '{"order": 7} Refunds take 5 days.'
    assert "Refunds take 50 days." in capsys.readouterr().out

    await deploy(lab, "llm", extra=example("forks.md", "read-only"))
    assert (await forked(lab, turn, message="Find 8")).withheld == []
    assert [one["order"] for one in lab.ledger()] == [7, 8]


async def test_a_slot_that_was_written_many_times_has_the_value_that_it_had_at_the_step(lab):
    await deploy(lab, "llm", extra="")
    await lab.run("Refund 1 for 10", session_id="s")
    lab.provider.queue(*(call("refund", order=order, amount=10) for order in (2, 3, 4)), say("Done"))
    turn = await lab.run(session_id="s")
    lab.provider.respond = lambda request: "Stop"
    forks = [await forked(lab, turn, at=step) for step in (1, 3, 5, 7)]
    assert [fork.slots["refunded"] for fork in forks] == [[1], [1, 2], [1, 2, 3], [1, 2, 3, 4]]
    assert (await forked(lab, forks[2], at=3)).slots == {"refunded": [1, 2]}


async def test_a_copied_step_has_its_whole_result_and_no_other_turns_request(lab):
    await deploy(lab, "llm", extra="limits: {max_tool_result_chars: 100}")
    lab.provider.queue(call("lookup", order=10**300), "Done", "Done")
    turn = await lab.run(tenant_id="acme")
    fork = await forked(lab, turn, at=3)
    assert fork.steps[1].tool_results[0].text == f'{{"order": {10**300}}}'

    # The original has expired, and a later turn has its id.
    head = f"sc1:{{turn:{turn.turn_id}}}:head"
    ticket = json.loads(await lab.redis.hget(head, "ticket")) | {
        "tenant_id": "other",
        "created_at": time.time(),
    }
    await lab.redis.hset(head, "ticket", json.dumps(ticket))
    with pytest.raises(NotFoundError, match="copied from a turn that has expired"):
        await lab.client.request(fork.turn_id, 1, tenant_id="acme")
