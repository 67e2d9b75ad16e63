"""The console, in Chromium."""

import asyncio
import json
import re
import signal
import sys
import threading

from playwright.async_api import expect

from tests.support.desk import DESK, TOOLS, results
from tests.support.lab import ROOT, eventually
from tests.support.provider import call, fail, say

PHONE = {"viewport": {"width": 360, "height": 700}, "color_scheme": "dark"}
MARKUP = '<img src=x onerror="window.pwned=1"><script>window.pwned=1</script>{{7*7}}'


async def write(page, text):
    await page.get_by_label("Message", exact=True).fill(text)
    await page.keyboard.press("Enter")
    await expect(page.get_by_label("Message", exact=True)).to_have_value("")
    await expect(page.locator(".outbox > *, .composer .problem")).to_have_count(0)


async def test_a_newcomer_follows_the_readme(lab, open_page, tmp_path):
    command = re.search(r"^uv run (steadycrew serve .*?)( +#.*)?$", (ROOT / "README.md").read_text(), re.M)[1]
    env = {name: value for name, value in lab.env.items() if name not in ("TEMPORAL_ADDRESS", "REDIS_URL")}
    arguments = (sys.executable, "-m", *command.split(), "--port", "0")
    pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
    server = await asyncio.create_subprocess_exec(*arguments, env=env, cwd=ROOT, **pipes)
    try:
        page = await open_page((await server.stdout.readline()).split()[-1].decode())
        await write(page, "Refund order 1042")
        await expect(page.locator(".approval")).to_contain_text("129")
        await page.get_by_role("link", name="Inbox 1 waiting").click()
        await page.get_by_role("link", name="Refund").click()
        await page.wait_for_load_state()
        await page.get_by_text("Edit", exact=True).click()
        await expect(page.get_by_role("button", name="Approve", exact=True)).to_be_hidden()
        await page.get_by_label("Amount").fill("40,5")
        await page.keyboard.press("Enter")
        await expect(page.get_by_role("alert").filter(has_text="Amount must be a number")).to_be_visible()
        await page.get_by_label("Amount").fill("40.5")
        await page.keyboard.press("Enter")
        await expect(page.get_by_text("You approved this with changes")).to_be_visible()
        await expect(page.get_by_text("I have refunded $40.50")).to_be_visible()
        await page.get_by_role("link", name="See the timeline").click()
        steps = ["Handed over to billing", "Called lookup_order", "Approved with changes by", "Called refund"]
        await expect(page.locator(".entry")).to_contain_text(steps)
        await page.get_by_role("link", name="support").click()
        await expect(page.get_by_text("Nothing has been spent")).to_be_visible()
        await page.get_by_role("link", name="Audit log").click()
        await expect(page.locator(".entry")).to_contain_text([re.compile(r"Edited\s+refund")])
    finally:
        server.send_signal(signal.SIGINT)
        _, log = await server.communicate()
    assert server.returncode == 0 and b"Traceback" not in log


async def test_a_reply_streams_survives_a_reload_and_can_be_stopped_or_tried_again(lab, provider, sign_in):
    await lab.serve(DESK, TOOLS)
    hold = threading.Event()
    provider.queue(
        say("One **two** three four", hold=hold, hold_after=2), fail(401), "Better.", call("ponder")
    )
    page = await sign_in("customer", at=f"/chat?crew={lab.name}")
    await write(page, "Count")
    await expect(page.locator(".prose")).to_have_text("One two")
    await page.reload()
    await expect(page.locator(".message")).to_have_text(["Count", "One two"])
    await page.get_by_label("Message", exact=True).fill("Half typed")
    hold.set()
    await expect(page.locator(".message")).to_have_text(["Count", "One two three four"])
    await expect(page.get_by_label("Message", exact=True)).to_have_value("Half typed")

    await write(page, "Fail")
    await page.get_by_role("button", name="Try again").click()
    await expect(page.locator(".prose").last).to_have_text("Better.")
    await write(page, "Think")
    await eventually(lambda: lab.ledger("ponder"))
    await page.get_by_role("button", name="Stop").click()
    await expect(page.locator(".reply").get_by_text("Stopped.")).to_be_visible()
    await expect(page.get_by_role("navigation", name="Your chats")).to_contain_text("Count")


async def test_the_next_message_answers_the_question_and_an_approval_shows_in_place(
    lab, web, provider, sign_in
):
    await lab.serve(DESK.replace("tools:ponder", "ask_user"), TOOLS)
    provider.queue(
        call("ask_user", question="Which order?"), call("ask_user", question="All?", choices=["Yes"])
    )
    provider.queue(call("refund", order=7, amount=80), "Refunded.")
    page = await sign_in("customer", at=f"/chat?crew={lab.name}")
    await write(page, "Refund me")
    await expect(page.get_by_text("Your next message answers this")).to_be_visible()

    async def lose_the_answer(route):
        await page.request.post(
            route.request.url,
            headers=route.request.headers | {"origin": web.url},
            data=route.request.post_data_buffer,
        )
        await route.abort()

    await page.route(f"**/chat/{lab.name}", lose_the_answer, times=1)
    await page.get_by_label("Message", exact=True).fill("007")
    await page.keyboard.press("Enter")
    await expect(page.get_by_text("may or may not have arrived")).to_be_visible()
    await expect(page.get_by_role("button", name="Yes")).to_be_visible()
    await write(page, "007")  # Again, and still not an answer to the second question.
    await page.get_by_role("button", name="Yes").click()
    await expect(page.get_by_text("This needs somebody's approval")).to_be_visible()
    await lab.client.approve((await lab.client.approvals(lab.name)).items[0].id, by="clerk")
    await expect(page.locator(".prose")).to_have_text("Refunded.")
    await page.reload()
    await expect(page.locator(".notice")).to_contain_text(["007", "Yes", "This was approved"])
    assert results(provider.requests[2]) == ["007", "Yes"]


async def test_quick_messages_go_in_order_and_stay_though_the_crew_keeps_none(lab, provider, sign_in):
    await lab.serve("agents: {a: {}}\nsession: {enabled: false}")
    provider.respond = lambda request: json.dumps({"heard": f"*{request.last}*"})
    page, sending = await sign_in("customer", at=f"/chat?crew={lab.name}"), asyncio.Event()

    async def hold(route):
        await sending.wait()
        await route.continue_()

    await page.route(f"**/chat/{lab.name}", hold, times=1)
    await page.get_by_label("Message", exact=True).press_sequentially("one\ntwo\nthree\n")
    sending.set()
    said = [text for word in ("one", "two", "three") for text in (word, re.compile(rf"Heard\s*\*{word}\*"))]
    await expect(page.locator(".message")).to_have_text(said)
    await page.reload()
    await expect(page.locator(".message")).to_have_text(said)


async def test_two_approvers_see_each_others_decisions_by_keyboard_and_on_a_phone(
    lab, web, provider, sign_in
):
    rules = "[{when: always, role: finance, count: 2}]"
    await lab.serve(DESK.replace("always", rules), TOOLS)
    provider.queue(call("refund", order=7, amount=80), "Not refunded.")
    first, second = await sign_in("first", "finance"), await sign_in("second", "finance", **PHONE)
    await expect(first.get_by_text("Nothing waits for you")).to_be_visible()
    turn = await lab.send("Refund me", user_id="customer", tenant_id=web.tenant)
    await expect(first.locator("[data-row]")).to_contain_text("needs 2 people in finance")
    await first.keyboard.press("j")
    await first.keyboard.press("Enter")
    await second.locator("[data-row]").click()
    await expect(second.locator("#conversation")).to_contain_text("Refund me")

    await first.locator("summary", has_text="Edit").press("Enter")
    await first.get_by_label("Amount").fill("8000")
    await lab.client.approve((await lab.approval(turn)).id, by="third", roles=["finance"])
    await expect(first.locator(".approval")).to_contain_text("third")  # That leaves the form as it is.
    await second.get_by_text("Reject", exact=True).click()
    await second.get_by_label("Reason").fill("Far too much")  # And so does an edit, to a rejection.
    await first.keyboard.press("Enter")
    await expect(first.get_by_text("You have approved this")).to_be_visible()
    await expect(second.locator(".approval")).to_contain_text(
        re.compile(r"8000\s+changed from\s+80\b.*first, who changed it", re.S)
    )
    stale = {"action": "approve", "revision": "0"}
    refused = await second.request.post(second.url, form=stale, headers={"Origin": web.url})
    assert refused.status == 409 and "has changed this" in await refused.text()

    await second.get_by_role("button", name="Reject it").click()
    await expect(first.get_by_role("status")).to_contain_text(
        re.compile(r"second rejected this.\s+Far too much")
    )
    await expect(first.locator(".decide")).to_have_count(0)
    await turn.result()
    assert lab.ledger() == [] and "Far too much" in results(provider.requests[-1])[0]


async def test_markup_stays_text_on_every_page_and_none_is_wider_than_a_phone(lab, web, provider, sign_in):
    tools = 'def post(note: str, extra: dict) -> str:\n    """<i>Post</i> it."""\n    return note'
    await lab.serve(
        "agents: {a: {tools: [tools:post]}}\npolicy: {tools: {post: {approval: always}}}", {"tools.py": tools}
    )
    args = {"note": f"\n</textarea>{MARKUP}" + "x" * 900 + "END", "extra": {MARKUP: [MARKUP, {'"': 1}]}}
    provider.queue(call("post", **args), f"{MARKUP} ![i]({web.url}/leak) [go](javascript:window.pwned=1)")
    # Without the content policy, which would hide a fault in the escaping.
    page = await sign_in(MARKUP, "operator", at=f"/chat?crew={lab.name}", bypass_csp=True, **PHONE)
    requests = []
    page.on("request", lambda request: requests.append(request.url))

    async def check():
        await expect(page.locator("main")).to_contain_text("<img src=x")
        assert await page.locator("main :is(img, script, i:not(.typing i), a[href^=javascript])").count() == 0
        assert await page.evaluate("window.pwned ?? document.documentElement.scrollWidth") == 360

    name = "<img src=x onerror=window.pwned=1>" + "long" * 20
    files = [{"name": name + end, "mimeType": "text/plain", "buffer": b"<b>"} for end in (".txt", ".png")]
    await page.get_by_label("Attach files").first.set_input_files(files)
    await check()
    await write(page, MARKUP)
    await expect(page.locator(".file")).to_have_text([f"{name}.txt", f"{name}.png"])
    await page.get_by_text("Show all").click()
    await expect(page.locator(".long[open] > .text")).to_contain_text("xEND")
    await check()
    (approval,) = (await lab.client.approvals(lab.name)).items
    chat = page.url
    for path in ("/inbox", f"/inbox/{approval.id}"):
        await page.goto(web.url + path)
        await check()
    await page.get_by_text("Edit", exact=True).click()
    await page.get_by_role("button", name="Approve with changes").click()
    await expect(
        page.get_by_text("You approved this.")
    ).to_be_visible()  # The form gave back what it was given.
    await lab.client.turn(approval.turn_id).result()
    for address in (
        chat,
        *(web.url + one for one in ("/turns", f"/turns/{approval.turn_id}", f"/crews/{lab.name}/audit")),
    ):
        await page.goto(address)
        await check()
    assert [url for url in requests if "leak" in url or url.endswith("/x")] == []


async def test_the_forms_work_with_no_script(lab, web, provider, sign_in):
    await lab.serve(DESK, TOOLS)
    provider.queue(call("refund", order=7, amount=80), "Refunded.")
    approval = await lab.approval(turn := await lab.send(tenant_id=web.tenant))
    await lab.client.schedule(lab.name, "yearly", "Hello", cron="@yearly", tenant_id=web.tenant)
    page = await sign_in("chief", "operator", at=f"/inbox/{approval.id}", java_script_enabled=False)
    await page.get_by_role("button", name="Approve", exact=True).click()
    await expect(page.get_by_text("You approved this.")).to_be_visible()
    assert (await turn.result()).output == "Refunded."
    await page.goto(f"{web.url}/crews/{lab.name}")
    await page.get_by_role("button", name="Pause").click()
    await expect(page.get_by_role("button", name="Resume")).to_be_visible()
    await page.goto(f"{web.url}/turns/none")
    await expect(page.get_by_role("heading")).to_have_text("Nothing here")


async def test_an_operator_sees_spend_against_the_budget_and_settles_a_call_that_was_cut_off(
    lab, web, provider, open_page
):
    policy = "policy: {budget: {daily_limit_usd: 4}, tools: {refund: {approval: always, cost_usd: 1}}}"
    await lab.serve("agents: {a: {tools: [tools:refund]}}\ntimeout: {tool_call_seconds: 1}\n" + policy, TOOLS)
    provider.queue(call("refund", order=666, amount=80), "Refunded.")
    await lab.client.approve((await lab.approval(turn := await lab.send())).id)
    cut_off = await lab.approval(turn)
    token = (await web.caller("chief", "operator", tenant=None)).token
    page = await open_page(f"{web.url}/signin?token={token}&then=/inbox/{cut_off.id}")
    await expect(page.get_by_role("heading", level=1)).to_have_text("Did this happen? Refund")
    await page.get_by_text("It did: give the result").click()
    await page.get_by_label("What came of it").fill("Paid, as 0042")
    await page.get_by_role("button", name="Send").click()
    await turn.result()
    lab.open_gate("finish")
    assert results(provider.requests[-1]) == ["Paid, as 0042"] and len(lab.ledger("refund")) == 1

    await page.goto(f"{web.url}/crews/{lab.name}")
    await expect(page.locator(".meters")).to_contain_text("$1.00 of $4.00")
    today, limit = (
        await page.locator(".chart rect").last.bounding_box(),
        await page.locator("line.limit").bounding_box(),
    )
    assert round(today["height"] / (today["y"] + today["height"] - limit["y"]), 2) == 0.25
