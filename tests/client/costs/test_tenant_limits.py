import asyncio
from collections import Counter

import pytest

from steadycrew.errors import BudgetExceededError, OldWorkerError, UsageError
from steadycrew.store.crew.ledger import Ledger
from steadycrew.turns import features
from steadycrew.worker import upkeep
from tests.client.costs.spending import search, serve, trust_briefly
from tests.support.provider import say


async def test_a_limit_counts_earlier_spend_and_holds_for_a_turn_under_way(lab, monkeypatch):
    trust_briefly(monkeypatch)
    await serve(lab)
    client = lab.client
    await search(lab, "acme")
    waiting = await lab.send("wait", tenant_id="acme")
    approval = await lab.approval(waiting)

    await client.set_tenant_limit(lab.name, "acme", daily_limit_usd="0.40")
    await client.approve(approval.id)
    assert "tenant's daily budget of $0.40 has $0.25 spent" in (await waiting.result()).output
    assert await search(lab, "globex") == await search(lab) == "found"

    await client.set_tenant_limit(lab.name, "acme", monthly_limit_usd=1)
    outputs = await asyncio.gather(*(search(lab, "acme") for _ in range(5)))
    assert outputs.count("found") == 3

    await client.set_tenant_limit(lab.name, "acme", limit_usd=1.25)
    assert await search(lab, "acme") == "found"
    assert "tenant's budget of $1.25 has $1.25 spent" in await search(lab, "acme")
    (account,) = await lab.redis.keys("*account:tenant:*")
    assert await lab.redis.ttl(account) == -1

    assert (await client.clear_tenant_limit(lab.name, "acme")).own == []
    assert await search(lab, "acme") == "found" and await lab.redis.ttl(account) > 0


async def test_an_own_limit_replaces_only_the_same_kind_of_the_crew_file(lab, monkeypatch):
    trust_briefly(monkeypatch)
    await serve(lab, "{tenant: {daily_limit_usd: 0.1, monthly_limit_usd: 0.3}}")
    assert (await lab.cli("tenant-limit", "set", lab.name, "a/b", "--daily", "5")).code == 0
    assert await search(lab, "a/b") == "found"
    assert "monthly budget of $0.30" in await search(lab, "a/b")
    assert "daily budget of $0.10" in await search(lab, "other")
    assert (await lab.client.budget(lab.name, tenant_id="a/b")).limit_usd == 5

    shown = await lab.cli("tenant-limit", "show", lab.name)
    assert shown.out.splitlines()[1] == "a/b     $5.00  $0.30 (crew file)  -"
    cleared = (await lab.cli("tenant-limit", "clear", lab.name, "a/b", "--json")).json
    assert (cleared["daily_limit_usd"], cleared["own"]) == (0.1, [])


async def test_a_model_call_is_held_to_a_new_limit_and_other_tenants_reserve_nothing(
    lab, provider, monkeypatch
):
    price = "{input_per_million_usd: 0, output_per_million_usd: 10000}"  # A call reserves $1.00.
    model = (
        f"{{name: 'openai:priced', base_url: '{provider.url}', params: {{max_tokens: 100}}, price: {price}}}"
    )
    await lab.serve(f"agents: {{a: {{}}}}\nmodel: {model}")
    provider.respond = lambda request: say("Hi")
    moves, move = Counter(), Ledger._move

    async def counted(ledger, kind, charge, **options):
        moves[charge.ticket.tenant_id, kind] += 1
        return await move(ledger, kind, charge, **options)

    monkeypatch.setattr(Ledger, "_move", counted)
    await lab.run(tenant_id="acme")
    await lab.client.set_tenant_limit(lab.name, "acme", daily_limit_usd=1)
    turn = await lab.send(tenant_id="acme")
    with pytest.raises(BudgetExceededError, match="tenant's daily budget of .1.00.*tenant-limit set"):
        await turn.result()
    await lab.run(tenant_id="globex")
    assert moves == {("acme", "pay"): 1, ("acme", "reserve"): 1, ("globex", "pay"): 1}

    await lab.client.set_tenant_limit(lab.name, "acme", daily_limit_usd=2)
    assert (await (await lab.client.retry(turn.turn_id)).result()).output == "Hi"
    assert (await lab.client.budget(lab.name, tenant_id="acme")).reserved_usd == 0


STRAY = """
import threading
from langchain_core.language_models import FakeListChatModel

async def answer(state):
    said = []

    def ask():
        try:
            said.append(FakeListChatModel(responses=["Unpaid"]).invoke("Hi").text)
        except Exception as error:
            said.append(str(error))

    thread = threading.Thread(target=ask)
    thread.start()
    thread.join()
    return said[0]
"""


async def test_a_worker_that_has_just_started_refuses_a_call_that_it_cannot_charge(lab, monkeypatch):
    trust_briefly(monkeypatch)
    monkeypatch.setattr(upkeep, "_EVERY_SECONDS", 600)
    await lab.serve("agents: {a: {type: custom, handler: stray:answer}}", {"stray.py": STRAY})
    await lab.stop()
    await lab.client.set_tenant_limit(lab.name, "acme", limit_usd=1)
    await lab.serve()
    assert "under a budget" in (await lab.run(tenant_id="acme")).output
    assert (await lab.run(tenant_id="globex")).output == "Unpaid"


async def test_a_limit_that_could_not_be_kept_is_refused(lab, provider, monkeypatch):
    monkeypatch.setattr(features, "KNOWN", [one for one in features.KNOWN if one != features.TENANT_LIMITS])
    await lab.serve(f"agents: {{a: {{}}}}\nmodel: {{name: 'openai:unpriced', base_url: '{provider.url}'}}")
    for wrong in (-1, "ten", float("nan"), 10**7, True, None):
        with pytest.raises(UsageError, match="is no limit|Give a daily"):
            await lab.client.set_tenant_limit(lab.name, "acme", limit_usd=wrong)
    with pytest.raises(OldWorkerError, match="Upgrade or stop those, then set the limit again"):
        await lab.client.set_tenant_limit(lab.name, "acme", limit_usd=1)
    await lab.stop()
    with pytest.raises(UsageError, match='price of "openai:unpriced"'):
        await lab.client.set_tenant_limit(lab.name, "acme", limit_usd=1)
    assert not (await lab.client.tenant_limits(lab.name)).items
