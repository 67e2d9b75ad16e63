"""Cost by tenant and user, and tenants' own limits, over HTTP and in the console."""

import asyncio
from pathlib import Path

from playwright.async_api import expect

from tests.client.costs.spending import search, serve, trust_briefly
from tests.support.web import error_of, ok


async def test_a_tenants_operator_sees_only_their_own_and_sets_no_limit(lab, web, monkeypatch):
    trust_briefly(monkeypatch)
    await serve(lab)
    await asyncio.gather(search(lab, "acme", "ann"), search(lab, "rival/x", "rival-bo"), search(lab))
    admin = await web.caller("chief", "operator", tenant=None)
    own = await web.caller("clerk", "operator", tenant="acme")
    crew = f"/v1/crews/{lab.name}"
    for tenant in ("acme", "rival/x"):
        limit = ok(await admin.put(f"{crew}/tenant-limits/{tenant}", json={"daily_limit_usd": 2.5}))
        assert (limit["tenant_id"], limit["own"]) == (tenant, ["daily_limit_usd"])

    assert ok(await admin.get(f"{crew}/budget?by=tenant"))["spent_usd"] == 0.75
    report = ok(await own.get(f"{crew}/budget"))
    assert (report["spent_usd"], report["limit_usd"], report["by_tool"]) == (0.25, 2.5, {"search": 0.25})
    download = await own.get(f"{crew}/budget?by=user&format=csv")
    assert download.content == b"\xef\xbb\xbftenant,user,note,spent_usd\r\nacme,ann,,0.25\r\n"
    assert download.headers["content-type"] == "text/csv; charset=utf-8"
    for path in (f"{crew}/budget?by=tenant", f"{crew}/tenant-limits", f"/crews/{lab.name}?by=tenant"):
        mine, whole = (await own.get(path)).text, (await admin.get(path)).text
        assert "acme" in mine and "rival" not in mine and "0.75" not in mine and "rival" in whole
    assert "$0.25 today" in (await own.get("/crews")).text
    for path in (f"{crew}/budget?tenant_id=rival/x", f"/crews/{lab.name}?tenant_id=rival/x"):
        assert (await own.get(path)).status_code == 403
    assert (await own.put(f"{crew}/tenant-limits/acme", json={"daily_limit_usd": 9})).status_code == 403
    assert (await own.delete(f"{crew}/tenant-limits/acme")).status_code == 403
    assert error_of(await admin.get(f"{crew}/budget?format=csv"))[1] == "UsageError"
    assert ok(await admin.delete(f"{crew}/tenant-limits/acme"))["daily_limit_usd"] is None


async def test_the_crew_page_leads_from_tenants_to_users_and_their_csv(lab, web, open_page, monkeypatch):
    trust_briefly(monkeypatch)
    await serve(lab)
    await asyncio.gather(search(lab, "<b>acme", "=cmd()"), search(lab))
    await lab.client.set_tenant_limit(lab.name, "<b>acme", monthly_limit_usd=40)
    token = (await web.caller("chief", "operator", tenant=None)).token
    page = await open_page(f"{web.url}/signin?token={token}&then=/crews/{lab.name}")
    await expect(page.locator(".limits")).to_contain_text("$40.00")
    await expect(page.locator(".costs tfoot")).to_contain_text("$0.50")
    await page.get_by_role("link", name="<b>acme").click()
    await expect(page.get_by_role("cell", name="=cmd()")).to_be_visible()
    async with page.expect_download() as started:
        await page.get_by_role("link", name="as CSV").click()
    saved = Path(await (await started.value).path())
    assert saved.read_text("utf-8-sig").splitlines()[1:] == ["'<b>acme,'=cmd(),,0.25"]
    await page.get_by_label("Month or day").fill("soon")
    await page.get_by_role("button", name="Show").click()
    await expect(page.locator(".notice")).to_contain_text('"soon" is no period')
