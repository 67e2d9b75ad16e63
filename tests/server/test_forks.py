"""Requests and forks, over HTTP and in the console."""

import asyncio
import base64
import re
import threading

import pytest
from playwright.async_api import expect

from steadycrew.cli.rendering import describe_turn
from steadycrew.errors import ModelError
from steadycrew.server.errors import NOT_FOUND
from tests.server.test_console import MARKUP, PHONE
from tests.support.provider import calls, fail, say
from tests.support.web import error_of, ok
from tests.turns.forks.shop import GATE, MENDED, WRONG, deploy, files, forked


async def test_an_operator_reads_a_request_and_a_case_and_forks_once_for_each_key(lab, web):
    await deploy(lab, "llm")
    turn = await lab.run("Refund 7 for 10", turn_id=f"a/{lab.name}", user_id="ana", tenant_id=web.tenant)
    chief, path = await web.caller("chief", "operator"), f"/v1/turns/{turn.turn_id}"
    named = [{}, {"step": 3}, {"step": turn.steps[2].id}]
    sent, *others = [ok(await chief.get(f"{path}/request", params=one)) for one in named]
    assert others == [sent, sent] and WRONG in sent["messages"][0]["content"]
    assert [one["role"] for one in sent["messages"]] == ["system", "user", "assistant", "tool"]
    assert (await chief.get(f"{path}/case?name=late")).text == await lab.client.record(
        turn.turn_id, name="late"
    )
    file = await chief.get(f"/turns/{turn.turn_id}/case")
    assert file.headers["content-disposition"] == f'attachment; filename="a-{lab.name}.yaml"'
    assert "Refund 7 for 10" in file.text

    keyed = {"json": {"at": 3, "model": "openai:gpt-5"}, "headers": {"Idempotency-Key": "k"}}
    first, second = map(ok, await asyncio.gather(*(chief.post(f"{path}/fork", **keyed) for _ in range(2))))
    assert (first["turn_id"], first["forked_from"]) == (second["turn_id"], turn.turn_id)
    fork = await lab.client.turn(first["turn_id"]).result()
    assert [step.model for step in fork.steps] == ["openai:gpt-5-mini", None, "openai:gpt-5"]
    bare = await chief.post(f"{path}/fork")
    assert (bare.status_code, bare.json()["forked_at"], bare.json()["forked_live"]) == (202, None, False)
    await lab.client.turn(bare.json()["turn_id"]).result()

    await lab.stop()
    for answer, status, cause in [
        (await chief.get(f"{path}/request?step=2"), 404, "is a tool step"),
        (await chief.get("/v1/turns/none/request"), 404, NOT_FOUND),
        (await chief.post(f"{path}/fork", json={"at": 9}), 404, "Give a number from 1 to 3"),
        (await chief.post(f"{path}/fork", json={"live": "yes"}), 400, "live"),
        (await chief.post(f"{path}/fork", json={"step": 1}), 400, "no such field"),
        (await chief.post(f"{path}/fork", headers={"Idempotency-Key": "new"}), 409, "no worker serves"),
    ]:
        assert answer.status_code == status and cause in answer.json()["error"]["message"]
    await deploy(lab, "llm")
    taken = await chief.post(f"{path}/fork", headers=keyed["headers"])
    assert taken.status_code == 409 and "idempotency key was used" in taken.text
    assert len(ok(await chief.get("/v1/turns"))["items"]) == 3 and len(lab.ledger()) == 1


async def test_a_fork_is_hidden_from_its_user_and_its_approver_is_told_what_it_is(lab, web, provider):
    await lab.serve("agents: {a: {tools: [shop:refund, ask_user]}}\n" + GATE, files())
    provider.respond = lambda request: "Hello"
    owner = {"user_id": "ana", "tenant_id": web.tenant}
    first = await lab.run(session_id="fork-lift", **owner)
    provider.queue(fail(401))
    with pytest.raises(ModelError) as failure:
        await forked(lab, first)
    provider.queue(calls(("ask_user", {"question": "Which?"}), ("refund", {"order": 7, "amount": 80})))
    live = await lab.client.fork(first.turn_id, live=True)
    question, refund = sorted(await lab.approvals(live, 2), key=lambda one: one.kind)
    last, session = await lab.run(**owner), refund.session_id

    for http in (await web.caller("ana"), await web.caller("shop", "service")):
        for path, field in (("turns", "turn_id"), (f"crews/{lab.name}/sessions", "session_id")):
            newer = ok(await http.get(f"/v1/{path}?limit=1"))
            older = ok(await http.get(f"/v1/{path}", params={"limit": 1, "cursor": newer["next_cursor"]}))
            listed = [one[field] for one in newer["items"] + older["items"]]
            assert (listed, older["next_cursor"]) == ([getattr(last, field), getattr(first, field)], None)
        assert not {"withheld", "forked_from"} & ok(await http.get(f"/v1/turns/{first.turn_id}")).keys()
        assert ok(await http.get("/v1/approvals"))["items"] == []
        for page in ("/turns", "/chat", "/inbox"):
            assert not re.search(f"{live.turn_id}|{session}", (await http.get(page)).text)
        run = {"threadId": session, "runId": "r", "messages": [{"id": "1", "role": "user", "content": "Hi"}]}
        resumed = run | {"threadId": "t", "resume": [{"interruptId": refund.id, "status": "cancelled"}]}
        answer = {"decision": "answer", "value": 1}
        closed = [
            *(http.get(f"{root}/{live.turn_id}") for root in ("/v1/turns", "/turns", "/replies")),
            *(http.post(f"{root}/turns/{live.turn_id}/cancel") for root in ("/v1", "")),
            *(http.post(f"{root}/turns/{failure.value.turn.turn_id}/retry") for root in ("/v1", "")),
            *(http.post(f"/ag-ui/{lab.name}", json=one) for one in (run, resumed)),
            http.get(f"/v1/turns/{live.turn_id}/events"),
            http.get(f"/v1/crews/{lab.name}/sessions/{session}"),
            http.get(f"/chat/{lab.name}/{session}"),
            http.get(f"/inbox/{question.id}"),
            http.post(f"/v1/approvals/{question.id}/decision", json=answer),
            http.post(f"/v1/crews/{lab.name}/turns", json={"message": "Hi", "session_id": session}),
        ]
        assert [error_of(await one) for one in closed] == [(404, "NotFoundError")] * len(closed)

    clerk, chief = await web.caller("clerk", "approver"), await web.caller("chief", "operator")
    assert [one["forked_from"] for one in ok(await clerk.get("/v1/approvals"))["items"]] == [first.turn_id]
    assert "Live fork" in (await clerk.get("/inbox")).text
    card = (await clerk.get(f"/inbox/{refund.id}")).text
    assert f"live fork of turn {first.turn_id}" in card and "the call will really be made" in card
    assert len(ok(await chief.get("/v1/approvals"))["items"]) == 2
    assert (await chief.get(f"/turns/{live.turn_id}")).text.count('class="card approval') == 2
    assert error_of(await chief.get(f"/v1/turns/{live.turn_id}/case")) == (409, "TurnConflictError")
    await live.cancel()


async def test_a_failed_calls_request_names_its_files_and_a_fork_outlasts_its_original(lab, web, provider):
    await deploy(lab, "llm")
    data = base64.b64encode(b"%PDF" * 500).decode()
    pdf = {"type": "file", "base64": data, "mime_type": "application/pdf", "filename": "bill.pdf"}
    provider.queue(fail(401))
    with pytest.raises(ModelError) as failure:
        await lab.run([{"type": "text", "text": "Pay this"}, pdf], tenant_id=web.tenant)
    turn, chief = failure.value.turn, await web.caller("chief", "operator", tenant=None)
    link = f"/turns/{turn.turn_id}/request?step=last"
    assert link in (await chief.get(f"/turns/{turn.turn_id}")).text
    sent = (await chief.get(link)).text
    assert all(
        one in sent for one in ("A call that failed", WRONG, "Pay this", "File bill.pdf", "Refund an order")
    )
    assert data[:100] not in sent

    fork = await forked(lab, turn, at="last")
    compared = f"/turns/{fork.turn_id}/request?step=1&compare=1"
    assert "The original was sent the same" in (await chief.get(compared)).text
    assert "Only in the fork" in (await chief.get(f"/turns/{fork.turn_id}")).text
    await lab.redis.delete(*await lab.redis.keys(f"*{{turn:{turn.turn_id}}}*"))
    assert "The original has expired" in (await chief.get(f"/turns/{fork.turn_id}")).text
    assert "It has expired" in (await chief.get(compared)).text

    page, ana = f"/turns/{turn.turn_id}", await web.caller("ana")
    routes = [f"/v1{page}{end}" for end in ("", "/events", "/request", "/case")]
    for path in [*routes, page, f"{page}/request", f"{page}/fork"]:
        answer = await chief.get(path)
        assert answer.status_code == 404 and re.search("has expired.*ModelError", answer.text), path
    assert (await ana.get(routes[0])).json()["error"]["message"] == NOT_FOUND


async def test_an_operator_reads_the_prompt_forks_from_a_step_and_sees_what_changed(lab, web, sign_in):
    await deploy(lab, "llm", f"{MARKUP} {WRONG}")
    turn = await lab.run("Refund 7 for 10", user_id="ana", tenant_id=web.tenant)
    page = await sign_in("chief", "operator", at=f"/turns/{turn.turn_id}", **PHONE)
    await page.locator("summary", has_text="Replied").press("Enter")
    await page.get_by_role("link", name="What was sent").click()
    await expect(page.locator(".side").first).to_contain_text(f"{MARKUP} {WRONG}")
    await page.go_back()
    await page.locator("summary", has_text="Called refund").press("Enter")
    await page.locator("li", has_text="Called refund").get_by_role("link", name="Fork from here").click()
    await page.wait_for_load_state()  # Until its script has loaded, a form is sent the plain way.

    await lab.stop()
    await page.get_by_label("Other model").fill("openai:gpt-5")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("alert").filter(has_text="no worker serves")).to_be_visible()
    await deploy(lab, "llm", f"{MARKUP} {MENDED}")
    lab.provider.queue(say(f"Refunded 10 of order 7. {MENDED}", hold=(hold := threading.Event())))
    await page.get_by_role("button", name="Fork", exact=True).dblclick()
    await expect(page.locator(".ahead").first).to_contain_text("hasn't got here yet")
    hold.set()
    await expect(page.locator(".differs del")).to_have_text(["50"])
    await expect(page.locator(".differs ins")).to_have_text(["5"])
    await expect(page.locator(".same summary .tag")).to_have_text(["Copied", "Replayed"])
    await expect(page.locator(".totals .side").last).to_contain_text("openai:gpt-5-mini, openai:gpt-5")
    assert await page.evaluate("document.documentElement.scrollWidth") == 360

    await page.get_by_role("link", name="Compare requests").click()
    await expect(page.locator(".differs").first).to_contain_text(MARKUP)
    await expect(page.locator(".differs").first.locator("del, ins")).to_have_text(["50", "5"])
    await page.get_by_role("link", name="Turns").click()
    await page.get_by_role("link", name=f"Fork of {turn.turn_id}").click()
    await expect(page).to_have_url(f"{web.url}/turns/{turn.turn_id}")
    assert len((await lab.client.turns(lab.name)).items) == 2 and len(lab.ledger()) == 1


async def test_text_that_a_guardrail_had_yet_to_pass_is_not_called_the_same(lab, web):
    guarded = "guardrails: {output: [{type: banned_words, words: [forbidden]}]}"
    await deploy(lab, "llm", extra=guarded)
    turn = await lab.run("Refund 7 for 10", tenant_id=web.tenant)
    fork = await forked(lab, turn)
    assert "refund (not shown, since a guardrail" in describe_turn(turn)
    page = (await (await web.caller("chief", "operator")).get(f"/turns/{fork.turn_id}")).text
    assert re.findall(r'verdict">(.*?)<', page) == ["Same", "Not compared", "Same", "Not compared", "Same"]
