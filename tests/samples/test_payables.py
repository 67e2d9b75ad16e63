"""The crew in configs/payables, on its script."""

import asyncio
import base64
import re
import secrets
import shlex
import shutil
import sqlite3
import sys
from contextlib import closing

import aiohttp
import pytest

from steadycrew.errors import DecisionError
from tests.support.lab import ROOT, run_python
from tests.support.payments import waits_of
from tests.support.provider import call, say

SAMPLE = ROOT / "configs/payables"
OWNER = {"tenant_id": "acme", "user_id": "requester"}
FINANCE = {"roles": ["finance"]}


class Office:
    def __init__(self, lab, data):
        self.lab, self.data = lab, data

    async def ask(self, message, **owner):
        return (await self.lab.run(message, **OWNER | owner)).output

    def payment(self, reply):
        return self.lab.client.turn(re.search(r"in turn ([\w-]+)", reply)[1])

    async def start(self, invoice, **owner):
        return self.payment(await self.ask(f"Pay {invoice}", **owner))

    async def answer(self, payment, value, tenant_id="acme"):
        (wait,) = await waits_of(payment)
        await self.lab.client.deliver(self.lab.name, wait.key, value, tenant_id=tenant_id)
        return (await payment.result()).output

    def bank(self):
        if not (self.data / "bank.db").exists():
            return []
        with closing(sqlite3.connect(self.data / "bank.db")) as database:
            return database.execute("SELECT tenant, invoice, cents FROM transfers ORDER BY rowid").fetchall()

    async def readme(self, part, stand_in=""):
        """Run the README's first command that has `part`, with `stand_in` for its ID or TURN."""
        lines = re.findall(r"^(?:steadycrew|python) .*", (SAMPLE / "README.md").read_text(), re.M)
        program, *words = shlex.split(next(line for line in lines if part in line))
        words = [{"payables": self.lab.name, "ID": stand_in, "TURN": stand_in}.get(w, w) for w in words]
        if program == "steadycrew":
            done = await self.lab.cli(*words)
        else:
            done = await run_python(*words, env=self.lab.env)
        assert done.code == 0, done.err
        return done.out


@pytest.fixture
async def office(lab, tmp_path, monkeypatch):
    shutil.copytree(SAMPLE, lab.folder)
    for name in ("HOOK_URL", "HOOK_SECRET", "PAYABLES_BANK_SECONDS"):
        monkeypatch.delenv(name, raising=False)
    lab.env["PAYABLES_DIR"] = str(tmp_path / "data")
    monkeypatch.setenv("PAYABLES_DIR", lab.env["PAYABLES_DIR"])
    yield Office(lab, tmp_path / "data")
    await lab.stop()
    for schedule in (await lab.client.schedules(lab.name)).items:
        await lab.client.delete_schedule(lab.name, schedule.name, tenant_id=schedule.tenant_id)


async def test_a_question_and_then_a_payment_that_leaves_the_chat_free(lab, office):
    await lab.serve(scripted=True)
    chat = await lab.send("Pay Paperworks", session_id="chat", **OWNER)
    question = await lab.approval(chat)
    assert question.payload["choices"] == ["INV-101", "INV-102"] and "615.50 EUR" in question.reason
    await lab.client.answer(question.id, "INV-101", by="requester")
    payment = office.payment((await chat.result()).output)
    (wait,) = await waits_of(payment)
    assert "waiting for the bank" in await office.readme("How does INV-101 stand?")

    assert "is open" in await office.ask("How does INV-101 stand?", tenant_id="globex")
    assert (await lab.client.deliver(lab.name, wait.key, {"paid": False}, tenant_id="globex")).turns == []
    await office.readme("bank.py INV-101 paid")
    assert "is paid" in (await payment.result()).output
    assert "Only an open invoice can be paid" in await office.ask("Pay INV-101", session_id="chat")
    assert "too late" in await office.ask("Withdraw INV-101")
    assert office.bank() == [("acme", "INV-101", 24_000)]


async def test_two_approvers_and_a_lost_callback_that_the_schedule_makes_up_for(lab, office, monkeypatch):
    monkeypatch.setenv("PAYABLES_BANK_SECONDS", "0.2")
    await lab.serve(scripted=True)
    payment = await office.start("INV-104")
    approval = await lab.approval(payment)
    assert approval.id in await office.readme("steadycrew approvals")
    for wrong in ({"by": "requester", **FINANCE}, {"by": "sales-1"}):
        with pytest.raises(DecisionError):
            await lab.client.approve(approval.id, **wrong)
    assert "still needs" in await office.readme("--by finance-1", approval.id)
    assert "not yet approved" in await office.ask("How does INV-104 stand?") and office.bank() == []
    await lab.client.approve(approval.id, by="finance-2", **FINANCE)
    assert "unknown outcome. Approved by finance-1, finance-2" in (await payment.result()).output
    assert "Only an open invoice" in await office.ask("Pay INV-104")
    assert "Pending at the bank: INV-104" in await office.ask("Reconcile")

    await office.readme("--no-callback")
    assert "Transfers checked: 0." in await office.ask("Reconcile", tenant_id="globex")
    (schedule,) = (await lab.client.schedules(lab.name)).items
    assert (schedule.cron, schedule.timezone) == ("0 7 * * 1-5", "Europe/Paris")
    report = await office.readme("watch TURN", (await office.readme("schedule trigger")).strip())
    assert re.search(r"Corrected from unknown: INV-104 .* is paid\.", report) and "Overdue: INV-105" in report
    assert office.bank() == [("acme", "INV-104", 1_850_000)]


async def test_a_rejection_an_edit_or_a_withdrawal_pays_nothing(lab, office):
    await lab.serve(scripted=True)

    async def decide(payment, how=lab.client.approve, **decision):
        await how((await lab.approval(payment)).id, by="finance-1", **FINANCE, **decision)

    payment = await office.start("INV-103")
    await decide(payment, lab.client.reject, reason="Not delivered")
    assert re.search("is open.*Not delivered", (await payment.result()).output)

    asked = {"invoice": "INV-103", "supplier": "Freightline", "amount": 4800}
    other = {"invoice": "INV-105", "supplier": "Cleanco", "amount": 90}
    for edit in ({"amount": 10}, {"supplier": "Cleanco"}, other):
        payment = await office.start("INV-103")
        await decide(payment, args=asked | edit)
        assert re.search("is open.*(only be paid in full|no request)", (await payment.result()).output)

    withdrawn = await office.start("INV-103")
    await lab.approval(withdrawn)
    assert "is open" in await office.ask("Withdraw INV-103")
    payment = await office.start("INV-103")
    await decide(withdrawn)
    assert "This turn paid nothing" in (await withdrawn.result()).output
    direct = await lab.run("", input={"payment": other}, **OWNER)
    assert "This turn paid nothing" in direct.output and office.bank() == []

    await decide(payment, args=asked | {"invoice": "inv-103"})
    assert "is paid" in await office.answer(payment, {"paid": True})


async def test_requests_at_once_make_one_transfer_and_only_a_clear_answer_counts(lab, office):
    await lab.serve(scripted=True)
    replies = await asyncio.gather(*(office.ask("Pay INV-105") for _ in range(3)))
    (started,) = [reply for reply in replies if reply.startswith("Started")]
    assert "refused by the bank" in await office.answer(office.payment(started), {"paid": False})
    payment = await office.start("INV-105", tenant_id="globex")
    assert "unknown outcome" in await office.answer(payment, {"paid": "no"}, "globex")
    assert office.bank() == [("acme", "INV-105", 9_000), ("globex", "INV-105", 9_000)]


async def test_a_newcomer_with_no_user_and_no_tenant(lab, office):
    await lab.serve(scripted=True)
    assert '"List the invoices"' in (await lab.run("What is the weather?")).output
    assert len((await lab.run("List the invoices")).output.splitlines()) == 5
    assert "--user" in (await lab.run("Pay INV-104")).output
    assert "in full" in (await lab.run("Pay 10 of INV-101")).output
    assert (await lab.run("Pay INV-9")).output == "There is no invoice INV-9."
    assert "Suppliers: Cleanco" in (await lab.run("Pay nobody")).output
    payment = office.payment((await lab.run("Pay Cleanco")).output)
    assert "is paid" in await office.answer(payment, {"paid": True}, None)


async def test_a_model_sees_the_chat_so_far_and_has_no_tool_that_pays(lab, office, provider):
    await lab.serve(base_url=provider.url)
    provider.queue(call("find_invoices", search="Cleanco"), say("INV-105 is open."), say("Goodbye"))
    await office.ask("What do we owe Cleanco?", session_id="chat")
    await office.ask("Thanks", session_id="chat")
    assert "INV-105 is open." in provider.requests[-1].text
    assert "pay" not in [tool["function"]["name"] for tool in provider.requests[-1].body["tools"]]


async def test_the_receiver_verifies_notifications(lab, office, monkeypatch):
    secret = "whsec_" + base64.b64encode(secrets.token_bytes(32)).decode()
    receiver = await asyncio.create_subprocess_exec(
        *(sys.executable, SAMPLE / "receiver.py", "0"),
        env=lab.env | {"HOOK_SECRET": secret},
        stdout=asyncio.subprocess.PIPE,
    )
    try:
        url = (await receiver.stdout.readline()).decode().split()[-1]
        async with aiohttp.request("POST", url, json={"type": "done"}) as unsigned:
            assert unsigned.status == 401
        monkeypatch.setenv("HOOK_URL", url)
        monkeypatch.setenv("HOOK_SECRET", secret)
        await lab.serve(scripted=True)
        approval = await lab.approval(await office.start("INV-103"))
        async with asyncio.timeout(30):
            opened, done = sorted([(await receiver.stdout.readline()).decode() for _ in range(2)])
        assert approval.id in opened and "finance" in opened and done.startswith("done tenant_id=acme")
    finally:
        await lab.kill(receiver)


async def test_the_clerk_finds_a_suppliers_terms(office):
    await office.lab.serve(scripted=True)
    assert (await office.readme("terms?")).startswith("[suppliers/steelyard.txt]\n> Steelyard: terms")
    assert "two, and neither" in await office.ask("Who must approve a large payment?")
