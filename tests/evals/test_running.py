"""Running cases: the shipped ones, limits and checks, the commands, and pytest."""

import asyncio
import signal
from xml.etree import ElementTree

import pytest

from steadycrew import load_crew
from steadycrew.cases.reading import read_cases
from steadycrew.errors import CrewError
from steadycrew.evals.running import Eval
from steadycrew.testing import case_tests
from tests.evals.evaluating import evaluate, failures, servers_of, write_cases
from tests.support.forks import start_steadycrew
from tests.support.lab import ROOT, eventually
from tests.turns.forks.shop import CREWS, GATE, approved, deploy, files, respond

CODE = """
import asyncio
import pytest
from ledger import note
from steadycrew import Client

async def echo(state):
    said = state["messages"][-1].text
    if said == "Hang":
        note("hanging")
        await asyncio.sleep(60)
    if said == "Look":
        async with await Client.connect() as client:
            return f"{len((await client.crews()).items)} crews"
    return said

def is_short(turn):
    assert turn.output != "Bad", "it is bad"
    if turn.output == "Odd":
        pytest.fail("it is odd")
    return len(turn.output) < 5

class Store:
    def __getattr__(self, name):
        if name in ("close", "aclose") or name.startswith("_"):
            raise AttributeError(name)
        return lambda *arguments: note("store", method=name)
"""
ECHO = "agents: {a: {type: custom, handler: parts:echo}}\n"


@pytest.mark.parametrize("name", ["support", "payables"])
async def test_the_shipped_cases_pass(lab, name, monkeypatch, tmp_path):
    monkeypatch.setenv("SUPPORT_DB", str(tmp_path / "support.db"))
    monkeypatch.setenv("PAYABLES_DIR", str(tmp_path / "payables"))
    folder = ROOT / "configs" / name
    results = await Eval(load_crew(folder, scripted=True), read_cases(folder), jobs=8).run(servers_of(lab))
    assert len(results) >= 7 and [one.failure() for one in results if not one.passed] == []
    assert not (tmp_path / "payables").exists() and not (await lab.client.schedules(name)).items


async def test_own_checks_repeats_and_the_time_limit(lab):
    lab.write(ECHO + "session: {store: 'parts:Store'}", {"parts.py": CODE})
    cases = "".join(
        f"- {{name: {said}, message: {said}, expect: {{check: 'parts:is_short'}}}}\n"
        for said in ("Fine", "Too long", "Bad", "Odd")
    )
    cases += "- {name: Hang, message: Hang, timeout: 0.5, expect: {status: completed}}"
    fine, long, bad, odd, slow = await evaluate(lab, cases, repeat=2)
    assert (fine.passes, long.passes, lab.ledger("store")) == (2, 0, [])
    assert "In 2 of 2 runs:\n    check: parts:is_short returned False" in long.failure()
    assert "AssertionError: it is bad" in bad.failure() and "parts.py" in bad.failure()
    assert "it is odd" in odd.failure()
    assert "timeout: the turn hadn't ended after 0.5 s" in slow.failure()


async def test_a_client_of_the_crews_own_finds_neither_production_nor_the_evals_worker(lab, monkeypatch):
    for name in ("TEMPORAL_ADDRESS", "REDIS_URL"):
        monkeypatch.setenv(name, lab.env[name])
    lab.write(ECHO, {"parts.py": CODE})
    assert await failures(lab, "- {name: one, message: Look, expect: {text: 0 crews}}") == [""]


async def test_record_and_eval_leave_production_as_it_was(lab, tmp_path):
    await deploy(lab, "llm")
    turn = await approved(lab)
    printed = await lab.cli("record", turn.turn_id, "--name", "réfund", env={"PYTHONIOENCODING": "ascii"})
    wrong = '- {name: "odd \\e<&>", message: "Refund 8 for 90\\e", expect: {text: {contains: "\\uFFFF"}}}'
    cases = write_cases(lab.folder, wrong + printed.out)
    lab.write(CREWS["llm"] + GATE + "schedules: {often: {cron: '* * * * *', message: Hi}}", files())
    before, report = set(await lab.redis.keys()), tmp_path / "reports/junit.xml"
    (tmp_path / "temp").mkdir()
    env = {"TEMPORAL_NAMESPACE": "production", "TMPDIR": str(tmp_path / "temp")}

    finished = await lab.cli("eval", lab.folder, cases, "--json", "--junit", report, env=env)
    assert (finished.code, finished.json["passed"], finished.json["failed"]) == (1, 1, 1), finished.err
    assert finished.json["cases"][0]["runs"][0]["turn"]["withheld"][0]["args"] == {"order": 8, "amount": 90}
    odd, refund = ElementTree.parse(report).iter("testcase")
    assert (odd.get("name"), refund.get("name"), len(refund)) == ("odd \\x1b<&>", "réfund", 0)
    assert "withheld: refund(order=8, amount=90) was not made" in odd.find("failure").text

    assert [one.turn_id for one in (await lab.client.turns(lab.name)).items] == [turn.turn_id]
    assert not [key for key in set(await lab.redis.keys()) - before if "fork" in key or "plan" in key]
    assert len(lab.ledger()) == 1 and not (await lab.client.schedules(lab.name)).items
    assert not list((tmp_path / "temp").glob("steadycrew-eval-*"))

    refused = await lab.cli("eval", lab.folder, write_cases(lab.folder, "- name: one"), "--junit", report)
    assert report.read_text() == ""
    assert (refused.code, 'cases.yaml:1: [0]: the key "expect" is missing' in refused.err) == (2, True)


@pytest.mark.long
async def test_ctrl_c_stops_the_servers_and_removes_their_data(lab, tmp_path):
    lab.write(ECHO, {"parts.py": CODE})
    cases = write_cases(lab.folder, "- {name: one, message: Hang, expect: {status: completed}}")
    process = await start_steadycrew("eval", lab.folder, cases, env=lab.env | {"TMPDIR": str(tmp_path)})
    await eventually(lab.ledger, 60)
    assert list(tmp_path.glob("steadycrew-eval-*"))
    assert await lab.kill(process, signal.SIGINT) == 1
    assert not list(tmp_path.glob("steadycrew-eval-*"))


async def test_under_pytest_each_case_is_a_test_that_fails_with_its_difference(lab):
    lab.write(CREWS["llm"], files())
    lab.provider.respond = respond
    cases = """
    - {name: misspelt, message: Hi, expect: {agents: [clark]}}
    - {name: right, message: Hi, expect: {text: {contains: Hi}}}
    - {name: wrong, message: Hi, expect: {text: Bye}}
    """
    test = case_tests(lab.folder, write_cases(lab.folder, cases))
    ((_, (misspelt, right, wrong)),) = [mark.args for mark in test.pytestmark]

    def run_as_pytest_does():
        with pytest.raises(CrewError, match='Did you mean "clerk"'):
            test(misspelt, servers_of(lab))
        test(right, servers_of(lab))
        with pytest.raises(pytest.fail.Exception) as failed:
            test(wrong, servers_of(lab))
        return str(failed.value)

    failure = await asyncio.to_thread(run_as_pytest_does)
    assert "cases.yaml:4: wrong\n  text: the reply differs\n    expected: Bye" in failure
    assert "Warning" not in failure
