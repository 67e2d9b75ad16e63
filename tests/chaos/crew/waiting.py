"""The tools that wait, and the one that has rules. A wait's note says which attempt returned it."""

import asyncio
import time

from tools import CallId, async_tool, begin

from steadycrew import Wait


def remit(call: CallId, amount: int, reply: str) -> Wait:
    """Send money, and wait for the bank."""
    seconds, result = begin("remit", call, amount, reply)
    time.sleep(seconds)
    # It outlasts any run: at a timeout the product looks for the value, which would hide a lost signal.
    return Wait(f"payment:{call}", timeout_seconds=86_400, note=f"{call} {result}")


async def pause(call: CallId, amount: int, reply: str) -> Wait:
    """Sleep for `amount` hundredths of a second."""
    seconds, result = begin("pause", call, amount, reply)
    await asyncio.sleep(seconds)
    return Wait(timeout_seconds=amount / 100, note=f"{call} {result}")


disburse = async_tool("disburse", "Pay a large sum.")
