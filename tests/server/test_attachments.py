"""Attachments over HTTP and in the console's chat."""

import base64
import json
from pathlib import Path

from playwright.async_api import expect

from tests.server.test_console import write
from tests.support.desk import results
from tests.support.provider import call
from tests.support.web import ok
from tests.turns.attachments.filing import CLERK, CODE, PNG, md5

PAGE = b"<script>window.pwned=1</script>"


async def sent(http, lab, files, **more):
    listed = [
        {"name": name, "base64": base64.b64encode(data).decode(), **more} for name, data in files.items()
    ]
    turn = ok(await http.post(f"/v1/crews/{lab.name}/turns", json={"session_id": "s", "attachments": listed}))
    await lab.client.turn(turn["turn_id"]).result()


async def test_a_file_is_stored_for_tools_and_downloads_as_plain_bytes(lab, web, provider):
    await lab.serve(CLERK, CODE)
    provider.queue(call("weigh", name='"ü".html'), "Done")
    owner, path = await web.caller("ann"), f"/v1/crews/{lab.name}/attachments"
    await sent(owner, lab, {'"ü".html': PAGE})
    assert results(provider.requests[1]) == [md5(PAGE)] and "pwned" not in provider.requests[1].text
    (listed,) = ok(await owner.get(f"{path}?session_id=s"))["items"]
    file = await owner.get(f"{path}/{listed['id']}?session_id=s")
    assert (file.content, file.headers["content-type"]) == (PAGE, "application/octet-stream")
    assert file.headers["content-disposition"] == "attachment; filename*=UTF-8''%22%C3%BC%22.html"
    assert "sandbox" in file.headers["content-security-policy"]


async def test_a_crew_with_no_read_attachment_is_shown_what_a_model_can_take(lab, web, provider):
    await lab.serve("agents: {clerk: {tools: [tools:weigh]}}", CODE)
    provider.queue(call("weigh", name="sheet.xlsx"), "Done", "Noted")
    owner = await web.caller("ann")
    await sent(owner, lab, {"photo.png": PNG, "notes.txt": b"Shown", "sheet.xlsx": b"PK\0\0"})
    await sent(owner, lab, {"private.txt": b"Hidden"}, inline=False)
    last = provider.requests[-1]
    assert base64.b64encode(PNG).decode() in json.dumps(last.body)
    assert "Shown" in last.text and "Hidden" not in last.text and results(last) == [md5(b"PK\0\0")]


async def test_the_chat_stores_a_file_and_links_to_it(lab, sign_in, provider):
    await lab.serve(CLERK, CODE)
    provider.queue("Noted")
    page = await sign_in("ann", at=f"/chat?crew={lab.name}")
    file = {"name": "page.html", "mimeType": "text/html", "buffer": PAGE}
    await page.get_by_label("Attach files").first.set_input_files([file])
    await write(page, "Keep this")
    await expect(page.get_by_text("Noted").first).to_be_visible()
    await expect(page.locator(".message.user")).to_have_text("Keep this page.html")
    async with page.expect_download() as started:
        await page.get_by_role("link", name="page.html").click()
    download = await started.value
    assert (download.suggested_filename, Path(await download.path()).read_bytes()) == ("page.html", PAGE)
    assert "pwned" not in provider.requests[0].text
