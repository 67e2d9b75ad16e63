"""Turns that one release leaves waiting, and how a later one finishes them. See record_waiting.py."""

import asyncio
import json
import shutil
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

from steadycrew import local_servers
from tests.compatibility import dump, temporal_dump
from tests.support.lab import LEDGER, Lab
from tests.support.provider import Provider, call, fail

CREWS = Path(__file__).with_name("waiting-crews")
CREW_FILES = {
    "office": "crew.yaml",
    "local": "local.yaml",
    "report": "report.yaml",
    "studio": "studio.yaml",
    "project": "project",
    "treasury": "treasury.yaml",
}
REDIS, TEMPORAL = "waiting.redis.json", "waiting.temporal.json.gz"
AS_READ, FINISHED = "waiting.as-read.json", "finished.json"


@dataclass
class Case:
    crew: str
    # The model's replies before the turn stops, and after it goes on.
    before: list
    after: list
    # All that the crew's code notes in its ledger after the turn goes on.
    noted: list
    output: str
    message: str = "Go"
    # Arguments for `approve`.
    answer: dict = field(default_factory=dict)
    # The turn stops by failing, and goes on by `retry`.
    fails: bool = False
    # The turn waits for this key, and not for an approval.
    key: str | None = None
    # Arguments for an `approve` that leaves the turn waiting, before it is recorded.
    first_vote: dict | None = None
    # A key that is delivered before the turn is recorded, and that it comes to wait for only afterwards.
    early_key: str | None = None


def to(agent):
    return call(f"transfer_to_{agent}", task="Refund order 7")


REFUNDING = [call("look_up", order=7), call("refund", order=7)]
WRONG_DRAFT = ["Count them", "3 APPLES", "PASS"]

CASES = {
    "llm-agent": Case("office", [to("clerk"), *REFUNDING], ["Done"], ["refund 7"], "Done. Yours, clerk"),
    "graph-agent": Case("office", [to("looping"), *REFUNDING], ["Done"], ["refund 7"], "Done"),
    "graph-node": Case(
        "office",
        [to("careful"), "Something", fail(400)],
        [],
        ["refund 7"],
        "Something, ModelError, found 7, Fetched, OutOfStockError, KeyError, SteadycrewError, AccessError,"
        " LimitError, NotFoundError, VerificationError, refunded 7",
    ),
    "graph-interrupt": Case("office", [to("keeper")], [], [], "Yes. Lost: nothing", answer={"value": "Yes"}),
    "custom-agent": Case(
        "office", [to("teller"), "At once"], [], ["refund 7"], "At once, found 7, refunded 7. Yours, teller"
    ),
    "map": Case("office", [to("pipeline")], ["All three"], ["refund 7", "refund 8"], "All three"),
    "local-steps": Case("local", REFUNDING, ["Done"], ["refund 8"], "Done", answer={"args": {"order": 8}}),
    "task-planning": Case(
        "report",
        [call("refund", order=7)],
        [*WRONG_DRAFT, "13 APPLES"],
        ["refund 7", "tidy", "tidy"],
        "13 apples",
    ),
    "task-verifying": Case(
        "report", [*WRONG_DRAFT, "13 APPLES"], [], [], "13 apples", message="Ask before you pass it"
    ),
    "task-failed": Case(
        "report", [*WRONG_DRAFT, fail(400)], ["13 APPLES"], ["tidy"], "13 apples", fails=True
    ),
    "tool-media": Case("studio", [to("viewer"), call("photo"), REFUNDING[1]], ["Done"], ["refund 7"], "Done"),
    "left-out": Case(
        "studio", [to("viewer"), call("photo"), fail(400), REFUNDING[1]], ["Done"], ["refund 7"], "Done"
    ),
    "graph-inbox": Case(
        "studio", [to("archivist")], [], ["embed cats"], "edit 8, a cat", answer={"args": {"order": 8}}
    ),
    "project": Case("project", [], [], [], "Sent"),
    "tool-wait": Case(
        "treasury",
        [to("payer"), call("pay", invoice=1)],
        [call("pay", invoice=2), "Paid"],
        ["pay 2"],
        "Paid",
        key="payment:1",
        early_key="payment:2",
    ),
    "graph-wait": Case(
        "treasury", [to("looping"), call("pay", invoice=3)], ["Paid"], [], "Paid", key="payment:3"
    ),
    "agent-wait": Case("treasury", [to("waiter")], [], [], "delivered", key="word"),
    "question": Case(
        "treasury",
        [to("payer"), call("ask_user", question="Whose?")],
        ["Noted"],
        [],
        "Noted",
        answer={"value": "a@example.com"},
    ),
    "votes": Case(
        "treasury",
        [to("payer"), call("wire", amount=20)],
        ["Sent"],
        ["wire 30"],
        "Sent",
        answer={"roles": ["finance"]},
        first_vote={"by": "first", "roles": ["finance"], "args": {"amount": 30}},
    ),
}


@asynccontextmanager
async def crews_lab(home):
    """A lab on the local servers of `home`, with a mock provider, and the crews copied into its folder."""
    with Provider() as provider:
        async with (
            local_servers(home) as servers,
            Lab(servers.temporal_address, servers.redis_url, provider, home) as lab,
        ):
            shutil.copytree(CREWS, lab.folder)
            (lab.folder / "ledger.py").write_text(LEDGER)
            lab.env["MOCK_PROVIDER_URL"] = provider.url
            yield lab


@asynccontextmanager
async def restored(recording, home):
    """A lab whose Temporal and Redis are as the recording's release left them. It has no worker yet."""
    async with local_servers(home):
        pass
    temporal_dump.restore(home, recording / TEMPORAL)
    async with crews_lab(home) as lab:
        await dump.restore(lab.redis, json.loads((recording / REDIS).read_text()))
        yield lab


async def serve(lab):
    """In a new process, as after a deploy. In this one, a test may have imported what a worker doesn't."""
    await lab.spawn(*(lab.folder / file for file in CREW_FILES.values() if file != "crew.yaml"))


async def as_read(lab, turn_ids):
    """What the client tells of these turns, of their sessions, and of the crews' audit logs."""
    read = {"turns": {}, "sessions": {}, "audit": {}}
    for name in turn_ids:
        turn = read["turns"][name] = await lab.client.turn(name).state()
        read["sessions"][name] = await lab.client.session(turn.crew, turn.session_id, user_id=turn.user_id)
        read["audit"][turn.crew] = await lab.client.audit(turn.crew)
    return {
        kind: {name: one.model_dump(mode="json") for name, one in found.items()}
        for kind, found in read.items()
    }


async def finish(lab, name, case):
    """Let the turn `name` go on, check it against `case`, and return what must be alike on every release."""
    lab.provider.reset()
    lab.provider.queue(*case.after)
    earlier, handle = len(lab.ledger()), lab.client.turn(name)
    # A workflow that can't be replayed doesn't fail. It is tried again for ever.
    async with asyncio.timeout(60):
        if case.fails:
            handle = await lab.client.retry(name)
        elif case.key:
            await lab.client.deliver(case.crew, case.key, "delivered")
        else:
            await lab.client.approve((await lab.approval(handle)).id, by="ops", **case.answer)
        turn = await handle.result()
    noted = lab.ledger()[earlier:]
    assert turn.output == case.output, turn.output
    assert [entry["what"] for entry in noted] == case.noted, noted
    assert len(lab.provider.requests) == len(case.after) and not lab.provider.violations
    return {
        **turn.model_dump(mode="json", include={"crew_version", "output", "data", "usage", "slots"}),
        "steps": [[step.kind, step.agent, step.node] for step in turn.steps],
        "messages": [[message.role, message.agent, message.content] for message in turn.messages],
        "custom_events": [event.data for event in await lab.events(handle, "custom")],
        "requests": [request.messages for request in lab.provider.requests],
        # The call that waited keeps its idempotency key. Those of later calls may be random.
        "first_noted": noted[:1],
    }
