import pytest

from steadycrew.client.access import NO_TENANT
from steadycrew.turns.transcript import WITHHELD
from tests.support.desk import DESK, TOOLS
from tests.support.provider import call, say


@pytest.fixture(autouse=True)
def replies(provider):
    provider.respond = lambda request: (
        call("refund", order=1, amount=2) if request.last == "Refund" else say("Done")
    )


async def listed(lab, **options):
    page = await lab.client.sessions(lab.name, **options)
    return [(one.session_id, one.title, one.turns) for one in page.items]


async def test_sessions_are_listed_for_their_owners_with_the_last_active_first(lab):
    await lab.serve(DESK, TOOLS)
    await lab.run("Where is\nmy order? " + "x" * 200, session_id="a", user_id="ann", tenant_id="acme")
    await lab.run("Hello", session_id="b", user_id="ann")
    await lab.approval(await lab.send("Refund", session_id="c", user_id="bob", tenant_id="acme"))
    await lab.run("Again", session_id="a", user_id="ann", tenant_id="acme")

    a, b, c = ("a", f"Where is my order? {'x' * 61}…", 2), ("b", "Hello", 1), ("c", "Refund", 0)
    assert await listed(lab) == [a, c, b]
    assert await listed(lab, tenant_id="acme") == [a, c]
    assert await listed(lab, user_id="ann", tenant_id="acme") == [a]
    assert await listed(lab, user_id="ann") == await listed(lab, tenant_id=NO_TENANT) == [b]
    first = await lab.client.sessions(lab.name, limit=2)
    assert await listed(lab, cursor=first.next_cursor) == [b]
    shown = await lab.cli("session", "list", "--crew", lab.name, "--tenant", "acme")
    assert "Refund" in shown.out and "Hello" not in shown.out

    await lab.client.delete_session(lab.name, "b")
    assert await listed(lab) == [a, c]


async def test_a_title_holds_nothing_that_a_guardrail_has_removed_or_has_yet_to_see(lab):
    await lab.serve("agents: {a: {}}\nguardrails: {input: [{type: pii, action: redact}]}")
    await lab.run("I am ann@example.com", session_id="seen")
    await lab.stop()
    await lab.send("I am bob@example.com", session_id="unseen")

    unseen, seen = await listed(lab)
    assert unseen == ("unseen", WITHHELD, 0)
    assert seen[1].startswith("I am ") and "ann@" not in seen[1]
