"""Tokens, cookies, OpenID Connect, and an application's own `authenticate`."""

import asyncio
import time
from functools import partial

import pytest
from fastapi import FastAPI
from joserfc.jwk import OctKey, RSAKey
from playwright.async_api import expect

from steadycrew.errors import NotFoundError, UsageError
from steadycrew.server import Caller, create_app
from tests.server.sign_in_provider import CLIENT_ID, CLIENT_SECRET, SignInProvider
from tests.support.web import error_of, ok, serving

HTML = {"Accept": "text/html"}


def use_provider(monkeypatch, issuer, **settings):
    for name, value in {
        "issuer": issuer,
        "client_id": CLIENT_ID,
        "client_secret": CLIENT_SECRET,
        **settings,
    }.items():
        monkeypatch.setenv(f"STEADYCREW_OIDC_{name.upper()}", value)


async def test_the_commands_make_list_and_revoke_a_token_and_store_only_its_hash(lab, web):
    tenant = ("--tenant", web.tenant)
    made = (
        await lab.cli("token", "new", "clerk", *tenant, "--role", "approver", "--role", "finance", "--json")
    ).json
    program, browser = await web.http(made["token"]), await web.http()
    await browser.get("/signin", params={"token": made["token"]})
    caller = {"id": "clerk", "tenant_id": web.tenant, "roles": ["approver", "finance"]}
    assert ok(await program.get("/v1/me")) == ok(await browser.get("/v1/me")) == caller
    stored = str(await lab.redis_contents("sc1:{tokens}*"))
    assert (
        made["key"] in stored
        and made["token"][4:] not in stored
        and browser.cookies["steadycrew"] not in stored
    )
    assert (await (await web.http(made["key"])).get("/v1/me")).status_code == 401

    listed = (await lab.cli("token", "list", *tenant)).out
    assert listed.count("clerk") == 1 and made["key"] in listed and made["token"] not in listed
    assert (await lab.cli("token", "revoke", "clerk", *tenant)).code == 0
    for http in (program, browser):
        assert error_of(await http.get("/v1/me")) == (401, "SignInError")


async def test_a_token_expires_and_an_id_in_two_tenants_has_to_be_told_apart(lab, web):
    brief = await lab.client.new_token("brief", tenant_id=web.tenant, expires_seconds=0.01)
    await asyncio.sleep(0.05)
    assert await lab.client.find_token(brief.token) is None
    assert (await lab.client.tokens(tenant_id=web.tenant)).items == []
    first, second = [await lab.client.new_token(lab.name, tenant_id=tenant) for tenant in "ab"]
    assert not await lab.redis.hexists("sc1:{tokens}:all", brief.key)
    with pytest.raises(UsageError, match="Name the tenant"):
        await lab.client.revoke_token(lab.name)
    await lab.client.revoke_token(first.token)
    with pytest.raises(NotFoundError):
        await lab.client.revoke_token(first.key)
    assert await lab.client.find_token(second.token)
    with pytest.raises(UsageError, match="tenant id"):
        await lab.client.new_token("x", tenant_id="", roles=["operator"])


async def test_a_cookie_works_only_from_our_own_pages_and_ends_with_sign_out(web):
    token, browser = (await web.caller("clerk")).token, await web.http()
    sent_on = await browser.get("/turns?status=failed", headers=HTML)
    assert sent_on.headers["location"] == "/signin?then=%2Fturns%3Fstatus%3Dfailed"
    linked = await browser.get("/signin", params={"token": token}, headers={"Sec-Fetch-Site": "cross-site"})
    assert linked.status_code == 200 and not browser.cookies
    await browser.get("/signin", params={"token": token}, headers={"Host": "crew.test"})
    assert not browser.cookies
    for then in ("//elsewhere.test", "/\\elsewhere.test", "https://elsewhere.test", "/\t/elsewhere.test"):
        signed_in = await browser.get("/signin", params={"token": token, "then": then})
        assert signed_in.headers["location"] == "/"
    assert {"HttpOnly", "SameSite=lax"} <= set(signed_in.headers["set-cookie"].split("; "))
    cookie = browser.cookies["steadycrew"]
    assert cookie != token and (await browser.get("/signin", params={"token": cookie})).status_code == 401

    elsewhere = ({"Origin": "http://127.0.0.1:1"}, {"Origin": "null"}, {"Sec-Fetch-Site": "same-site"}, {})
    for headers in elsewhere:
        for path in ("/v1/turns/t/cancel", "/inbox/t.1", "/signout", "/signin"):
            assert error_of(await browser.post(path, headers=headers)) == (403, "ForbiddenError")
    assert (await browser.post("/v1/turns/t/cancel", headers={"Origin": web.url})).status_code == 404
    await browser.post("/signout", headers={"Sec-Fetch-Site": "same-origin"})
    assert (await (await web.http(cookie)).get("/v1/me")).status_code == 401
    ok(await (await web.http(token)).get("/v1/me"))


async def test_behind_https_the_cookie_is_secure(lab, monkeypatch):
    monkeypatch.setenv("STEADYCREW_URL", "https://crew.test/")
    async with serving(create_app(lab.client), lab.client) as web:
        form = {"token": (await web.caller("clerk")).token}
        signed_in = await (await web.http()).post(
            "/signin", data=form, headers={"Origin": "https://crew.test"}
        )
    assert "Secure" in signed_in.headers["set-cookie"].split("; ")


async def test_a_browser_signs_in_at_a_provider_and_comes_back_to_its_page(lab, open_page, monkeypatch):
    member = {"org": "acme", "groups": ["finance"]}
    people = {"drifter": {}, "replayed": member | {"nonce": "old"}, "clerk": member}
    async with SignInProvider(people).listening() as provider:
        use_provider(monkeypatch, provider.issuer, tenant_claim="org", roles_claim="groups")
        async with serving(create_app(lab.client), lab.client) as web:
            page = await open_page(f"{web.url}/turns")
            for name, refusal in (("drifter", 'no claim "org"'), ("replayed", "nonce"), ("clerk", None)):
                await page.get_by_role("link", name="single sign-on").click()
                await page.get_by_role("link", name=name).click()
                if refusal:
                    await expect(page.get_by_role("alert")).to_contain_text(refusal)
            await expect(page.get_by_role("heading", name="Turns", exact=True)).to_be_visible()
            me = await (await page.request.get(f"{web.url}/v1/me")).json()
            assert me == {"id": "clerk", "tenant_id": "acme", "roles": ["finance"]}

            # An answer that was meant for another browser signs nobody in.
            one, other = await web.http(follow_redirects=True), await web.http(follow_redirects=True)
            answer = (await one.get("/signin/provider")).text.split('"')[-2]
            await other.get("/signin/provider")
            assert (await other.get(answer)).status_code == 401 and "steadycrew" not in other.cookies

            await lab.client.revoke_token("clerk", tenant_id="acme")
            await expect(page.locator("#trouble")).to_contain_text("You have been signed out")
            await page.close()


async def test_a_bearer_token_must_be_the_providers_for_us_and_in_date(lab, monkeypatch):
    async with SignInProvider().listening() as provider:
        use_provider(
            monkeypatch, provider.issuer, audience="api", tenant_claim="org", roles_claim="realm.roles"
        )
        signed = partial(provider.signed, aud=["api"], sub="shop", org="acme", realm={"roles": ["service"]})
        async with serving(create_app(lab.client), lab.client) as web:
            me = ok(await (await web.http(signed())).get("/v1/me"))
            assert me == {"id": "shop", "tenant_id": "acme", "roles": ["service"]}
            for token in (
                signed(RSAKey.generate_key(2048)),
                signed(OctKey.generate_key(256), "HS256"),
                f"eyJhbGciOiJub25lIn0.{signed().split('.')[1]}.",
                "a.b.c",
                *(signed(**{claim: None}) for claim in ("iss", "aud", "sub", "exp", "org")),
                *(signed(org=value) for value in ("", " ", ["a", "b"])),
                signed(iss="http://127.0.0.1:1"),
                signed(aud="console"),
                signed(exp=time.time() - 600),
            ):
                assert error_of(await (await web.http(token)).get("/v1/me")) == (401, "SignInError")
    async with serving(create_app(lab.client), lab.client) as web:
        down = await (await web.http(signed())).get("/v1/me")
        assert down.status_code == 503 and "sign-in provider" in down.text


@pytest.mark.parametrize(
    ("name", "words"),
    [("OIDC_TENANTCLAIM", "no setting"), ("OIDC_CLIENT_ID", "ISSUER"), ("URL", "must look like")],
)
async def test_a_wrong_setting_is_named_at_the_start(lab, monkeypatch, name, words):
    monkeypatch.setenv(f"STEADYCREW_{name}", "x")
    with pytest.raises(UsageError, match=words):
        create_app(lab.client)


async def test_an_application_mounts_the_console_behind_its_own_sign_in(lab):
    async def authenticate(request):
        name = request.cookies.get("who")
        if name == "typo":
            return {"id": name, "tenant": "t"}
        return None if name is None else Caller(id=name)

    app = FastAPI()
    app.mount("/tools/crew", create_app(lab.client, authenticate=authenticate))
    async with serving(app, lab.client) as web:
        known, blank, typo = [await web.http(cookies={"who": name}) for name in ("clerk", "", "typo")]
        page = await known.get("/tools/crew/inbox")
        links = {part.split('"')[0] for part in page.text.split('href="')[1:]} - {"#main"}
        assert links and all(link.startswith("/tools/crew/") for link in links)
        assert all([(await known.get(link)).status_code in (200, 303) for link in links])
        assert (await known.post("/tools/crew/v1/turns/t/cancel")).status_code == 403
        for stranger in (blank, await web.http(), await web.caller("chief", "operator")):
            assert (await stranger.get("/tools/crew/v1/me")).status_code == 401
        assert (await typo.get("/tools/crew/v1/me")).status_code == 500
        sent_on = await blank.get("/tools/crew/inbox", headers=HTML)
        assert sent_on.headers["location"] == "/tools/crew/signin?then=%2Finbox"
