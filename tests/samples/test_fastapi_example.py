"""examples/fastapi_app.py, served on loopback."""

import asyncio
import json
import socket

import aiohttp
import pytest
import uvicorn

from examples import fastapi_app
from tests.support.docs import example
from tests.support.lab import eventually
from tests.support.provider import call

CUSTOMER, OTHER, APPROVER = ({"Authorization": f"Bearer {token}"} for token in ("c1", "c2", "a1"))


@pytest.fixture
async def http(lab, monkeypatch):
    crew = "agents: {a: {tools: [tools:refund]}}\npolicy: {tools: {refund: {approval: always}}}"
    await lab.serve(crew, {"tools.py": example("testing.md", "tools")})
    monkeypatch.setattr(fastapi_app, "CREW", lab.name)
    monkeypatch.setenv("TEMPORAL_ADDRESS", lab.addresses["temporal"])
    monkeypatch.setenv("REDIS_URL", lab.addresses["redis"])
    monkeypatch.setenv("CUSTOMER_TOKENS", "c1=customer-1,c2=customer-2")
    monkeypatch.setenv("APPROVER_TOKENS", "a1=ops")
    server = uvicorn.Server(uvicorn.Config(fastapi_app.app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listening:
        serving = asyncio.create_task(server.serve([listening]))
        await eventually(lambda: server.started)
        async with aiohttp.ClientSession(f"http://127.0.0.1:{listening.getsockname()[1]}") as session:
            yield session
        server.should_exit = True
        await serving


async def read_events(http, path, headers, until):
    events = []
    async with http.get(path, headers=headers) as response:
        assert response.content_type == "text/event-stream"
        while not events or events[-1]["event"] != until:
            block = (await response.content.readuntil(b"\n\n")).decode()
            assert block, events
            if not block.startswith(":"):
                events.append(dict(line.split(": ", 1) for line in block.strip().splitlines()))
    return events


async def test_a_stream_resumes_after_an_approver_has_decided(http, lab, provider):
    async def status(method, path, headers, **options):
        async with http.request(method, path, headers=headers, **options) as response:
            return response.status

    provider.queue(call("refund", order=7, amount=80), "I have refunded 60.")
    started = await (await http.post("/turns", json={"message": "Refund"}, headers=CUSTOMER)).json()
    turn = f"/turns/{started['turn_id']}"
    before = await read_events(http, f"{turn}/events", CUSTOMER, until="approval")
    (approval,) = (await (await http.get("/approvals", headers=APPROVER)).json())["items"]
    decide = f"/approvals/{approval['id']}"

    assert await status("GET", f"{turn}/events", OTHER) == 404
    assert await status("GET", f"{turn}/events", CUSTOMER | {"Last-Event-ID": "latest"}) == 422
    intruding = {"message": "Hi", "session_id": started["session_id"]}
    assert await status("POST", "/turns", OTHER, json=intruding) == 404
    assert await status("POST", decide, CUSTOMER, json={"approve": True}) == 401
    assert await status("POST", decide, APPROVER, json={"approve": True, "arg": {}}) == 422
    edited = {"approve": True, "args": {"order": 7, "amount": 60}}
    assert await status("POST", decide, APPROVER, json=edited) == 200
    assert await status("POST", decide, APPROVER, json={"approve": False}) == 409

    resumed = CUSTOMER | {"Last-Event-ID": before[-1]["id"]}
    after = await read_events(http, f"{turn}/events", resumed, until="done")
    assert before + after == await read_events(http, f"{turn}/events", CUSTOMER, until="done")
    assert {event["event"] for event in after} == {"approval_resolved", "text", "done"}
    assert "".join(json.loads(event["data"]).get("text", "") for event in after) == "I have refunded 60."
    assert "Refunded 60 on order 7" in provider.requests[-1].last
    assert (await (await http.get(turn, headers=CUSTOMER)).json())["status"] == "completed"
