"""A tool that pays and then waits for the bank, in each kind of agent. Tests of waits and rules share it."""

from temporalio.api.sdk.v1 import WorkflowMetadata

from tests.support.desk import results
from tests.support.lab import eventually
from tests.support.provider import call, say

CODE = {
    "bank.py": """
    from decimal import Decimal
    from langchain.agents import create_agent
    from langchain_core.tools import tool
    from ledger import count, note, wait_for
    from steadycrew import Wait, WaitTimeoutError, ask_user, tool_context

    @tool
    def pay(invoice: int, amount: Decimal = Decimal(10), seconds: float = 600) -> Wait:
        "Pay an invoice."
        note("pay", invoice=invoice, amount=str(amount), approver=tool_context().approver)
        tool_context().slots.set("paying", invoice)
        return Wait(f"payment:{invoice}", timeout_seconds=seconds, note="Waiting for the bank")

    @tool
    def wire(amount: Decimal, to: str = "Acme") -> str:
        "Send money at once."
        note("wire", amount=str(amount), to=to, approver=tool_context().approver)
        if to == "Slow" and count("wire") == 1:
            wait_for("finish")
        return f"sent {amount}"

    @tool
    def nap(seconds: float) -> Wait:
        "Sleep."
        note("nap")
        return Wait(timeout_seconds=seconds)

    def looping(model, tools):
        return create_agent(model, tools)

    async def teller(state):
        try:
            return {"bank": await pay.ainvoke({"invoice": 7, **tool_context().context})}
        except WaitTimeoutError as error:
            return f"Unsure: {error}"

    def asker(state):
        return "You said " + ask_user.invoke({"question": "Which invoice?", "choices": ["Old", "New"]})

    def waiter(state):
        note("waiter")
        return Wait("payment:7", timeout_seconds=tool_context().context.get("seconds", 600))

    def sleeper(state):
        return Wait(timeout_seconds=0.2)

    def echo(state):
        return "Got " + state["messages"][-1].text
    """
}
TOOLS = "[bank:pay, bank:wire, bank:nap, ask_user]"
AGENTS = {
    "llm": f"agents: {{clerk: {{tools: {TOOLS}}}}}\n",
    "graph": f"agents: {{clerk: {{type: graph, graph: bank:looping, tools: {TOOLS}}}}}\n",
    "local steps": f"agents: {{clerk: {{tools: {TOOLS}}}}}\nexecution: {{local_steps: true}}\n",
}
CLERK = AGENTS["llm"]
WAITING_STEPS = """
agents:
  waiter: {type: custom, handler: bank:waiter}
  asker: {type: custom, handler: bank:asker}
  teller: {type: custom, handler: bank:teller}
graph: {steps: [{id: waiter}, {id: asker}, {id: teller}]}
"""
PAID = {"paid": True}


async def deliver(lab, value=PAID, key="payment:7", **options):
    return await lab.client.deliver(lab.name, key, value, **options)


async def waits_of(turn, count=1):
    """The turn's open waits, once there are `count` of them."""

    async def found():
        state = await turn.state()
        assert state.ended_at is None, f"the turn is {state.status}: {state.error or state.output}"
        return len(state.waits) == count and state.waits

    return await eventually(found)


async def details_of(lab, turn):
    """What the Temporal UI shows as the turn's current details."""
    handle = lab.temporal.get_workflow_handle(turn.turn_id)
    return (await handle.query("__temporal_workflow_metadata", result_type=WorkflowMetadata)).current_details


async def use_waits(lab):
    """Votes, a question, a delivery, a schedule and deletion, each with its exact result."""
    await lab.stop()
    await lab.serve(CLERK + "policy: {tools: {pay: {approval: [{count: 2}]}}}", CODE)
    lab.provider.respond, paid_before = None, len(lab.ledger("pay"))
    lab.provider.queue(call("ask_user", question="Which?"), call("pay", invoice=7), say("Paid"))
    turn = await lab.send(user_id="payer")
    await lab.client.answer((await lab.approval(turn)).id, "The last")
    approval = await lab.approval(turn)
    assert (await lab.client.approve(approval.id, by="one")).needs[0].count == 1
    assert (await lab.client.approve(approval.id, by="two")).needs == []
    await waits_of(turn)
    await deliver(lab)
    assert (await turn.result()).usage.tool_calls == 2 and len(lab.ledger("pay")) == paid_before + 1
    assert results(lab.provider.requests[-1]) == ["The last", '{"paid": true}']
    await lab.client.schedule(lab.name, "yearly", "Pay", cron="@yearly", user_id="payer")
    assert (await lab.client.delete_user("payer")).schedules == 1


# A tool that runs until the gate "bank" opens, and notes when it begins, is stopped or pays.
SLOW_PAY = '''
    import asyncio
    from ledger import is_open, note

    async def pay():
        """Pay."""
        note("began")
        try:
            while not is_open("bank"):
                await asyncio.sleep(0.02)
        except asyncio.CancelledError:
            await asyncio.sleep(0.1)
            note("stopped")
            raise
        note("paid")
        return "paid"
    '''
