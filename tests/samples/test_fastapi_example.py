"""examples/fastapi_app.py, served on loopback."""

from examples.fastapi_app import app, lifespan
from tests.support.desk import DESK, TOOLS
from tests.support.provider import call
from tests.support.web import ok, read_events, serving


async def test_its_customer_sends_a_turn_and_its_approver_decides(lab, provider, monkeypatch):
    await lab.serve(DESK, TOOLS)
    provider.queue(call("refund", order=7, amount=80), "Refunded.")
    monkeypatch.setenv("TEMPORAL_ADDRESS", lab.addresses["temporal"])
    monkeypatch.setenv("REDIS_URL", lab.addresses["redis"])
    monkeypatch.setenv("CUSTOMER_TOKENS", "c1=customer-1")
    monkeypatch.setenv("APPROVER_TOKENS", "a1=ops")
    async with lifespan(app), serving(app, lab.client) as web:
        customer, approver, stranger = [await web.http(token) for token in ("c1", "a1", None)]
        sent = ok(await customer.post(f"/crew/v1/crews/{lab.name}/turns", json={"message": "Refund"}))
        events = f"/crew/v1/turns/{sent['turn_id']}/events"
        approval = (await read_events(customer, events, until="approval"))[-1]["approval"]
        decision = f"/crew/v1/approvals/{approval['id']}/decision"
        answers = [
            await one.post(decision, json={"decision": "approve"}) for one in (stranger, customer, approver)
        ]
        assert [answer.status_code for answer in answers] == [401, 404, 200]
        assert (await read_events(customer, events))[-1]["status"] == "completed"
    assert lab.ledger("refund")[0]["approver"] == "ops"
