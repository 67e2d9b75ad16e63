"""The commands, run as a user runs them."""

import asyncio
import json
import re
import shlex
import signal
import sqlite3
import sys

import psutil
import pytest

from steadycrew.worker.local.processes import free_ports
from tests.support.desk import DESK, TOOLS
from tests.support.lab import clean_environment, eventually, run_command, run_python, run_steadycrew
from tests.support.provider import call, fail, say
from tests.support.terminal import Terminal

STEADYCREW = (sys.executable, "-m", "steadycrew")


def refunds(home):
    with sqlite3.connect(home / "support.db") as database:
        return database.execute("SELECT order_id, cents, approved_by FROM refunds").fetchall()


def processes_of(home):
    return [
        one for one in psutil.process_iter(["cmdline"]) if str(home) in " ".join(one.info["cmdline"] or ())
    ]


async def test_the_main_job_waits_across_restarts_of_everything_and_refunds_once(tmp_path):
    env = clean_environment(STEADYCREW_HOME=str(tmp_path))
    waiting = await run_command(
        *STEADYCREW, "run", "configs/support", "Refund order 1042", "--scripted", env=env
    )
    assert (waiting.code, waiting.out, refunds(tmp_path), processes_of(tmp_path)) == (3, "", [], [])
    assert "supervisor → billing" in waiting.err and "Temporal UI" in waiting.err

    approve, _, finish = [shlex.split(line) for line in re.findall(r"^  steadycrew (.*)", waiting.err, re.M)]
    sent = await run_steadycrew(*approve, "--by", "ops", env=env)
    assert sent.code == 0 and "unconfirmed" in sent.out
    done = await run_steadycrew(*finish, "--json", env=env)
    assert (done.code, done.json["status"]) == (0, "completed") and "refunded $129.00" in done.json["output"]
    assert (refunds(tmp_path), processes_of(tmp_path)) == ([(1042, 12900, "ops")], [])


async def test_a_chat_on_a_terminal_streams_asks_for_approval_and_cancels_on_ctrl_c(lab, provider):
    provider.queue(
        fail(500), call("refund", order=7, amount=10), say("Paid \x1b]0;title\x07[bold]back"), call("ponder")
    )
    terminal = await Terminal().start(lab, "run", str(lab.write(DESK, TOOLS)))
    await terminal.shows("> ")
    terminal.type("Refund order 7\n")
    for text in ("billing", "retry in", "refund(order=7, amount=10)", "Approve?"):
        await terminal.shows(text)
    terminal.type('e {"order": 7}\n')
    await terminal.shows("refused")
    terminal.type('e {"order": 7, "amount": 4}\n')
    await terminal.shows("completed")
    assert [entry["amount"] for entry in lab.ledger()] == [4]
    assert b"\x1b]" not in terminal.screen and terminal.screen.count(b"[bold]back") == 1

    terminal.type("Think\n")
    await eventually(lambda: lab.ledger("ponder"))
    terminal.process.send_signal(signal.SIGINT)
    await terminal.shows("cancelled in")
    assert await terminal.process.wait() == 1 and "Refund order 7" in provider.requests[-1].text


async def test_the_support_crew_runs_on_a_provider_and_its_other_agents_do_their_work(
    lab, provider, tmp_path
):
    provider.queue(
        call("transfer_to_billing", task="Refund"), call("refund", order=1043, amount=74), say("Refunded")
    )
    model = ["--model", "any-model", "--base-url", provider.url]
    done = await lab.cli(
        "run", "configs/support", "-", *model, "--approve", "--by", "ops", stdin=b"Refund order 1043"
    )
    assert (done.code, done.out, refunds(tmp_path / "home")) == (0, "Refunded\n", [(1043, 7400, "ops")])

    chat = await lab.cli(
        "run", "configs/support", "--scripted", stdin=b"Hi\nHi\nHow are sales?\nA refund!\nSing a song\n"
    )
    hello, again, sales, hint = chat.out.splitlines()
    assert 'Try "Refund order 1042"' in hint
    assert (
        hello.startswith("Hello!") and again.startswith("Hello again!") and "1 refunded for $74.00" in sales
    )
    assert chat.code == 1 and "The script has no reply" in chat.err


async def test_a_served_turn_is_sent_shown_decided_watched_and_cancelled(lab, provider, tmp_path):
    await lab.serve(DESK, TOOLS)
    provider.queue(
        call("refund", order=7, amount=10), call("refund", order=8, amount=10), say("Done"), call("ponder")
    )
    (tmp_path / "note.txt").write_text("The parcel was wet", encoding="utf-16")
    sent = await lab.cli(
        "send",
        lab.name,
        "Refund",
        "--session",
        "s",
        "--user",
        "u",
        "--attach",
        tmp_path / "note.txt",
        "--json",
    )
    turn, (first,) = sent.json["turn_id"], sent.json["approvals"]
    assert (sent.code, sent.json["status"]) == (3, "waiting") and "The parcel was wet" in provider.requests[
        0
    ].last
    listed, shown = await asyncio.gather(lab.cli("approvals", "--crew", lab.name), lab.cli("show", turn))
    assert (
        first["id"] in listed.out and "refund(order=7, amount=10)" in listed.out and "is waiting" in shown.out
    )

    assert (await lab.cli("approve", first["id"], "--args", '{"order": 7, "amount": 2}', "--json")).json[
        "confirmed"
    ]
    late, watched = await asyncio.gather(lab.cli("reject", first["id"]), lab.cli("watch", turn, "--json"))
    assert late.code == 1 and "already approved" in late.err and watched.code == 3
    assert (await lab.cli("reject", watched.json["approvals"][0]["id"], "--reason", "Enough")).code == 0
    watched, session = await asyncio.gather(lab.cli("watch", turn), lab.cli("session", "show", lab.name, "s"))
    assert (watched.code, watched.out) == (0, "Done\n") and "refund: The call was not made" in session.out

    turn = (await lab.cli("send", lab.name, "Think", "--no-wait")).out.strip()
    await eventually(lambda: lab.ledger("ponder"))
    assert (await lab.cli("cancel", turn, "--json")).json["status"] == "cancelled"


async def test_bad_input_gets_its_exit_code_and_a_message(lab, provider, tmp_path):
    await lab.serve(DESK, TOOLS)
    provider.queue(say("Hi"))
    await lab.run(session_id="s", user_id="u")
    await lab.stop()
    (tmp_path / "crew.yaml").write_text("agnets: []")
    closed = f"127.0.0.1:{free_ports(1)[0]}"
    cases = [
        (["validate", tmp_path], {}, 2, 'crew.yaml:1: agnets: unknown key "agnets"'),
        (["run", "configs/support", "Hi"], {}, 2, "OPENAI_API_KEY is not set"),
        (["send", lab.name, " "], {}, 2, "empty"),
        (["send", lab.name, "Hi", "--input", "novalue"], {}, 2, "KEY=VALUE"),
        (["send", "nobody", "Hi"], {}, 1, 'ever served a crew "nobody"'),
        (["send", lab.name, "Hi", "--session", "s", "--user", "v"], {}, 1, "another user"),
        (["show", "nothing"], {}, 1, "no turn"),
        (["approvals"], {"TEMPORAL_ADDRESS": closed}, 1, f"Can't reach Temporal at {closed}"),
        (
            ["approvals"],
            {"REDIS_URL": f"redis://:hunter2-secret@{closed}"},
            1,
            f"Can't use Redis at {closed}",
        ),
        (["approvals"], {"REDIS_URL": ""}, 2, "REDIS_URL is not"),
        (["send", lab.name, "Hi", "--no-wait"], {}, 0, "Waiting for a worker"),
    ]
    for arguments, env, code, message in cases:
        finished = await lab.cli(*arguments, "--json", env=env)
        assert finished.code == code and message in finished.err and "hunter2" not in finished.err, finished
        if code:
            assert message in finished.json["error"]["message"], finished
        else:
            assert (finished.json["status"], finished.json["error"]) == ("queued", None), finished


async def test_the_example_scripts_start_a_turn_and_answer_its_approval(lab, provider):
    await lab.serve(DESK, TOOLS)
    provider.queue(call("refund", order=7, amount=10), say("All done"))
    starting = asyncio.create_task(run_python("examples/start_turn.py", lab.name, "Refund", env=lab.env))
    await anext(lab.client.watch_approvals(lab.name))
    answered = await run_python("examples/answer_approvals.py", lab.name, env=lab.env, stdin=b"y\n")
    assert "Done." in answered.out and (await starting).out.startswith("All done\ncompleted")
    assert len(lab.ledger("refund")) == 1


async def test_up_prints_its_addresses_and_leaves_nothing_running(tmp_path):
    env = clean_environment(STEADYCREW_HOME=str(tmp_path))
    process = await asyncio.create_subprocess_exec(
        *STEADYCREW, "up", "--json", env=env, stdout=asyncio.subprocess.PIPE
    )
    try:
        assert set(json.loads(await process.stdout.readline())) == {"temporal_address", "ui_url", "redis_url"}
        assert (await run_steadycrew("turns", "--json", env=env)).json == {
            "items": [],
            "next_cursor": None,
        }
    finally:
        process.terminate()
    assert await process.wait() == 0 and processes_of(tmp_path) == []


@pytest.mark.parametrize(
    ("command", "unwanted"), [("--help", "temporalio|redis|langchain"), ("approvals", "langchain|langgraph")]
)
async def test_a_light_command_imports_nothing_heavy(lab, command, unwanted):
    finished = await run_command(sys.executable, "-X", "importtime", "-m", "steadycrew", command, env=lab.env)
    assert finished.code == 0 and "steadycrew.cli" in finished.err
    assert not re.findall(rf"\| +(?:{unwanted})\S*", finished.err)
