"""The examples of the pages on waits, rules, schedules and notifications."""

import base64
import json
from datetime import UTC, datetime

from standardwebhooks import Webhook

from steadycrew import load_crew
from tests.support.desk import results
from tests.support.docs import example
from tests.support.payments import CLERK, CODE, waits_of
from tests.support.provider import call, say


def run(lab, page, name):
    code = {}
    exec(example(page, name).replace('"payables"', repr(lab.name)), code)
    return code


async def test_the_payment_that_waits_for_the_bank(lab, provider):
    files = {
        "tools.py": example("waits.md", "tool") + example("waits.md", "send"),
        "bank.py": "def send(invoice, key): return f'B{invoice}'",
    }
    crew = example("waits.md", "ask").replace("[ask_user]", "[ask_user, tools:pay, tools:start_payment]")
    await lab.serve(crew, files)
    replies = {"Hello": call("start_payment", invoice=7), "Pay invoice 7": call("pay", invoice=7)}
    provider.respond = lambda sent: replies.get(sent.last) or say(results(sent)[0])
    await run(lab, "waits.md", "deliver")["on_bank_webhook"](lab.client, "B7", "acme")
    payment = lab.client.turn((await lab.run(tenant_id="acme")).output.split()[-1].rstrip("."))
    assert (await payment.result()).output == '{"paid": true}'


async def test_the_pipeline_ships_only_what_is_paid(lab):
    steps = """
    from steadycrew import Wait
    payment = lambda state: Wait(f"paid:{state['task']}", timeout_seconds=2)
    ship = lambda state: "Shipped"
    """
    await lab.serve(example("waits.md", "pipeline"), {"steps.py": steps})
    unpaid, paid = await lab.send("1"), await lab.send("2")
    await waits_of(paid)
    await lab.client.deliver(lab.name, "paid:2", {"paid": True})
    assert (await paid.result()).output == "Shipped"
    assert (await unpaid.result()).data == {"timed_out": True, "key": "paid:1"}


async def test_the_rules_and_the_schedules(lab):
    crew = await lab.serve(CLERK + example("approvals.md", "rules") + example("schedules.md", "file"), CODE)
    assert crew.warnings == []
    await run(lab, "schedules.md", "client")["remind_weekly"](lab.client, 7, "u1", "acme")
    for name, hours in (("due-7", {9}), ("reconcile", {5, 6})):
        (found,) = [one for one in (await lab.client.schedules(lab.name)).items if one.name == name]
        assert {time.hour for time in found.next_runs} <= hours and found.next_runs
        await lab.client.delete_schedule(lab.name, name)


def test_the_webhook_and_its_receiver(lab, monkeypatch):
    secret = "whsec_" + base64.b64encode(b"the manual's secret").decode()
    monkeypatch.setenv("HOOK_SECRET", secret)
    monkeypatch.setenv("HOOK_URL", "http://127.0.0.1:1/hook")
    assert load_crew(lab.write(CLERK + example("notifications.md", "file"), CODE)).plan.notify
    body, now = json.dumps({"type": "done", "data": {"turn_id": "t"}}), datetime.now(UTC)
    headers = {
        "webhook-id": "m",
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": Webhook(secret).sign("m", now, body),
    }
    assert run(lab, "notifications.md", "receiver")["receive"](body.encode(), headers) == "done in turn t"
