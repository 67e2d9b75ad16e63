"""Crews of plain steps, for tests of pipelines."""

import json
import textwrap

# `echo` wraps its input in its own name, so a result spells out the way that it came.
STEPS = """
import asyncio
from ledger import count, is_open, note

def echo(state):
    note("ran", agent=state["current_agent"], input=state["input"])
    value = state["input"]
    return f"{state['current_agent']}({value if isinstance(value, str) else ','.join(map(str, value))})"

def same(state):
    note("ran", agent=state["current_agent"], input=state["input"])
    return state["input"]

async def gated(state):
    note("waiting", agent=state["current_agent"])
    while not is_open("gate"):
        await asyncio.sleep(0.02)
    return echo(state)
"""


def pipeline(edges, steps="", *, joins="", rest="", **handlers):
    """A crew file. Each keyword is an agent and its handler in steps.py; `steps` defaults to those agents."""
    agents = {name: {"type": "custom", "handler": f"steps:{handler}"} for name, handler in handlers.items()}
    steps = steps or ", ".join(f"{{id: {name}}}" for name in handlers)
    graph = " ".join(f"{{steps: [{steps}], edges: [{edges}], joins: [{joins}]}}".split())
    return f"agents: {json.dumps(agents)}\ngraph: {graph}\n{textwrap.dedent(rest)}"


def code(more=""):
    return {"steps.py": STEPS + textwrap.dedent(more)}


def runs(lab, agent):
    """The input of each run of `agent`."""
    return [entry["input"] for entry in lab.ledger("ran") if entry["agent"] == agent]


def on_mock(lab):
    """Arguments for `load_crew` that put every agent on the mock provider."""
    return {"model": "openai:gpt-5-mini", "base_url": lab.provider.url}
