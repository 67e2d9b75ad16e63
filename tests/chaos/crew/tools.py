"""Tools that write each attempt to the ledger before they do anything else."""

import asyncio
import json
import os
import random
import secrets
import signal
import time
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

from steadycrew import tool_context

_WORKER = os.environ["CHAOS_WORKER"]
_LEDGER = Path(os.environ["CHAOS_LEDGER"])
_TRAPS = Path(os.environ["CHAOS_TRAPS"])
# More than the product should allow, but few enough that a run on a product with no limit still ends.
_MOST_CRASHES = 7


def _freeze_if_trapped(place, call):
    """If the run has set a trap for this call here, take it and freeze. Only one rename can succeed."""
    try:
        (_TRAPS / f"{place} {call.replace('/', ' ')}").rename(_TRAPS / f"sprung by {_WORKER}")
    except FileNotFoundError:
        return
    os.kill(os.getpid(), signal.SIGSTOP)


def _validate(call):
    """After an approval, a worker validates the arguments once it holds the step, and before the start."""
    _freeze_if_trapped("before-start", call)
    return call


CallId = Annotated[str, AfterValidator(_validate)]


def begin(tool, call, amount, reply):
    """Returns how long the attempt takes, and its result, which no other attempt has."""
    _freeze_if_trapped("after-start", call)
    context, token = tool_context(), secrets.token_hex(6)
    attempt = {
        "kind": "tool",
        "call": call,
        "worker": _WORKER,
        "at": time.time(),
        "token": token,
        "tool": tool,
        "amount": amount,
        "reply": reply,
        "key": context.idempotency_key,
        "approver": context.approver,
    }
    with _LEDGER.open("a") as ledger:
        ledger.write(json.dumps(attempt) + "\n")
    return random.Random(call).uniform(0.05, 0.4), f"done {token}"


def async_tool(name, description):
    async def run(call: CallId, amount: int, reply: str) -> str:
        seconds, result = begin(name, call, amount, reply)
        await asyncio.sleep(seconds)
        return result

    run.__name__, run.__doc__ = name, description
    return run


def sync_tool(name, description):
    def run(call: CallId, amount: int, reply: str) -> str:
        seconds, result = begin(name, call, amount, reply)
        time.sleep(seconds)
        return result

    run.__name__, run.__doc__ = name, description
    return run


look_up = async_tool("look_up", "Look an order up.")
pay = sync_tool("pay", "Pay a supplier.")
refund = async_tool("refund", "Refund an order.")

# Each version of the crew adds two tools. A worker of an earlier version has no code for them.
for _version in range(1, int(os.environ["CHAOS_VERSION"]) + 1):
    globals()[f"wire_{_version}"] = async_tool(f"wire_{_version}", "Wire money.")
    globals()[f"export_{_version}"] = sync_tool(f"export_{_version}", "Export orders.")


def crash(call: CallId, amount: int, reply: str) -> str:
    """End the worker's process, as a fault in a native library would."""
    _, result = begin("crash", call, amount, reply)
    if _LEDGER.read_text().count(f'"call": "{call}"') <= _MOST_CRASHES:
        os._exit(70)
    return result
