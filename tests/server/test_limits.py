"""What the server does with too much, and without Temporal or Redis."""

import asyncio
from urllib.parse import urlsplit

import pytest
from playwright.async_api import expect

from steadycrew import Client
from steadycrew.server import create_app
from tests.support.desk import DESK, TOOLS
from tests.support.lab import eventually
from tests.support.provider import call
from tests.support.proxy import Proxy
from tests.support.web import error_of, ok, read_events, serving


async def test_a_large_body_is_refused_before_it_is_read(web):
    customer = await web.caller("customer")
    for path, megabytes, token, status in (
        ("/v1/crews/c/turns", 34, customer.token, b"413"),
        ("/v1/approvals/t.1/decision", 2, customer.token, b"413"),
        ("/signin", 2, "", b"413"),
        ("/v1/crews/c/turns", 30, "unknown", b"401"),
    ):
        reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(web.url).port)
        head = f"POST {path} HTTP/1.1\r\nHost: h\r\nAuthorization: Bearer {token}\r\n"
        writer.write(f"{head}Content-Length: {megabytes << 20}\r\n\r\n".encode())
        assert (await reader.readline()).split()[1] == status
        writer.close()

    async def with_no_length():
        for _ in range(20):
            yield b" " * 65536

    refused = await customer.post("/v1/approvals/t.1/decision", content=with_no_length())
    assert error_of(refused) == (413, "LimitError")


async def test_each_caller_has_a_rate_limit_of_their_own_and_so_have_strangers(lab):
    async with serving(create_app(lab.client, rate_limit=3), lab.client) as web:
        busy, stranger = await web.caller("busy"), await web.http()
        answers = [await busy.get("/v1/me") for _ in range(4)]
        assert [one.status_code for one in answers] == [200, 200, 200, 429]
        assert (
            error_of(answers[-1])[1] == "RateLimitError" and 0 < int(answers[-1].headers["retry-after"]) <= 60
        )
        assert [(await stranger.get("/v1/me")).status_code for _ in range(301)][-2:] == [401, 429]
        ok(await (await web.caller("calm")).get("/v1/me"))
        ok(await stranger.get("/healthz"))


@pytest.fixture
async def proxies(lab):
    redis_port = urlsplit(lab.addresses["redis"]).port
    async with (
        Proxy(int(lab.addresses["temporal"].rpartition(":")[2])) as temporal,
        Proxy(redis_port) as redis,
    ):
        url = lab.addresses["redis"].replace(f":{redis_port}", f":{redis.port}")
        async with await Client.connect(f"127.0.0.1:{temporal.port}", url) as client:
            yield client, {"Temporal": temporal, "Redis": redis}


@pytest.fixture
async def web(lab, proxies):
    async with serving(create_app(proxies[0]), lab.client) as served:
        yield served


@pytest.mark.parametrize(("server", "fault"), [("Temporal", Proxy.cut), ("Redis", Proxy.black_hole)])
async def test_routes_say_what_is_down_and_a_stream_outlasts_it(lab, web, proxies, provider, server, fault):
    await lab.serve(DESK, TOOLS)
    provider.queue(call("refund", order=7, amount=80), "Done")
    operator, proxy = await web.caller("chief", "operator"), proxies[1][server]
    turn = await lab.send(tenant_id=web.tenant)
    approval = await lab.approval(turn)
    async with operator.stream("GET", f"/v1/turns/{turn.turn_id}/events") as stream:
        fault(proxy)
        refused = await operator.post(f"/v1/approvals/{approval.id}/decision", json={"decision": "approve"})
        assert error_of(refused) == (503, "ServerError") and refused.headers["retry-after"]
        assert refused.json()["error"]["message"].startswith(f"{server} can't be reached")
        page, health = (
            await operator.get("/inbox", headers={"Accept": "text/html"}),
            await operator.get("/healthz"),
        )
        assert page.status_code == 503 and server in page.text and 'http-equiv="refresh"' in page.text
        assert (health.status_code, health.json()[server.lower()]) == (503, False)

        proxy.heal()

        async def is_healthy():
            return (await operator.get("/healthz")).is_success

        await eventually(is_healthy)
        ok(await operator.post(f"/v1/approvals/{approval.id}/decision", json={"decision": "approve"}))
        assert b"event: done" in await stream.aread()
    assert (await read_events(operator, f"/v1/turns/{turn.turn_id}/events"))[-1]["status"] == "completed"
    assert len(lab.ledger("refund")) == 1


async def test_an_open_page_says_what_is_down_keeps_its_form_and_recovers(
    lab, web, proxies, provider, sign_in
):
    await lab.serve(DESK, TOOLS)
    provider.queue(call("refund", order=7, amount=80), "Done")
    approval = await lab.approval(turn := await lab.send(tenant_id=web.tenant))
    page = await sign_in("clerk", "approver", at=f"/inbox/{approval.id}")
    await page.get_by_text("Edit", exact=True).click()
    await page.get_by_label("Amount").fill("60")
    proxies[1]["Redis"].cut()
    await expect(page.locator("#trouble")).to_contain_text("Redis can't be reached")
    await page.get_by_role("button", name="Approve with changes").click()
    await expect(page.locator(".problem")).to_contain_text("Redis can't be reached")
    proxies[1]["Redis"].heal()
    await expect(page.locator("#trouble")).to_be_hidden()
    await page.get_by_role("button", name="Approve with changes").click()
    await turn.result()
    assert [one["amount"] for one in lab.ledger("refund")] == [60]
