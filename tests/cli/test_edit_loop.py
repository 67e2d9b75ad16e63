"""`--reload` and the terminal chat, used as a person uses them."""

import asyncio
import json
import re
import signal

import aiohttp

from tests.support.desk import DESK, TOOLS, results
from tests.support.forks import start_steadycrew
from tests.support.lab import eventually
from tests.support.provider import call, say
from tests.support.receiver import SECRET, Receiver
from tests.support.terminal import Terminal

UP, LEFT, CTRL_C, CTRL_D = "\x1b[A", "\x1b[D", "\x03", "\x04"


def edit(file, old, new):
    text = file.read_text()
    assert old in text
    file.write_text(text.replace(old, new))


async def enter(terminal, keys, *shown):
    """Type a line at the chat's next prompt, and wait for what it leads to."""
    await terminal.shows("\x1b[?2004h")  # The line editor turns on bracketed paste.
    terminal.type(keys + "\r")
    for text in shown:
        await terminal.shows(text)


async def test_a_chat_keeps_its_session_and_its_next_message_uses_the_edit(lab, provider):
    folder = lab.write(DESK, TOOLS)
    provider.queue(say("One"), say("Two"), call("lookup", order=1), say("Three"), say("Four"), say("Five"))
    terminal = await Terminal().start(lab, "run", folder, "--reload")
    await enter(terminal, f"junk{CTRL_C}Helo{LEFT}l", "completed")
    assert provider.requests[0].last == "Hello"

    edit(folder / "crew.yaml", "You handle refunds.", "You are curt.")
    await enter(terminal, f"{UP} again", "after an edit of crew.yaml", "completed")
    request = provider.requests[1]
    assert "You are curt." in request.system and "One" in request.text and request.last == "Hello again"

    edit(folder / "tools.py", '"total": 120', '"total": 999')
    await enter(terminal, "//look it up", "completed")
    assert provider.requests[2].last == "/look it up" and "999" in results(provider.requests[3])[0]

    edit(folder / "tools.py", "import asyncio", "import asyncio as")
    for text in ("tools.py:2: SyntaxError", "goes on serving"):
        await terminal.shows(text)
    terminal.type("/nwe\r")
    await terminal.shows('There is no command /nwe. Did you mean "/new"?')
    await enter(terminal, "Still there?", "The last edit was not loaded", "Four", "completed")
    edit(folder / "tools.py", "import asyncio as", "import asyncio")
    await enter(terminal, "/new", "Now in session")
    await enter(terminal, "\x1b[200~Two\rlines\x1b[201~", "Five", "completed")
    assert provider.requests[-1].last == "Two\nlines" and "Hello" not in provider.requests[-1].text
    assert terminal.screen.count(b"Reloaded") == 3
    await terminal.shows("\x1b[?2004h")
    terminal.type(CTRL_C)
    assert await terminal.process.wait() == 1


async def test_an_approval_that_is_put_off_can_be_resumed_cancelled_or_left(lab, provider):
    refund = call("refund", order=7, amount=10)
    provider.queue(refund, say("Elsewhere"), say("Refunded"), refund, refund, say("Done"), say("Hi"), refund)
    terminal = await Terminal().start(lab, "run", lab.write(DESK, TOOLS), "--session", "s")

    async def put_off(keys):
        await enter(terminal, keys, "Approve?")
        terminal.type("later\n")
        await terminal.shows("/resume goes back to it")

    await put_off("Refund\ry")  # The line editor reads both lines at once.
    assert b"has been ignored" in terminal.screen
    await enter(terminal, "Are you there?", "was not sent")
    await enter(terminal, "/help", "/cancel", "double it")
    await enter(terminal, "/new", "Now in session")
    await enter(terminal, "Something else", "Elsewhere", "completed")
    await enter(terminal, "/resume", "Back in session s", "Approve?")
    assert lab.ledger() == []
    terminal.type("y\n")
    await terminal.shows("completed")

    await put_off("Again")
    await enter(terminal, "/cancel", "cancelled in")
    await enter(terminal, "/resume", "No turn of this chat is waiting")
    await put_off("Once more")
    await lab.client.approve((await lab.client.approvals(lab.name)).items[0].id)
    await eventually(lambda: len(lab.ledger()) == 2)
    await enter(terminal, "Hello", "Done", "Hi", "completed")

    await put_off("The last")
    await terminal.shows("\x1b[?2004h")
    terminal.type(CTRL_D)
    for text in ("steadycrew approve", "--turn-id"):
        await terminal.shows(text)
    assert await terminal.process.wait() == 3 and len(lab.ledger()) == 2
    assert not any("Are you there?" in request.text for request in provider.requests)


async def test_a_pipe_has_no_commands(lab, provider):
    provider.queue(say("One"), say("Two"))
    chat = await lab.cli("run", lab.write(DESK, TOOLS), stdin=b"/new\n//quit\n")
    assert (chat.code, [request.last for request in provider.requests]) == (0, ["/new", "//quit"])


async def test_serve_reloads_under_open_turns_and_an_undone_edit_is_the_newest_again(lab, provider, tmp_path):
    folder, other, receiver = lab.write(DESK, TOOLS), tmp_path / f"other-{lab.name}", Receiver()
    other.mkdir()
    (other / "crew.yaml").write_text("agents: {echo: {type: custom, handler: tools:echo}}\n")
    (other / "tools.py").write_text("def echo(state):\n    return 'first'\n")
    pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
    command = ("serve", folder, other, "--reload", "--port=0", "--json")
    server = await start_steadycrew(*command, env=lab.env | {"HOOK_SECRET": SECRET}, **pipes)
    lab._processes.append(server)
    ready = json.loads(await server.stdout.readline())

    async def says(text):
        """The next line of standard error that has `text`."""
        while text not in (line := (await asyncio.wait_for(server.stderr.readline(), 30)).decode()):
            assert line and "Reloaded" not in line, line
        return line

    async def reloaded(file, old, new):
        edit(file, old, new)
        return re.search(r"version (\w+)", await says("Reloaded"))[1]

    provider.queue(call("refund", order=7, amount=10), call("lookup", order=666))
    waiting = await lab.send()
    approval = await lab.approval(waiting)
    running = await lab.send()
    await eventually(lambda: lab.ledger("lookup"))
    first = (await running.state()).crew_version

    # B has a new body for a tool, bans one, has one fewer, and has a webhook.
    assert await reloaded(folder / "tools.py", '"total": 120', '"total": 5') == first
    text = (folder / "crew.yaml").read_text()
    stricter = text.replace("  tools:\n", "  tools:\n    lookup: {allow: false}\n").replace(
        ", tools:ponder", ""
    )
    stricter += f"notify: [{{url: '{receiver.url}', secret_env: HOOK_SECRET, events: [approval]}}]\n"
    second = await reloaded(folder / "crew.yaml", text, stricter)
    provider.queue(say("Found"), say("Refunded"), call("refund", order=8, amount=1))
    lab.open_gate("finish")
    assert (await running.result()).output == "Found" and "120" in results(provider.requests[-1])[0]
    await lab.client.approve(approval.id)
    assert (await waiting.result()).crew_version == first != second and len(lab.ledger("lookup")) == 1
    async with receiver.listening():
        on_second = await lab.send()
        approval = await lab.approval(on_second)
        await eventually(lambda: receiver.taken)

    assert await reloaded(folder / "crew.yaml", stricter, text) == first
    provider.queue(call("lookup", order=1), say("Five"), say("Refunded"))
    assert (await lab.run()).crew_version == first and '"total": 5' in results(provider.requests[-1])[0]
    await lab.client.approve(approval.id)
    assert (await asyncio.wait_for(on_second.result(), 30)).crew_version == second

    edit(other / "crew.yaml", "agents:", f"name: {lab.name}\nagents:")
    await says("Two crews are called")
    await reloaded(other / "crew.yaml", f"name: {lab.name}", f"name: renamed-{lab.name}")
    await reloaded(other / "tools.py", "first", "second")
    for name, output in [(f"renamed-{lab.name}", "second"), (other.name, "first")]:
        assert (await (await lab.client.send(name, "Hi")).result()).output == output

    headers = {"Authorization": f"Bearer {ready['token']}"}
    async with aiohttp.request("GET", f"{ready['url']}/turns?crew={lab.name}", headers=headers) as page:
        assert waiting.turn_id in await page.text()
    assert await lab.kill(server, signal.SIGINT) == 0 and b"Reloaded" not in await server.stderr.read()
