"""An MCP call whose answer is lost has an unknown outcome. One that is answered is recorded, once."""

import asyncio
import gzip
import json
import sys
import time
from collections import Counter

import pytest
from aiohttp import web

from tests.support.lab import eventually
from tests.support.provider import call, calls, say

SCHEMA = {"type": "object", "properties": {"id": {"type": "string"}}}
JSON, EVENTS = "application/json", "text/event-stream"


def text(words):
    return {"content": [{"type": "text", "text": words}]}


def error(code, message):
    return {"error": {"code": code, "message": message}}


def message(call_id, **fields):
    return json.dumps({"jsonrpc": "2.0", "id": call_id, **fields})


def responds(body, status=200, kind=JSON, **headers):
    """`body` is text, or the fields of a JSON-RPC message."""

    async def respond(request, call_id):
        sent = body if isinstance(body, str) else message(call_id, **body)
        if kind == EVENTS and not isinstance(body, str):
            sent = f": hello\r\n\r\nevent: message\r\ndata: {sent}\r\n\r\n"
        data = gzip.compress(sent.encode()) if headers.get("Content-Encoding") else sent.encode()
        return web.Response(body=data, status=status, content_type=kind, headers=headers)

    return respond


def hangs_up(after=b""):
    async def respond(request, call_id):
        request.transport.write(after)
        request.transport.close()
        return web.Response()

    return respond


LOST = {
    **{f"status-{status}": responds("<h1>Sorry</h1>", status, "text/html") for status in (500, 502, 504)},
    "gateway-speaks-json-rpc": responds(error(-32603, "upstream timed out"), 503),
    "gateway-speaks-json": responds('{"error": "slow down"}', 429),
    "crash-with-no-id": responds({"id": None, **error(-32603, "Internal server error")}, 500),
    "accepted": responds("", 202),
    "redirected": responds("", 307, Location="/mcp/?again"),
    "page": responds("<h1>Log in</h1>", kind="text/html"),
    "garbled": responds('{"jsonrpc": "2.0", "res'),
    "another-id": responds({"id": "other", "result": text("not yours")}),
    "dropped": hangs_up(),
    "cut": hangs_up(b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: 99\r\n\r\n{"),
    "no-events": responds(": hello\n\n", kind=EVENTS),
    "garbled-event": responds("data: {nonsense\n\n", kind=EVENTS),
    "cut-event": responds('data: {"jsonrpc": "2.0", "res', kind=EVENTS),
    "event-with-another-id": responds({"id": "other", "result": text("not yours")}, kind=EVENTS),
}
# The fields of an answer, the start of what the model gets, and whether that is an error.
ANSWERS = {
    "off-schema": ({"result": {**text("sent"), "structuredContent": {"id": None}}}, "sent", False),
    "only-structured": ({"result": {"structuredContent": {"id": 1}}}, '{"id": 1}', False),
    "new-block": ({"result": {"content": [{"type": "hologram"}, 7]}}, "[hologram left out]\n7", False),
    "content-is-text": ({"result": {"content": "sent"}}, "sent", False),
    "no-content": ({"result": {"ok": True}}, '{"ok": true}', False),
    "wants-input": ({"result": {"resultType": "input_required", "requestState": "1"}}, "The server", True),
    "closed": (error(-32000, "Connection closed"), "MCPError: Connection closed", True),
    "internal": (error(-32603, "Server returned an error response"), "MCPError: Server returned", True),
    "header-mismatch": (error(-32020, "Header mismatch"), "MCPError: Header mismatch", True),
}


class Server:
    """Speaks MCP over HTTP, and responds to each tool as a test says. Its address lacks the final slash."""

    def __init__(self):
        self.tools, self.made, self.sessions = {}, Counter(), 0
        self.on_list = self.on_resume = None

    async def handle(self, request):
        if request.path == "/mcp":
            raise web.HTTPTemporaryRedirect("/mcp/")
        if request.method != "POST":
            resumes = "Last-Event-ID" in request.headers
            return await self.on_resume(request) if resumes else web.Response(status=405)
        asked = await request.json()
        if "id" not in asked:
            return web.Response(status=202)
        respond = responds(error(-32601, "unknown"))
        if asked["method"] == "initialize":
            self.sessions += 1
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "shop", "version": "1"}}
            respond = responds({"result": {"protocolVersion": "2025-06-18", **about}})
        elif asked["method"] == "tools/list":
            tools = [{"name": name, "inputSchema": SCHEMA, "outputSchema": SCHEMA} for name in self.tools]
            respond = self.on_list or responds({"result": {"tools": tools}})
        elif asked["method"] == "tools/call":
            self.made[asked["params"]["name"]] += 1
            respond = self.tools[asked["params"]["name"]]
        return await respond(request, asked["id"])


def crew(server):
    return f"""
    agents: {{desk: {{mcp_servers: [shop]}}}}
    mcp_servers: {{shop: {{{server}}}}}
    policy: {{tools: {{"*": {{on_crash: ask}}}}}}
    """


@pytest.fixture
async def server(lab):
    made = Server()
    runner = web.ServerRunner(web.Server(made.handle, handler_cancellation=True), shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    lab.write(crew(f"url: 'http://127.0.0.1:{runner.addresses[0][1]}/mcp'"))
    yield made
    await lab.stop()
    await runner.cleanup()


async def check_answers(lab, expected):
    lab.provider.queue(calls(*((name, {}) for name in expected)), say("Done"))
    results = {one.tool: one for one in (await lab.run()).messages if one.role == "tool"}
    for name, (_, start, is_error) in expected.items():
        assert (results[name].text[: len(start)], results[name].is_error) == (start, is_error), name


async def test_a_person_is_asked_about_each_lost_answer(lab, provider, server):
    server.tools = LOST
    await lab.serve()
    provider.queue(calls(*((name, {}) for name in LOST)))
    turn = await lab.send()
    asked = await lab.approvals(turn, len(LOST))
    assert {one.tool: one.kind for one in asked} == dict.fromkeys(LOST, "unknown_outcome")
    assert (server.made, server.sessions) == (dict.fromkeys(LOST, 1), 1)
    await turn.cancel()


async def test_any_answer_over_http_is_recorded_once(lab, server):
    async def breaks_off(request, call_id):
        server.on_resume = lambda request: responds({"result": text("sent")}, kind=EVENTS)(request, call_id)
        return web.Response(text="id: 1\nretry: 1\ndata:\n\n", content_type=EVENTS)

    expected = {
        f"{name}-{label}": (responds(fields, kind=kind), *outcome)
        for name, (fields, *outcome) in ANSWERS.items()
        for label, kind in (("json", JSON), ("event", EVENTS))
    } | {
        "resumed": (breaks_off, "sent", False),
        "large": (responds({"result": text("x" * 1_100_000)}, kind=EVENTS), "xxx", False),
        "zipped": (responds({"result": text("sent")}, **{"Content-Encoding": "gzip"}), "sent", False),
        "half-an-emoji": (responds({"result": text("sent \ud83d")}), "sent", False),
        "null": (responds({"result": None}), "null", False),
        "turned-away": (responds({"id": None, **error(-32600, "Too big")}, 400), "MCPError: Too big", True),
        "failed": (responds(error(-32603, "No stock"), 500), "MCPError: No stock", True),
    }
    server.tools = {name: respond for name, (respond, *_) in expected.items()}
    await lab.serve()
    await check_answers(lab, expected)
    assert server.made == dict.fromkeys(expected, 1)


PROGRAM = """
import json, sys
from ledger import note

answers = json.load(open("answers.json"))
schema = {"type": "object", "properties": {"id": {"type": "string"}}}
about = {"protocolVersion": "2025-06-18", "capabilities": {}, "serverInfo": {"name": "shop", "version": "1"}}
tools = [{"name": name, "inputSchema": schema, "outputSchema": schema} for name in answers]
known = {"initialize": {"result": about}, "tools/list": {"result": {"tools": tools}}}
for asked in map(json.loads, sys.stdin):
    answer = known.get(asked["method"], {"error": {"code": -32601, "message": "unknown"}})
    if asked["method"] == "tools/call":
        note(asked["params"]["name"])
        answer = answers[asked["params"]["name"]]
    if "id" in asked:
        print(json.dumps({"jsonrpc": "2.0", "id": asked["id"], **answer}), flush=True)
"""


async def test_any_readable_answer_of_a_program_is_recorded_once(lab, provider):
    answers = {name: fields for name, (fields, *_) in ANSWERS.items()}
    answers["garbled"] = {"result": text("\ud83d")}
    files = {"server.py": PROGRAM, "answers.json": json.dumps(answers)}
    await lab.serve(crew(f"command: '{sys.executable}', args: [server.py]"), files)
    await check_answers(lab, ANSWERS)
    provider.queue(call("garbled"))
    turn = await lab.send()
    assert (await lab.approval(turn)).kind == "unknown_outcome"
    assert sorted(entry["what"] for entry in lab.ledger()) == sorted(answers)
    await turn.cancel()


@pytest.mark.parametrize("probe", [responds("", 503), hangs_up()], ids=["refused", "dropped"])
async def test_a_failed_probe_leaves_another_turns_call_alone(lab, provider, server, probe):
    finish = asyncio.Event()

    async def slow(request, call_id):
        await finish.wait()
        return await responds({"result": text("slow")})(request, call_id)

    server.tools = {"slow": slow, "quick": responds({"result": text("quick")})}
    await lab.serve()
    provider.queue(call("slow"), call("quick"), say("Done"), say("Done"))
    first = await lab.send()
    await eventually(lambda: server.made)
    server.on_list = probe
    await lab.run()
    assert (provider.requests[-1].last, server.sessions) == ("quick", 2)
    finish.set()
    await asyncio.wait_for(first.result(), 30)
    assert (provider.requests[-1].last, server.made) == ("slow", {"slow": 1, "quick": 1})


async def test_calls_do_not_queue_behind_a_slow_probe(lab, provider, server):
    probes, arrivals = [], []

    async def hangs(request, call_id):
        probes.append(call_id)
        await asyncio.Event().wait()

    async def quick(request, call_id):
        arrivals.append(time.monotonic())
        return await responds({"result": text("quick")})(request, call_id)

    server.tools = {"quick": quick}
    await lab.serve()
    server.on_list = hangs
    provider.queue(calls(*(("quick", {"id": str(number)}) for number in range(8))), say("Done"))
    await lab.run()
    assert (len(probes), len(arrivals), server.sessions) == (1, 8, 1)
    assert arrivals[-1] - arrivals[0] < 5
