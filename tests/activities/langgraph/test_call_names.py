"""A new call is named in one request, with the same outcome as if it had taken several."""

import asyncio
import secrets
from types import SimpleNamespace

import pytest

from steadycrew.activities.langgraph.recording import call_names
from steadycrew.activities.langgraph.recording.call_names import CallNames
from steadycrew.core.requests import input_record, ticket_for
from steadycrew.core.wire.protocol import Request
from steadycrew.core.wire.step_ids import StepId
from steadycrew.core.wire.stored import Pin
from steadycrew.store import Store, keys
from steadycrew.store.connection import Connection
from steadycrew.store.turn.leases import Lease

FRAME = StepId("1-a")
TASK = SimpleNamespace(path="node:1", attempt=1, node="node")
# Each run of a node makes groups of calls. Those in a group run side by side.
RUNS = {
    "the same calls": [[["a"], ["a"], ["b"]], [["a"], ["a"], ["b"], ["c"]]],
    "other arguments": [[["a"], ["b"]], [["a"], ["c"], ["d"]]],
    "side by side at first": [[["a", "b"], ["c"]], [["d"], ["b"], ["e"]]],
    "side by side later": [[["a"], ["b"]], [["c", "d"]]],
}


@pytest.fixture
async def store(servers):
    connection = await Connection.open(servers.redis_url, outage_timeout=10)
    yield Store(connection)
    await connection.close()


async def running_step(store):
    turn, request = store.turn(f"turn-{secrets.token_hex(6)}"), Request(message="Go")
    await turn.create(ticket_for(turn.id, "crew", request), input_record(request))
    await turn.claim("run", "version", "default")
    await turn.admit(Pin(), [])
    lease = Lease(turn.id, FRAME.child(1))
    await lease.take(store.connection, [])
    return SimpleNamespace(
        store=store,
        turn=turn,
        lease=lease,
        journal=turn.step_journal(lease),
        step=SimpleNamespace(epoch=0),
        is_nested=False,
        warn=lambda *_: asyncio.sleep(0),
    )


async def names_and_facts(store, subject, runs):
    context, given = await running_step(store), []
    for groups in runs:
        names = CallNames(context, FRAME)
        for group in groups:
            given += await asyncio.gather(*(names.name(TASK, subject, one, exact=False) for one in group))
    marks = await store.connection.do("HGETALL", keys.turn(context.turn.id) + "marks")
    await context.turn.delete()
    return given, {name: text for name, text in marks.items() if name.startswith("fact:") and text}


@pytest.mark.parametrize("subject", ["model", "tool:pay"])
@pytest.mark.parametrize("case", RUNS)
async def test_names_and_facts_are_those_of_the_plain_path(store, monkeypatch, subject, case):
    in_one_request = await names_and_facts(store, subject, RUNS[case])
    monkeypatch.setattr(call_names, "remember_if_new", lambda *_, **__: asyncio.sleep(0, False))
    assert in_one_request == await names_and_facts(store, subject, RUNS[case])


@pytest.mark.parametrize("case", RUNS)
async def test_names_and_facts_are_the_same_if_each_request_is_sent_twice(store, monkeypatch, case):
    sent_once, remember = await names_and_facts(store, "tool:pay", RUNS[case]), call_names.remember_if_new

    async def twice(*arguments, **options):
        await remember(*arguments, **options)
        store.connection.interruptions += 1
        return await remember(*arguments, **options)

    monkeypatch.setattr(call_names, "remember_if_new", twice)
    assert await names_and_facts(store, "tool:pay", RUNS[case]) == sent_once


async def test_one_request_names_a_new_call_and_looks_it_up(store, monkeypatch):
    context, sent, send = await running_step(store), [], store.connection._send
    monkeypatch.setattr(store.connection, "_send", lambda requests: sent.append(requests) or send(requests))
    name = await CallNames(context, FRAME).name(TASK, "model", "Hello", exact=False)
    found = await context.journal.look_up(name)
    assert len(sent) == 1
    assert found == await context.turn.journal.look_up(name)
    await context.turn.delete()
