"""Waits, questions and rules at the command line."""

import re
import shlex
import signal

from tests.support.desk import results
from tests.support.payments import CLERK, CODE, deliver, waits_of
from tests.support.provider import call, calls, say
from tests.support.terminal import Terminal

RULES = "policy: {tools: {wire: {approval: [{role: finance, count: 2, not_requester: true}]}}}"


def printed(command, text):
    """The arguments of the first such command that `text` tells the user to run."""
    return shlex.split(re.search(rf"^ +steadycrew ({command} .*)", text, re.M)[1])


async def test_with_no_terminal_a_wait_exits_with_3_and_says_how_to_deliver(lab, provider):
    await lab.serve(CLERK + "policy: {tools: {wire: {approval: always}}}", CODE)
    provider.queue(calls(("pay", {"invoice": 7}), ("wire", {"amount": 1})), say("Paid"))
    left = await lab.cli("send", lab.name, "Pay", "--tenant", "acme", "--approve", "--json")
    assert left.code == 3 and left.json["waits"][0]["key"] == "payment:7" and left.json["approvals"] == []
    command = [word.replace("JSON", '{"paid": true}') for word in printed("deliver", left.err)]
    assert f"Delivered to {left.json['turn_id']}" in (await lab.cli(*command)).out
    finished = await lab.cli(*printed("watch", left.err))
    assert (finished.code, finished.out) == (0, "Paid\n") and "payment:7 was delivered" in finished.err


async def test_approve_answers_no_question_and_meets_no_rule(lab, provider):
    await lab.serve(CLERK + RULES, CODE)
    provider.queue(calls(("ask_user", {"question": "Sure?"}), ("wire", {"amount": 5})), say("Sent"))
    left = await lab.cli(
        "send", lab.name, "Pay", "--user", "u", "--tenant", "acme", "--approve", "--role", "finance"
    )
    assert left.code == 3 and "clerk asks: Sure?" in left.err and "Needs 2 people in finance" in left.err
    assert (await lab.cli(*printed("answer", left.err)[:-1], "42")).code == 0

    vote = [word.replace("NAME", "one") for word in printed("approve", left.err)]
    assert "It still needs 1 person in finance" in (await lab.cli(*vote)).out
    inbox = await lab.cli("approvals", "--crew", lab.name, "--role", "finance")
    assert re.search(r"acme +u +clerk +tool .* 1 person in finance, not the requester +wire", inbox.out)
    assert (
        'Did you mean "finance"' in (await lab.cli("approvals", "--crew", lab.name, "--role", "finanse")).err
    )
    await lab.client.approve(vote[1], by="two", roles=["finance"], args={"amount": 6})
    unseen = await lab.cli(*vote)
    assert unseen.code == 1 and "wire(amount=6" in unseen.err and "--revision 1" in unseen.err
    assert (await lab.cli(*vote, "--revision", "1")).code == 0
    await lab.client.turn(printed("watch", left.err)[1]).result()
    assert results(provider.requests[1]) == [
        "42",
        '(The approver changed the arguments to {"amount": 6}.)\nsent 6',
    ]


async def test_a_terminal_asks_a_question_votes_and_sees_a_wait_out(lab, provider):
    await lab.serve(CLERK + RULES, CODE)
    provider.queue(call("ask_user", question="Which?", choices=["Old", "New"]), call("wire", amount=5))
    provider.queue(call("pay", invoice=7), say("Paid"))
    turn = await lab.send(user_id="u")
    terminal = await Terminal().start(lab, "watch", turn.turn_id, "--by", "one", "--role", "finance")
    for text in ("clerk asks: Which?", "2. New", "> "):
        await terminal.shows(text)
    terminal.type("Both\n")
    await terminal.shows("must be one of")
    terminal.type("2\n")
    await terminal.shows("Approve?")

    approval = await lab.approval(turn)
    await lab.client.approve(approval.id, by="two", roles=["finance"], args={"amount": 6})
    for text in ("wire(amount=6", "who edited it", "Approve?"):
        await terminal.shows(text)
    terminal.type("y\n")
    await terminal.shows("waits for payment:7")
    await waits_of(turn)
    await lab.client.deliver(lab.name, "payment:7", "ok")
    await terminal.shows("completed")
    assert await terminal.process.wait() == 0 and results(provider.requests[-1])[0] == "New"


async def test_a_piped_chat_takes_its_next_line_as_the_answer(lab, provider):
    provider.queue(call("ask_user", question="Which?"), say("Noted"), say("Bye"))
    chat = await lab.cli("run", lab.write(CLERK, CODE), stdin=b"Pay it\nThe old one\nThanks\n")
    assert (chat.code, chat.out) == (0, "Noted\nBye\n") and results(provider.requests[1]) == ["The old one"]


async def test_run_says_how_to_finish_a_turn_that_a_tool_has_started(lab):
    run = await lab.cli("run", "configs/payables", "Pay INV-103", "--scripted", "--tenant", lab.name)
    assert run.code == 0 and "which a tool started, hasn't ended" in run.err
    resumed = await lab.cli(*printed("run", run.err))
    assert resumed.code == 3 and "Needs 1 person in finance" in resumed.err


async def test_what_was_typed_before_a_prompt_appeared_does_not_decide_it(lab, provider):
    await lab.serve(CLERK + "policy: {tools: {wire: {approval: always}}}", CODE)
    provider.queue(call("pay", invoice=7), call("wire", amount=1), call("wire", amount=9999), say("Done"))
    turn = await lab.send()
    terminal = await Terminal().start(lab, "watch", turn.turn_id)
    await terminal.shows("waits for payment:7")
    terminal.type("y\n")
    await deliver(lab)
    for text in ("has been ignored", "wire(amount=1", "Approve?"):
        await terminal.shows(text)
    terminal.type("y")
    await lab.client.reject((await lab.approval(turn)).id, by="colleague")
    for text in ("Approval needed, for clerk: wire(amount=9999", "Approve?"):
        await terminal.shows(text)
    terminal.type("\n")
    await terminal.shows("Approve?")
    terminal.process.send_signal(signal.SIGINT)
    await terminal.shows(f"steadycrew watch {turn.turn_id}")
    assert lab.ledger("wire") == [] and (await turn.state()).status == "waiting"


async def test_a_reopened_chat_asks_its_open_question_again(lab, provider):
    provider.queue(call("ask_user", question="How many?", choices=["2", "1", "5"]), say("Noted"))
    chat = ("run", lab.write(CLERK, CODE), "--session", "chat")
    assert (await lab.cli(*chat, stdin=b"Order some\n")).code == 3
    terminal = await Terminal().start(lab, *chat)
    for text in ("clerk asks: How many?", "- 5", "> "):
        await terminal.shows(text)
    terminal.type("3\n")
    await terminal.shows("must be one of")
    terminal.type("1\n")
    await terminal.shows("completed")
    assert results(provider.requests[1]) == ["1"]


async def test_deliver_wants_a_value_and_names_the_turns_that_it_came_too_late_for(lab, provider):
    await lab.serve(CLERK, CODE)
    provider.queue(call("pay", invoice=7, seconds=0.1), say("Unsure"), call("pay", invoice=7))
    timed_out = await lab.run()
    cancelled = await lab.send()
    await waits_of(cancelled)
    assert "is cancelled" in (await lab.cli("cancel", cancelled.turn_id)).out
    assert (await lab.cli("deliver", lab.name, "payment:7")).code == 2
    late = await lab.cli("deliver", lab.name, "payment:7", "--value", "null", "--json")
    assert late.json["too_late_for"] == sorted([timed_out.turn_id, cancelled.turn_id])
    assert (late.json["turns"], late.json["repeated"]) == ([], False) and "Too late for" in late.err
