"""MCP servers as sources of tools, against real server processes."""

import asyncio
import os
import signal
import socket
import sys

import psutil
import pytest

from steadycrew.errors import CrewError
from tests.support.docs import example
from tests.support.graphs import SHOP, approve_next
from tests.support.lab import eventually
from tests.support.provider import call, calls, say

SERVER = """
import os, sys
from fastmcp import Context, FastMCP
from fastmcp.server.dependencies import get_http_headers
from ledger import count, note

server = FastMCP("shop")

@server.tool(name="orders.look")
def look(order: int) -> dict:
    "Look an order up."
    note("look", pid=os.getpid(), token=os.environ.get("SHOP_TOKEN") or get_http_headers().get("x-token"))
    if order < 0:
        raise ValueError("no such order")
    return {"order": order, "paid": True}

@server.tool
def refund(order: int, context: Context) -> str:
    "Refund an order."
    note("refund", pid=os.getpid(), key=dict(context.request_context.meta)["idempotency_key"])
    if order == 13 and count("refund") == 1:
        os._exit(1)
    return f"refunded {order}"

where = {"transport": "http", "host": "127.0.0.1", "port": int(sys.argv[1])} if sys.argv[1:] else {}
server.run(show_banner=False, log_level="CRITICAL", **where)
"""
FILES = {"server.py": SERVER, "desk.py": SHOP + "graph = lambda model, tools: create_agent(model, tools)"}
STDIO = f"command: '{sys.executable}', args: [server.py], env: {{SHOP_TOKEN: marker-of-the-shop}}"
GATE = "policy: {tools: {refund: {approval: always}}}"


def crew(server, yaml=GATE, agent=""):
    return f"agents: {{desk: {{mcp_servers: [shop], {agent}}}}}\nmcp_servers: {{shop: {{{server}}}}}\n{yaml}"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class HttpServer:
    def __init__(self, folder):
        self.folder, self.port, self.process = folder, free_port(), None

    async def start(self):
        self.process = await asyncio.create_subprocess_exec(
            sys.executable, "server.py", str(self.port), cwd=self.folder
        )
        await eventually(self._listens, 60)

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    async def stop(self):
        if self.process and self.process.returncode is None:
            self.process.kill()
            await self.process.wait()


@pytest.fixture
async def http(lab):
    server = HttpServer(lab.folder)
    yield server
    await lab.stop()
    await server.stop()


def is_gone(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@pytest.mark.timeout(120)
async def test_a_stdio_server_is_governed_reused_restarted_and_stopped(lab, provider):
    await lab.serve(crew(STDIO), FILES)
    looks = [("orders_look", {"order": order}) for order in (1, -1, "one")]
    provider.queue(calls(*looks, ("refund", {"order": 1})), say("Done"))
    turn = await lab.send()
    approval = await lab.approval(turn)
    assert not lab.ledger("refund")
    await lab.client.approve(approval.id, by="ops")
    results = [message for message in (await turn.result()).messages if message.role == "tool"]

    assert [result.is_error for result in results] == [False, True, True, False]
    assert '"paid":true' in results[0].text
    assert "no such order" in results[1].text
    assert [activity for activity, _ in await lab.activities(turn)].count("call_tool") >= 4
    assert {entry["token"] for entry in lab.ledger("look")} == {"marker-of-the-shop"}
    (pid,) = {entry["pid"] for entry in lab.ledger()}

    os.kill(pid, signal.SIGKILL)
    await eventually(lambda: is_gone(pid))
    provider.queue(call("refund", order=2), say("Done"))
    turn = await lab.send()
    await approve_next(lab, turn)
    await turn.result()
    assert provider.requests[-1].last == "refunded 2"

    await lab.stop()
    await eventually(lambda: is_gone(lab.ledger()[-1]["pid"]))


@pytest.mark.timeout(120)
async def test_a_server_that_dies_in_a_graphs_gated_call_has_a_person_asked(lab, provider):
    await lab.serve(crew(STDIO, agent="type: graph, graph: 'desk:graph'"), FILES)
    provider.queue(call("refund", order=13), say("Done"))
    turn = await lab.send()
    await approve_next(lab, turn)
    unknown = await lab.approval(turn)
    assert (unknown.kind, len(lab.ledger())) == ("unknown_outcome", 1)
    await lab.client.approve(unknown.id, by="ops")
    await turn.result()
    assert provider.requests[-1].last == "refunded 13"
    first, second = lab.ledger()
    assert first["key"] == second["key"]


@pytest.mark.timeout(120)
async def test_an_http_server_gets_its_headers_and_is_reconnected_after_dying_in_a_call(lab, provider, http):
    server = f"url: 'http://127.0.0.1:{http.port}/mcp', headers: {{X-Token: marker-of-the-shop}}"
    lab.write(crew(server, GATE + "\nretry: {initial_interval: 0.2, max_attempts: 50}"), FILES)
    await http.start()
    await lab.serve()
    provider.queue(call("orders_look", order=1), call("refund", order=13), say("Done"))
    turn = await lab.send()
    await approve_next(lab, turn)
    assert (await approve_next(lab, turn)).kind == "unknown_outcome"
    await http.start()

    await turn.result()
    assert provider.requests[-1].last == "refunded 13"
    assert [entry["what"] for entry in lab.ledger()] == ["look", "refund", "refund"]
    assert lab.ledger("look")[0]["token"] == "marker-of-the-shop"
    assert b"marker-of-the-shop" not in await lab.history_bytes(turn)
    assert "marker-of-the-shop" not in str(await lab.redis_contents(f"*{lab.name}*"))

    for yaml, problem in [
        (crew(server + ", tools: [refnud]"), 'Did you mean "refund"'),
        (crew(server, "policy: {tools: {refnud: {approval: always}}}"), 'no agent has a tool "refnud"'),
        (crew(server, agent="tools: ['desk:refund']"), "Give the server a `prefix`"),
    ]:
        with pytest.raises(CrewError, match=problem):
            await lab.serve(yaml, FILES)


async def test_a_worker_does_not_start_without_its_server(lab):
    for server in ("command: ./no-such-program", f"command: '{sys.executable}', args: [-c, pass]"):
        with pytest.raises(CrewError, match=r"mcp_servers\.shop: the server can't be reached"):
            await lab.serve(crew(server), FILES)


async def test_the_manuals_server(lab, provider, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    await lab.serve(example("mcp.md", "crew"), {"shop.py": example("mcp.md", "server")})
    provider.queue(call("shop_refund", order=7, amount=80), say("Done"))
    turn = await lab.send()
    await approve_next(lab, turn)
    await turn.result()
    assert provider.requests[-1].last == "Refunded 80 of order 7"
