import asyncio

from tests.support.docs import example
from tests.support.provider import call, say

CREW = "agents: {a: {tools: [tools:refund]}}\npolicy: {tools: {refund: {approval: always}}}"
TOOLS = {"tools.py": 'def refund(order: str):\n    """Refund."""\n    return "refunded"'}


async def test_the_manuals_bridge_posts_waiting_and_new_approvals_once(lab, provider):
    bridge = {}
    exec(example("operations.md", "bridge"), bridge)
    await lab.serve(CREW, TOOLS)
    provider.respond = lambda sent: (
        say("Done") if sent.last == "refunded" else call("refund", order=sent.last)
    )
    early = await lab.send("early")
    await lab.approval(early)
    posts = asyncio.Queue()
    watching = asyncio.create_task(bridge["announce"](lab.client, lab.name, lambda *post: posts.put(post)))
    try:
        first, text = await posts.get()
        assert text == "a wants refund({'order': 'early'})"
        await lab.send("late", tenant_id="t")
        second, text = await posts.get()
        assert "late" in text
        assert await bridge["on_click"](lab.client, first, "ops", True) == "Done"
        assert "already approved by ops" in await bridge["on_click"](lab.client, first, "other", False)
        assert (await early.result()).output == "Done"
        assert posts.empty()
    finally:
        watching.cancel()
    await lab.approval(await lab.send("own", user_id="u1"))
    assert (await anext(lab.client.watch_approvals(lab.name, tenant_id="t"))).id == second
    assert (await anext(lab.client.watch_approvals(user_id="u1", crew=lab.name))).args == {"order": "own"}
