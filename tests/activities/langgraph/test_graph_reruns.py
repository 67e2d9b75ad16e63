"""When a node runs again, a gated or priced call never takes another call's result."""

import asyncio

from tests.support.graphs import approve_next, crew, gate, noted

RERUN = """
    import datetime, secrets

    STAMPS = {
        "none": lambda: "",
        "time": lambda: datetime.datetime.now().isoformat(timespec="seconds"),
        "uuid": lambda: f"{uuid.uuid4()} at {time.time()}",
        "token": lambda: "T" + secrets.token_urlsafe(16),
    }

    @tool
    def pay(case: str, order: str, stamp: str) -> str:
        "Pay an order."
        note("pay", case=case)
        return order

    def act(state):
        case = state["messages"][-1].text
        first, second, stamp = case.split()
        order = second if count(case) else first
        paid = pay.invoke({"case": case, "order": order, "stamp": STAMPS[stamp]()})
        note(case)
        interrupt("Go on?")
        return said(paid)

    graph = line(act)
"""


async def test_a_priced_call_takes_an_earlier_result_only_if_no_more_than_a_stamp_differs(lab):
    await lab.serve(*crew(RERUN, "policy: {tools: {pay: {cost_usd: 1}}}"))
    calls_made = {
        "A D none": 2,
        "100001 100002 none": 2,
        "100001 100002 time": 2,
        "100001 100002 uuid": 2,
        "100001 100001 time": 1,
        "100001 100001 uuid": 1,
        "100001 100001 token": 1,
    }

    async def outcome(case):
        turn = await lab.send(case)
        await approve_next(lab, turn)
        output = (await turn.result()).output
        return output, sum(entry["case"] == case for entry in lab.ledger("pay"))

    outcomes = dict(zip(calls_made, await asyncio.gather(*map(outcome, calls_made)), strict=True))
    assert outcomes == {case: (case.split()[1], count) for case, count in calls_made.items()}


async def test_an_approval_does_not_pass_to_a_call_with_other_arguments(lab):
    source = """
        def act(state):
            return said(refund.invoke({"order": 100002 if is_open("changed") else 100001}))

        graph = line(act)
    """
    await lab.serve(*crew(source, gate("refund")))
    turn = await lab.send()
    await lab.approval(turn)
    lab.open_gate("changed")
    await approve_next(lab, turn)

    async for event in turn.events():
        if event.type == "approval" and event.approval.args == {"order": 100002}:
            assert noted(lab) == []
            await lab.client.approve(event.approval.id, by="ops")
    assert (await turn.result()).output == "refunded 10 of 100002"
    assert noted(lab) == ["refund"]
