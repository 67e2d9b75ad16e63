import pytest

from steadycrew.errors import ModelOutputError, ToolChangedError
from tests.support.desk import DESK, TOOLS, results
from tests.support.lab import eventually
from tests.support.provider import call, calls, fail, say

FREE = "agents: {billing: {tools: [tools:refund, tools:lookup, tools:ponder]}}\n"


async def test_a_charge_is_not_repeated_when_the_next_model_call_is_retried(lab, provider):
    await lab.serve(FREE, TOOLS)
    provider.queue(call("refund", order=7, amount=10), fail(500), fail(503), say("Done"))
    result = await lab.run()
    assert (result.output, len(lab.ledger("refund")), len(provider.requests)) == ("Done", 1, 4)
    assert (result.usage.model_calls, result.usage.tool_calls) == (2, 1)
    assert [step.kind for step in result.steps] == ["model", "tool", "model"]
    assert [message.role for message in result.messages] == ["user", "assistant", "tool", "assistant"]


async def test_one_tool_that_raises_leaves_the_others_their_results(lab, provider):
    await lab.serve(FREE, TOOLS)
    provider.queue(calls(*[("lookup", {"order": order}) for order in (1, 404, 3)]), say("Done"))
    await lab.run()
    assert results(provider.requests[1]) == [
        '{"order": 1, "total": 120}',
        "LookupError: no such order",
        '{"order": 3, "total": 120}',
    ]
    assert len(lab.ledger("lookup")) == 3


async def test_the_calls_of_one_reply_run_side_by_side(lab, provider):
    meet = """
    import threading
    barrier = threading.Barrier(40)
    def meet(n: int) -> int:
        barrier.wait(50)
        return n
    """
    await lab.serve("agents: {a: {tools: [tools:meet]}}", {"tools.py": meet})
    provider.queue(calls(*[("meet", {"n": n}) for n in range(40)]), say("Done"))
    await lab.run()
    assert results(provider.requests[1]) == [str(n) for n in range(40)]


@pytest.mark.parametrize(
    "reply",
    [
        calls(("refund", '{"order": 7, "amount": ')),
        calls(("refund", '{"order":7,"amount":12')),
        calls(("refund", '{"order":7,"amount":12'), finish="length"),
        calls(("refund", '{"order":7,"amount":12}'), finish="length"),
        calls(("refund", '{"order":7,"amount":NaN}')),
        calls(("refund", "[7, 12]")),
        calls(("refund", {"order": "seven", "amount": 12})),
        calls(("refund", {"order": 7, "amount": 12, "currency": "EUR"})),
        calls(("re fund!", {"order": 7, "amount": 12})),
    ],
)
async def test_a_call_that_is_broken_never_runs_and_is_corrected_only_so_often(lab, provider, reply):
    await lab.serve(FREE, TOOLS)
    provider.respond = lambda request: reply
    with pytest.raises(ModelOutputError, match="3 replies in a row"):
        await lab.run()
    assert (lab.ledger(), len(provider.requests)) == ([], 3)


async def test_a_corrected_call_runs(lab, provider):
    await lab.serve(FREE, TOOLS)
    provider.queue(call("refnd", order=7, amount=1), call("refund", order=7, amount=1), say("Done"))
    await lab.run()
    assert 'Did you mean "refund"?' in provider.requests[1].last
    assert len(lab.ledger("refund")) == 1


async def test_calls_that_share_a_provider_id_each_have_their_own_approval_and_key(lab, provider):
    await lab.serve(DESK, TOOLS)
    both = calls(("refund", {"order": 1, "amount": 1}), ("refund", {"order": 2, "amount": 2}), id="same")
    provider.queue(both, call("refund", order=3, amount=3).but(id="same"), say("Done"))
    turn = await lab.send()
    for count in (2, 1):
        for approval in await lab.approvals(turn, count):
            await lab.client.approve(approval.id)
    await turn.result()
    assert len({entry["key"] for entry in lab.ledger("refund")}) == 3
    assert results(provider.requests[-1]) == [f"refunded {n} of {n}" for n in (1, 2, 3)]


ODD = """
import datetime, decimal
from pydantic import BaseModel

class Order(BaseModel):
    id: int

def give(what: str):
    loop = []
    loop.append(loop)
    return {
        "large": lambda: "x" * 3_000_000,
        "huge": lambda: "x" * 17_000_000,
        "bytes": lambda: b"\\xff\\x00",
        "date": lambda: {"on": datetime.date(2030, 1, 31), "sum": decimal.Decimal("1.10")},
        "model": lambda: Order(id=1),
        "object": object,
        "loop": lambda: loop,
        "surrogate": lambda: "a\\ud800b",
        "nothing": lambda: "",
        "exit": lambda: exit(1),
        "stop": lambda: next(iter([])),
    }[what]()
"""


async def test_any_result_is_kept_or_refused_by_name_and_never_retried(lab, provider):
    await lab.serve("agents: {a: {tools: [tools:give]}}", {"tools.py": ODD})
    expected = {
        "huge": "give ran, but its result is 16 MB, over the limit",
        "bytes": "base64:/wA=",
        "date": '{"on": "2030-01-31", "sum": "1.10"}',
        "model": '{"id": 1}',
        "object": "give ran, but its result can't be passed on: a value of type object",
        "loop": "refers to itself",
        "surrogate": "a\ufffdb",
        "nothing": "(no output)",
        "exit": "SystemExit",
        "stop": "StopIteration",
    }
    provider.queue(calls(*[("give", {"what": what}) for what in expected]), say("Done"))
    turn = await lab.send()
    await turn.result()
    for wanted, found in zip(expected.values(), results(provider.requests[1]), strict=True):
        assert wanted in found
    assert not await lab.events(turn, "retry")


async def test_a_large_result_is_stored_whole_and_cut_for_the_model_and_the_history(lab, provider):
    await lab.serve("agents: {a: {tools: [tools:give]}}", {"tools.py": ODD})
    provider.queue(call("give", what="large"), say("Done"))
    turn = await lab.send(session_id="s")
    result = await turn.result()
    assert provider.requests[1].last.endswith("[cut: 32,000 of 3,000,000 characters shown]")
    assert len(result.messages[2].text) == 3_000_000
    assert len((await lab.client.session(lab.name, "s")).messages[2].text) == 3_000_000
    assert len(await lab.history_bytes(turn)) < 100_000


async def test_a_retryable_error_repeats_the_call_with_its_key(lab, provider):
    await lab.serve(FREE, TOOLS)
    provider.queue(call("lookup", order=503), say("Done"))
    turn = await lab.send()
    await turn.result()
    assert len(lab.ledger()) == 3 and len({entry["key"] for entry in lab.ledger()}) == 1
    assert [event.attempt for event in await lab.events(turn, "retry")] == [2, 3]
    assert results(provider.requests[1]) == ['{"order": 503, "total": 120}']


async def test_a_tool_that_always_times_out_is_stopped_and_given_up(lab, provider):
    await lab.serve(FREE + "timeout: {tool_call_seconds: 0.2}", TOOLS)
    provider.queue(call("ponder"), say("Sorry"))
    await lab.run()
    assert len(lab.ledger("ponder")) == len(lab.ledger("ponder stopped")) == 3
    assert "timed out after 0.2 s" in provider.requests[1].last


async def test_a_gated_tool_that_times_out_asks_and_its_late_result_withdraws_the_question(lab, provider):
    await lab.serve(DESK + "timeout: {tool_call_seconds: 0.3}", TOOLS)
    provider.queue(call("refund", order=666, amount=1), say("Done"))
    turn = await lab.send()
    await lab.client.approve((await lab.approval(turn)).id)
    unknown = await lab.approval(turn)
    assert unknown.kind == "unknown_outcome"
    lab.open_gate("finish")
    assert (await turn.result()).output == "Done"
    assert (await lab.events(turn, "approval_resolved"))[-1].decision == "withdraw"
    assert results(provider.requests[1]) == ["refunded 1 of 666"] and len(lab.ledger()) == 1
    assert (await lab.client.approvals(lab.name)).items == []


async def test_a_result_that_comes_after_the_turn_has_gone_on_is_added_to_its_steps(lab, provider):
    await lab.serve(DESK + "timeout: {tool_call_seconds: 0.3}", TOOLS)
    provider.queue(call("refund", order=666, amount=1), say("Done"))
    turn = await lab.send()
    await lab.client.approve((await lab.approval(turn)).id)
    await lab.client.approve((await lab.approval(turn)).id, value="not paid")
    before = await turn.result()
    lab.open_gate("finish")

    async def late_results():
        said = [result.text for step in (await turn.state()).steps for result in step.tool_results]
        return [text for text in said if "came after" in text]

    assert (await eventually(late_results))[0].endswith("refunded 1 of 666")
    assert (await turn.state()).messages == before.messages
    assert "supplied its result" in (await lab.client.audit(lab.name)).items[-1].reason


async def test_a_tool_sees_who_asks_and_the_workers_resources_and_no_model_sees_the_context(lab, provider):
    from contextlib import asynccontextmanager

    @asynccontextmanager
    async def lifespan():
        yield {"pool": "open"}

    who = """
    from langchain_core.tools import tool
    from steadycrew import tool_context
    @tool
    async def who() -> list:
        "Say who asks."
        call = tool_context()
        plan = call.context.pop("plan")
        return [call.session_id, call.user_id, call.tenant_id, call.agent, call.resources, len(plan)]
    """
    await lab.serve("agents: {a: {tools: [tools:who]}}", {"tools.py": who}, worker={"lifespan": lifespan})
    provider.queue(call("who"), call("who"), say("Done"))
    await lab.run(session_id="s", user_id="u", tenant_id="t", context={"plan": "platinum"})
    assert results(provider.requests[2]) == ['["s", "u", "t", "a", {"pool": "open"}, 8]'] * 2
    assert "platinum" not in str([request.body for request in provider.requests])


async def test_a_tool_that_no_longer_takes_a_waiting_calls_arguments_does_not_run(lab, provider):
    await lab.serve(DESK, TOOLS)
    provider.queue(call("refund", order=7, amount=10), say("Done"))
    turn = await lab.send()
    approval = await lab.approval(turn)
    await lab.stop()
    await lab.serve(DESK, {"tools.py": TOOLS["tools.py"].replace("amount: float", "cents: int")})
    await lab.client.approve(approval.id)
    with pytest.raises(ToolChangedError, match='"refund" takes other arguments'):
        await turn.result()
    assert lab.ledger() == []

    await lab.stop()
    await lab.serve(DESK, {"tools.py": TOOLS["tools.py"].replace("Refund an order.", "Pay back.")})
    assert (await (await lab.client.retry(turn.turn_id)).result()).output == "Done"
    await eventually(lambda: len(lab.ledger("refund")) == 1)


async def test_arguments_with_names_that_langchain_uses_itself_arrive_as_they_were_approved(lab, provider):
    code = """
    from pydantic import BaseModel
    class Host(BaseModel):
        name: str
    def deploy(host: Host, config: str = "production", callbacks: int = 0, args: list[str] = [], **more):
        return [host.name, config, callbacks, args, more]
    async def check(config: dict):
        return config
    """
    await lab.serve(
        "agents: {a: {tools: [tools:deploy, tools:check]}}\npolicy: {tools: {deploy: {approval: always}}}",
        {"tools.py": code},
    )
    given = {"host": {"name": "web"}, "config": "staging", "callbacks": 2, "args": ["-v"], "region": "eu"}
    provider.queue(calls(("deploy", given), ("check", {"config": {"a": 1}})), say("Done"))
    turn = await lab.send()
    await lab.client.approve((await lab.approval(turn)).id)
    await turn.result()
    assert results(provider.requests[1]) == ['["web", "staging", 2, ["-v"], {"region": "eu"}]', '{"a": 1}']


async def test_a_call_that_is_cut_off_each_time_is_not_granted_by_a_flag_or_asked_about_for_ever(
    lab, provider
):
    rules = "policy: {tools: {ponder: {approval: always, timeout_seconds: 0.1}}}\nretry: {max_attempts: 2}"
    await lab.serve(FREE + rules, TOOLS)
    provider.queue(call("ponder"), say("Sorry"))
    waiting = await lab.cli("send", lab.name, "Think", "--approve", "--json")
    assert (waiting.code, waiting.json["approvals"][0]["kind"], len(lab.ledger("ponder"))) == (
        3,
        "unknown_outcome",
        1,
    )
    turn = lab.client.turn(waiting.json["turn_id"])
    async for event in turn.events():
        if event.type == "approval" and event.approval.kind == "unknown_outcome":
            await lab.client.approve(event.approval.id)
    assert (await turn.result()).output == "Sorry" and len(lab.ledger("ponder")) == 3
