"""A refund desk as an `llm` agent, a graph and a pipeline. Its answer is wrong until its prompt is mended."""

import json
import re

from tests.support.provider import call, say

CODE = """
from pathlib import Path
from langchain.agents import create_agent
from ledger import note, wait_for
from steadycrew import tool_context

def refund(order: int, amount: float, reason: str = "none") -> str:
    "Refund an order."
    note("refund", order=order, amount=amount, key=tool_context().idempotency_key)
    if order == 13:
        wait_for("finish")
    tool_context().slots.set("refunded", [*tool_context().slots.get("refunded", []), order])
    return f"Refunded {amount:g} of order {order}."

def lookup(order: int) -> dict:
    "Find an order."
    note("lookup", order=order)
    return {"order": order}

def looping(model, tools):
    return create_agent(model, tools, system_prompt=Path(__file__).with_name("prompt.md").read_text())
"""
TOOLS = "tools: [shop:refund, shop:lookup]"
GATE = "policy: {tools: {refund: {approval: 'args.amount > 50'}}}\n"
CREWS = {
    "llm": f"agents: {{clerk: {{prompt_file: prompt.md, {TOOLS}}}}}\n",
    "graph": f"agents: {{clerk: {{type: graph, graph: shop:looping, {TOOLS}}}}}\n",
    "pipeline": f"""
agents:
  clerk: {{system_prompt: Make the refund., {TOOLS}}}
  writer: {{prompt_file: prompt.md}}
graph: {{steps: [{{id: clerk}}, {{id: writer, prompt_template: 'Tell the customer: {{{{ input }}}}'}}]}}
""",
    "supervisor": f"""
agents:
  boss: {{type: supervisor}}
  clerk: {{prompt_file: prompt.md, {TOOLS}, return_direct: true}}
""",
}
WRONG, MENDED = "Refunds take 50 days.", "Refunds take 5 days."


def files(prompt=WRONG):
    return {"shop.py": CODE, "prompt.md": prompt}


def respond(request):
    if "transfer_to_clerk" in request.tools:
        return call("transfer_to_clerk", task="See to it.")
    asked = re.search(r"(Refund|Find) (\d+)(?: for (\d+))?", request.last)
    if asked and request.messages[-1]["role"] == "user" and request.tools:
        order = int(asked[2])
        return call("refund", order=order, amount=int(asked[3])) if asked[3] else call("lookup", order=order)
    promise = re.search(r"Refunds take \d+ days\.", request.system)
    return say(
        " ".join([request.last.removeprefix("Tell the customer: "), *([promise[0]] if promise else [])])
    )


async def deploy(lab, kind, prompt=WRONG, extra=GATE):
    await lab.stop()
    lab.provider.respond = respond
    return await lab.serve(CREWS[kind] + extra, files(prompt))


async def approved(lab, message="Refund 7 for 80", decision=None, **options):
    turn = await lab.send(message, **options)
    await lab.client.approve((await lab.approval(turn)).id, by="dana", **(decision or {}))
    return await turn.result()


async def forked(lab, turn, **options):
    return await (await lab.client.fork(turn.turn_id, **options)).result()


def as_received(request):
    """A kept request's messages, in the form in which the mock provider lists those that it got."""
    return [
        (one.role, one.text, [(made.name, made.args) for made in one.tool_calls], one.tool_call_id)
        for one in request.messages
    ]


def received(request):
    def calls(message):
        made = [one["function"] for one in message.get("tool_calls", ())]
        return [(one["name"], json.loads(one["arguments"])) for one in made]

    def text(content):
        return content if isinstance(content, str) else "".join(one.get("text", "") for one in content)

    return [
        (one["role"], text(one["content"]), calls(one), one.get("tool_call_id")) for one in request.messages
    ]
