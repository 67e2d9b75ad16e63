"""Tools that write each attempt to the ledger before they do anything else."""

import asyncio
import json
import os
import random
import secrets
import time

from langchain.agents import create_agent

from steadycrew import tool_context


def _begin(call, amount, reply):
    """Returns how long the attempt takes, and its result, which no other attempt has."""
    context, token = tool_context(), secrets.token_hex(6)
    attempt = {
        "kind": "tool",
        "call": call,
        "worker": os.environ["CHAOS_WORKER"],
        "at": time.time(),
        "token": token,
        "amount": amount,
        "reply": reply,
        "key": context.idempotency_key,
        "approver": context.approver,
    }
    with open(os.environ["CHAOS_LEDGER"], "a") as ledger:
        ledger.write(json.dumps(attempt) + "\n")
    return random.Random(call).uniform(0.05, 0.4), f"done {token}"


async def look_up(call: str, amount: int, reply: str) -> str:
    """Look an order up."""
    seconds, result = _begin(call, amount, reply)
    await asyncio.sleep(seconds)
    return result


def pay(call: str, amount: int, reply: str) -> str:
    """Pay a supplier."""
    seconds, result = _begin(call, amount, reply)
    time.sleep(seconds)
    return result


async def refund(call: str, amount: int, reply: str) -> str:
    """Refund an order."""
    seconds, result = _begin(call, amount, reply)
    await asyncio.sleep(seconds)
    return result


def analyst(model, tools):
    return create_agent(model, tools)
