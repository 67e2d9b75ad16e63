"""Names that users' code or a model chooses are never taken for encrypted values."""

from tests.support.provider import call, say

TOOLS = """
    from steadycrew import tool_context

    def keep() -> str:
        "Keep a slot."
        slots = tool_context().slots
        slots.set("a:sce1\\x02", slots.get("a:sce1\\x02", 0) + 1)
        return "kept"
"""


async def test_a_slot_whose_name_looks_encrypted_is_read_like_any_other(lab, provider):
    await lab.serve("agents: {a: {tools: [tools:keep]}}", {"tools.py": TOOLS})
    provider.queue(call("keep"), call("keep"), say("Done"))
    assert list((await lab.run()).slots.values()) == [2]
