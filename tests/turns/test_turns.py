"""Sending turns: their order in a session, their ids, their owners, their events, and stopping them."""

import asyncio
import secrets
import threading
from subprocess import PIPE

import pytest
from temporalio.client import WorkflowExecutionStatus, WorkflowFailureError

from steadycrew.errors import (
    AccessError,
    LimitError,
    ModelError,
    NotFoundError,
    SessionBusyError,
    TurnCancelledError,
    TurnConflictError,
    UnknownCrewError,
    UsageError,
)
from tests.support.desk import DESK, TOOLS, results
from tests.support.forks import start_steadycrew
from tests.support.lab import eventually
from tests.support.provider import call, calls, fail, say

SOLO = "agents: {a: {}}\n"


def echo(request):
    return say(f"re: {request.last[:20]}")


def said(request):
    return [message["content"] for message in request.messages if message["role"] != "system"]


async def test_messages_are_answered_in_order_each_seeing_the_last_even_if_sent_with_no_worker(lab, provider):
    await lab.serve(SOLO)
    await lab.stop()
    provider.respond = echo
    turns = [await lab.send(f"m{n}", session_id="s") for n in range(4)]
    assert [(await turn.state()).status for turn in turns] == ["queued"] * 4
    await lab.serve()
    assert [(await turn.result()).output for turn in turns] == [f"re: m{n}" for n in range(4)]
    assert said(provider.requests[-1]) == ["m0", "re: m0", "m1", "re: m1", "m2", "re: m2", "m3"]


async def test_a_queued_turn_can_be_cancelled_and_the_one_behind_it_still_runs(lab, provider):
    await lab.serve(SOLO)
    release = threading.Event()
    provider.queue(say("first", hold=release), say("third"))
    first, second, third = [await lab.send(f"m{n}", session_id="s") for n in (1, 2, 3)]
    await second.cancel()
    with pytest.raises(TurnCancelledError):
        await second.result()
    release.set()
    assert (await third.result()).output == "third" and said(provider.requests[1]) == ["m1", "first", "m3"]
    with pytest.raises(TurnConflictError, match="already completed"):
        await first.cancel()


async def test_a_busy_session_rejects_if_told_to(lab, provider):
    await lab.serve(DESK + "session: {on_busy: reject}", TOOLS)
    provider.queue(call("refund", order=7, amount=1), say("Done"), say("Now"))
    first, turn_id = await lab.send(session_id="s"), secrets.token_hex(8)
    with pytest.raises(SessionBusyError, match=first.turn_id):
        await lab.send(session_id="s", turn_id=turn_id)
    await lab.client.approve((await lab.approval(first)).id)
    await first.result()
    assert (await lab.run(session_id="s", turn_id=turn_id)).output == "Now"


async def test_a_new_message_interrupts_the_running_turn_and_its_approvals_if_told_to(lab, provider):
    await lab.serve(DESK + "session: {on_busy: interrupt}", TOOLS)
    provider.queue(call("refund", order=7, amount=1), say("Fine"))
    first = await lab.send(session_id="s")
    await lab.approval(first)
    assert (await lab.run("Never mind", session_id="s")).output == "Fine"
    assert (await first.state()).status == "cancelled" and (await lab.client.approvals(lab.name)).items == []
    assert results(provider.requests[1]) == ["This call was not made: the turn ended first."]


async def test_a_cancel_stops_async_work_and_records_what_a_thread_went_on_to_do(lab, provider):
    await lab.serve(DESK, TOOLS)
    provider.queue(calls(("ponder", {}), ("lookup", {"order": 666})), say("Hi"))
    turn = await lab.send(session_id="s")
    await eventually(lambda: len(lab.ledger()) == 2)
    await turn.cancel()
    await eventually(lambda: lab.ledger("ponder stopped"))
    lab.open_gate("finish")
    with pytest.raises(TurnCancelledError):
        await turn.result()
    assert (
        await lab.temporal.get_workflow_handle(turn.turn_id).describe()
    ).status == WorkflowExecutionStatus.CANCELED
    assert (await lab.run(session_id="s")).output == "Hi"
    pondered, looked_up = results(provider.requests[1])
    assert "before its outcome was known" in pondered and looked_up == '{"order": 666, "total": 120}'


@pytest.mark.parametrize("noticed_by", ["the next turn", "the inbox", "a reader"])
async def test_a_terminated_turn_leaves_a_true_record_and_a_usable_session(lab, provider, noticed_by):
    await lab.serve(DESK, TOOLS)
    provider.queue(call("lookup", order=7), call("refund", order=7, amount=1), say("Hi"))
    turn = await lab.send(session_id="s")
    await lab.approval(turn)
    await lab.temporal.get_workflow_handle(turn.turn_id).terminate()
    if noticed_by == "the inbox":
        assert (await lab.client.approvals(lab.name)).items == []
    elif noticed_by == "a reader":
        assert (await lab.events(turn))[-1].status == "cancelled"
    assert (await lab.run(session_id="s")).output == "Hi"
    assert results(provider.requests[2]) == [
        '{"order": 7, "total": 120}',
        "This call was not made: the turn ended first.",
    ]
    assert (await lab.client.approvals(lab.name)).items == []
    with pytest.raises(TurnCancelledError, match="terminated"):
        await turn.result()


async def test_a_turn_id_sent_again_is_the_same_turn_unless_the_request_differs(lab, provider):
    await lab.serve(SOLO)
    provider.respond, turn_id = echo, f"order {secrets.token_hex(4)}/1.é"
    twins = await asyncio.gather(*[lab.send("Once", turn_id=turn_id, user_id="u") for _ in range(5)])
    assert {(await turn.result()).output for turn in twins} == {"re: Once"}
    assert (await lab.run("Once", turn_id=turn_id, user_id="u")).output == "re: Once"
    for changed in ({"message": "Twice"}, {"user_id": "v"}, {"tenant_id": "t"}, {"session_id": "s"}):
        with pytest.raises(TurnConflictError):
            await lab.send(**{"message": "Once", "user_id": "u", **changed}, turn_id=turn_id)
    assert len(provider.requests) == 1


async def test_a_finished_turns_data_expires_and_temporal_still_knows_its_id_and_result(lab, provider):
    await lab.serve(SOLO + "limits: {retention_seconds: 1}")
    provider.respond = echo
    turn = await lab.send("Once", session_id="s")
    await turn.result()

    async def gone():
        return not await lab.redis.keys(f"*{turn.turn_id}*")

    await eventually(gone)
    assert (await lab.run("Once", session_id="s", turn_id=turn.turn_id)).output == "re: Once"
    with pytest.raises(TurnConflictError):
        await lab.send("Twice", session_id="s", turn_id=turn.turn_id)
    assert (await lab.run("Next", session_id="s")).output == "re: Next" and len(provider.requests) == 2


async def test_no_other_user_or_tenant_can_read_a_session_or_add_to_it(lab, provider):
    await lab.serve(SOLO)
    provider.respond = echo
    mine = await lab.run("private", session_id="s", user_id="u", tenant_id="t")
    for user in ("v", None):
        with pytest.raises(AccessError):
            await lab.send(session_id="s", user_id=user, tenant_id="t")
    for reader in ({"user_id": "v", "tenant_id": "t"}, {"user_id": "u"}, {"tenant_id": "other"}):
        with pytest.raises((AccessError, NotFoundError)):
            await lab.client.session(lab.name, "s", **reader)
        handle = lab.client.turn(mine.turn_id, **reader)
        for read in (handle.state(), handle.result(), handle.cancel(), lab.events(handle)):
            with pytest.raises(AccessError):
                await read
        assert (await lab.client.turns(lab.name, **reader)).items == []
    assert len((await lab.client.session(lab.name, "s")).messages) == 2

    await lab.run("same id, other tenant", session_id="s", user_id="u", tenant_id="other")
    assert "private" not in provider.requests[1].text


async def test_bad_requests_are_refused_with_their_cause_and_start_nothing(lab):
    await lab.serve(SOLO)
    refused = [
        ({"message": " \n"}, UsageError, "empty"),
        ({"message": None}, UsageError, "message"),
        ({"message": [{"text": "no type"}]}, UsageError, "content block"),
        ({"session_id": ""}, UsageError, "session id"),
        ({"user_id": 7}, UsageError, "user id"),
        ({"turn_id": "a\nb"}, UsageError, "turn id"),
        ({"tenant_id": "t" * 201}, LimitError, "tenant id"),
        ({"context": {"pool": object()}}, UsageError, "type object"),
        ({"context": {"doc": "x" * 50_000}}, LimitError, "context"),
        ({"message": "x" * 34_000_000}, LimitError, "32 MB"),
        ({"crew_version": "none"}, NotFoundError, "version"),
    ]
    for request, kind, cause in refused:
        with pytest.raises(kind, match=cause):
            await lab.send(**request)
    with pytest.raises(UnknownCrewError, match=f'Did you mean "{lab.name}"'):
        await lab.client.send(lab.name + "x", "Hello")
    assert (await lab.client.turns(lab.name)).items == []


async def test_a_large_message_and_a_large_reply_stay_out_of_the_history(lab, provider):
    await lab.serve(SOLO)
    provider.queue(say("y" * 3_000_000))
    image = {"type": "image", "base64": "QUJD" * 750_000, "mime_type": "image/png"}
    turn = await lab.send([{"type": "text", "text": "x" * 3_000_000}, image])
    assert (await turn.result()).output == "y" * 3_000_000
    text, picture = provider.requests[0].body["messages"][0]["content"]
    assert len(text["text"]) == 3_000_000 and picture["image_url"]["url"].endswith(image["base64"])
    assert len(await lab.history_bytes(turn)) < 30_000


async def test_events_can_be_joined_late_and_resumed(lab, provider):
    await lab.serve(DESK, TOOLS)
    provider.queue(call("lookup", order=7), say("All is well"))
    turn = await lab.send()
    live, late = await lab.events(turn), await lab.events(lab.client.turn(turn.turn_id))
    assert live == late and {event.turn_id for event in live} == {turn.turn_id}
    kinds = [event.type for event in live if event.type != "text"]
    assert kinds == ["step_started", "tool_call", "tool_result", "step_finished", "done"]
    for position in (2, len(live)):
        assert [event async for event in turn.events(after=live[position - 1].id)] == live[position:]
    with pytest.raises(NotFoundError):
        await lab.events(lab.client.turn("no-such-turn"))


async def test_a_turn_started_without_our_client_behaves_the_same(lab, provider):
    await lab.serve(SOLO)
    provider.respond = echo

    def start(request):
        return lab.temporal.execute_workflow(
            "TurnWorkflow", request, id=secrets.token_hex(8), task_queue=f"steadycrew.{lab.name}"
        )

    assert (await start("Plain"))["output"] == "re: Plain"
    await asyncio.gather(*[start({"message": text, "session_id": "s", "user_id": "u"}) for text in "ab"])
    assert len(said(provider.requests[-1])) == 3
    for request, kind in (
        ({"message": "Hi", "session_id": "s"}, "AccessError"),
        ({"mesage": "Hi"}, "UsageError"),
        (7, "UsageError"),
    ):
        with pytest.raises(WorkflowFailureError) as raised:
            await start(request)
        assert raised.value.cause.type == kind


async def test_no_tool_starts_after_a_cancel_that_was_sent_with_no_worker(lab, provider):
    await lab.serve(DESK + "retry: {initial_interval: 3}", TOOLS)
    provider.queue(call("lookup", order=503))
    turn = await lab.send()
    await anext(event async for event in turn.events() if event.type == "retry")
    await lab.stop()
    made = len(lab.ledger())
    await turn.cancel()
    await asyncio.sleep(4)  # Its next attempt is now due.
    await lab.serve()
    with pytest.raises(TurnCancelledError):
        await turn.result()
    assert len(lab.ledger()) == made and (await turn.state()).status == "cancelled"


async def test_a_retry_keeps_its_place_before_a_later_message_which_says_that_it_is_queued(lab, provider):
    await lab.serve(DESK, TOOLS)
    provider.queue(fail(401), call("refund", order=7, amount=1), say("Refunded"), say("Hi"))
    first = await lab.send(session_id="s")
    with pytest.raises(ModelError):
        await first.result()
    await lab.stop()
    await lab.client.retry(first.turn_id)
    command = ["send", lab.name, "Later", "--session", "s"]
    later = await start_steadycrew(*command, env=lab.env, stdout=PIPE, stderr=PIPE)
    lab._processes.append(later)
    await later.stderr.readuntil(f"Queued behind turn {first.turn_id}".encode())
    await lab.serve()
    await lab.client.approve((await lab.approval(first)).id)
    assert ((await first.result()).output, (await later.communicate())[0]) == ("Refunded", b"Hi\n")


async def test_neither_a_refused_attachment_nor_a_huge_turn_spoils_the_session(lab, provider):
    await lab.serve(
        "agents: {a: {tools: [tools:page]}}", {"tools.py": "def page(n: int): return 'x' * 32_000"}
    )
    provider.queue(fail(400), calls(*[("page", {"n": n}) for n in range(9)]), say("Report: 42"), say("42"))
    with pytest.raises(ModelError):
        await lab.run(
            [{"type": "text", "text": "Look"}, {"type": "image", "base64": "QUJD", "mime_type": "image/bmp"}],
            session_id="s",
        )
    await lab.run("Report", session_id="s")
    await lab.run("Shorter", session_id="s")
    look, _, *rest = said(provider.requests[-1])
    assert (look, rest) == ("Look\n\n(An attachment is left out.)", ["Report", "Report: 42", "Shorter"])


async def test_a_scripted_run_answers_nobody_elses_turn_from_its_script(lab, provider):
    await lab.serve(SOLO, {"script.yaml": "a: [{say: From the script}]"})
    await lab.stop()
    provider.queue(say("From the model"))
    real = await lab.send(session_id="s")
    assert (
        await lab.cli("run", lab.folder, "Hello", "--scripted", "--session", "s")
    ).out == "From the script\n"
    assert (await real.result()).output == "From the model"
