"""A small crew with a gated refund, which many tests share."""

TOOLS = {
    "tools.py": '''
    import asyncio
    from ledger import count, is_open, note, wait_for
    from steadycrew import RetryableToolError, tool_context

    def refund(order: int, amount: float) -> str:
        """Refund an order."""
        call = tool_context()
        note("refund", order=order, amount=amount, key=call.idempotency_key, approver=call.approver)
        if order == 666 and count("refund") == 1:
            wait_for("finish")
        return f"refunded {amount:g} of {order}"

    def lookup(order: int) -> dict:
        """Find an order."""
        note("lookup", order=order, key=tool_context().idempotency_key)
        if order == 404:
            raise LookupError("no such order")
        if order == 666 and count("lookup") == 1:
            wait_for("finish")
        if order == 503 and count("lookup") < 3:
            raise RetryableToolError("the database is busy")
        return {"order": order, "total": 120}

    async def ponder() -> str:
        """Think for a long time."""
        note("ponder")
        try:
            await asyncio.sleep(600)
        finally:
            note("ponder stopped")
    '''
}

DESK = """
agents:
  billing: {system_prompt: You handle refunds., tools: [tools:refund, tools:lookup, tools:ponder]}
policy:
  tools:
    refund: {approval: always}
"""


def results(request):
    """The tool results that a model request carries."""
    return [message["content"] for message in request.messages if message["role"] == "tool"]
