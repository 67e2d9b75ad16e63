"""Signed webhooks, posted to a real receiver."""

import asyncio

import pytest

from steadycrew import load_crew
from steadycrew.errors import CrewError, MissingKeyError
from tests.support.lab import eventually
from tests.support.payments import CLERK, CODE
from tests.support.provider import call, say
from tests.support.receiver import SECRET, Receiver

NOTIFY = (
    'notify: [{url: "${HOOK_URL}", secret_env: HOOK_SECRET, events: [approval, approval_resolved, done]}]\n'
)


@pytest.fixture
def receiver(lab, monkeypatch):
    made = Receiver()
    variables = {
        "HOOK_URL": made.url,
        "HOOK_SECRET": SECRET,
        "TEMPORAL_UI_URL": "http://ui.test",
    }
    lab.env |= variables
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return made


async def test_links_lead_to_the_console_if_its_address_is_set(lab, provider, receiver, monkeypatch):
    monkeypatch.setenv("STEADYCREW_URL", "https://crew.test/desk/")
    await lab.serve(CLERK + NOTIFY + "policy: {tools: {wire: {approval: always}}}", CODE)
    provider.queue(call("wire", amount=5, to="Bank"), "Sent")
    async with receiver.listening():
        approval = await lab.approval(await lab.send(turn_id=f"a/{lab.name}"))
        await lab.client.approve(approval.id)
        await eventually(lambda: len(receiver.taken) == 3)
    links = {one["type"]: one["data"]["link"] for one in receiver.taken}
    assert links["approval"] == f"https://crew.test/desk/inbox/{approval.id.replace('/', '%2F')}"
    assert links["done"] == f"https://crew.test/desk/turns/a%2F{lab.name}"


async def test_each_event_is_posted_once_with_ids_and_no_content(lab, provider, receiver):
    await lab.serve(CLERK + NOTIFY + "policy: {tools: {wire: {approval: [{role: finance, count: 2}]}}}", CODE)
    await lab.serve()
    provider.queue(call("wire", amount=5, to="Confidential"), say("Confidential"))
    async with receiver.listening():
        turn = await lab.send("Confidential", user_id="u", tenant_id="acme", session_id="s")
        approval = await lab.approval(turn)
        edit = {"amount": 6, "to": "Confidential"}
        for count, (by, args) in enumerate((("one", None), ("two", edit), ("one", None))):
            await eventually(lambda count=count: len(receiver.taken) >= max(count, 1))
            await lab.client.approve(approval.id, by=by, roles=["finance"], args=args)
        await turn.result()
        await eventually(lambda: len(receiver.taken) >= 4)
    asked, edited, *last = receiver.taken
    resolved, done = sorted(last, key=lambda one: one["type"])
    ids = {"crew": lab.name, "turn_id": turn.turn_id, "session_id": "s", "user_id": "u", "tenant_id": "acme"}
    link = {"link": f"http://ui.test/namespaces/default/workflows/{turn.turn_id}"}
    assert (done["type"], done["data"]) == ("done", ids | link | {"status": "completed", "error": None})
    assert (
        asked["type"] == "approval" and asked["data"].items() >= (ids | {"approval_id": approval.id}).items()
    )
    assert (asked["data"]["roles"], edited["data"]["revision"], resolved["data"]["decision"]) == (
        ["finance"],
        1,
        "approve",
    )
    assert "Confidential" not in str(receiver.attempts)
    assert "hook-token" not in str(await lab.redis_contents(f"*{lab.name}*"))


@pytest.mark.parametrize("seconds", [5, pytest.param(60, marks=pytest.mark.long)])
async def test_a_receiver_that_was_down_gets_it_from_another_worker(lab, provider, receiver, seconds):
    lab.write(CLERK + NOTIFY, CODE)
    worker = await lab.spawn()
    provider.queue(say("Hello"))
    done = await lab.run()
    down = asyncio.create_task(asyncio.sleep(seconds))
    await eventually(lambda: "a notification failed" in lab.worker_log())
    await lab.kill(worker)
    await lab.serve()
    await down
    async with receiver.listening():
        (payload,) = await eventually(lambda: receiver.taken)
    assert payload["data"]["turn_id"] == done.turn_id and "hook-token" not in lab.worker_log()


async def test_it_keeps_its_id_follows_no_redirect_and_gives_up_on_410(lab, provider, receiver, caplog):
    caplog.set_level("INFO", "httpx2")
    await lab.serve(CLERK + NOTIFY, CODE)
    receiver.statuses = [307, 500, 410]
    provider.queue(say("Hello"))
    async with receiver.listening():
        await lab.run()
        await eventually(lambda: len(receiver.attempts) == 3)
    path, name, _ = first = receiver.attempts[0]
    assert receiver.attempts == [first] * 3 and path == "/hook-token"
    assert "chat/completions" in caplog.text and "hook-token" not in caplog.text

    async def has_given_up():
        return (await lab.temporal.get_workflow_handle(name).describe()).status.name == "FAILED"

    await eventually(has_given_up)


async def test_a_turn_that_was_terminated_is_announced_by_whoever_ends_it(lab, provider, receiver):
    await lab.serve(CLERK + NOTIFY.replace("approval, approval_resolved, ", ""), CODE)
    provider.queue(call("ask_user", question="Why?"))
    async with receiver.listening():
        turn = await lab.send()
        await lab.approval(turn)
        await lab.temporal.get_workflow_handle(turn.turn_id).terminate()
        await turn.state()
        (payload,) = await eventually(lambda: receiver.taken)
    assert (payload["data"]["status"], payload["data"]["error"]) == ("cancelled", "TurnCancelledError")


async def test_a_bad_webhook_is_refused_before_any_turn(lab, receiver, monkeypatch):
    for secret, cause in (("", "is not set"), ("whsec_a", "is not base64")):
        monkeypatch.setenv("HOOK_SECRET", secret)
        with pytest.raises(MissingKeyError, match=f"HOOK_SECRET {cause}"):
            await lab.serve(CLERK + NOTIFY, CODE)
    for old, new, cause in (
        ("${HOOK_URL}", "example.com/hook", "url: this must be an address"),
        ("HOOK_URL", "UNSET_URL", "url: UNSET_URL is not set"),
        ("done", "dome", 'Did you mean "done"'),
        ("HOOK_SECRET", SECRET, "give the name of the variable"),
    ):
        with pytest.raises(CrewError, match=f"crew.yaml:2: notify.*{cause}"):
            load_crew(lab.write(CLERK + NOTIFY.replace(old, new), CODE))
    assert (await lab.serve(CLERK + NOTIFY.replace("HOOK_URL", "UNSET_URL:-"), CODE)).plan.notify == {}


async def test_nobody_is_told_of_a_fork_even_if_it_is_live(lab, provider, receiver):
    await lab.serve(CLERK + NOTIFY + "policy: {tools: {wire: {approval: always}}}", CODE)
    provider.queue("Hello", call("wire", amount=5), "Sent", "Hello")
    async with receiver.listening():
        turn = await lab.run()
        fork = await lab.client.fork(turn.turn_id, live=True)
        await lab.client.approve((await lab.approval(fork)).id)
        await fork.result()
        last = await lab.run()
        await eventually(lambda: len(receiver.taken) >= 2)
    assert {one["data"]["turn_id"] for one in receiver.taken} == {turn.turn_id, last.turn_id}
