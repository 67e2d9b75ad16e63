import asyncio
import json
import threading
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

from steadycrew import load_crew
from steadycrew.activities.calls import budget
from steadycrew.errors import BudgetExceededError, CrewError, ModelError, TurnCancelledError, UsageError
from steadycrew.store.crew import ledger
from tests.support.docs import example
from tests.support.lab import eventually
from tests.support.provider import call, calls, fail, say

FILES = {
    "tools.py": '''
    import asyncio
    from ledger import count, is_open, note
    from steadycrew import RetryableToolError, tool_context

    async def search():
        """Search."""
        note("search", key=tool_context().idempotency_key)
        return "found"

    async def slow():
        """Search slowly."""
        note("slow", key=tool_context().idempotency_key)
        while not is_open("go"):
            await asyncio.sleep(0.1)
        return "found"

    async def flaky():
        """Fail twice."""
        note("flaky")
        if count("flaky") < 3:
            raise RetryableToolError("busy")
        return "found"
    ''',
    "script.yaml": """
    a:
      - {when: '^(search|slow|flaky)$', asked: search, call: {search: {}}}
      - {when: slow, call: {slow: {}}}
      - {when: flaky, call: {flaky: {}}}
      - {after: '*', when: '.+', say: '\\g<0>'}
    """,
}


def with_tools(limits, rule="{cost_usd: 0.05}"):
    return f"""
    agents: {{a: {{tools: [tools:search, tools:slow, tools:flaky]}}}}
    policy: {{tools: {{'*': {rule}}}, budget: {limits}}}
    """


def with_model(provider, limits):
    """Each call reserves $1.00, and costs a cent for each token of its reply."""
    return f"""
    agents: {{a: {{}}}}
    model:
      name: openai:priced
      base_url: {provider.url}
      params: {{max_tokens: 100}}
      price: {{input_per_million_usd: 0, output_per_million_usd: 10000}}
    policy: {{budget: {limits}}}
    """


async def allowed(lab, **owner):
    return (await lab.run("search", **owner)).output == "found"


async def money(lab):
    report = await lab.client.budget(lab.name)
    return report.spent_usd, report.reserved_usd


async def test_two_dollars_pay_for_exactly_forty_calls_of_five_cents(lab, provider):
    price = {"input_per_million_usd": 0, "output_per_million_usd": 0}
    free = json.dumps({"name": "free", "base_url": provider.url, "price": price})
    await lab.serve(with_tools("{daily_limit_usd: 2.00}") + f"model: {free}", FILES)
    provider.queue(calls(*[("search", {})] * 42), say("Done"))
    turn = await lab.run()
    assert (len(lab.ledger()), turn.usage.cost_usd, await money(lab)) == (40, 2.0, (2.0, 0))
    assert str(provider.requests[1].messages).count("daily budget of $2.00 has $2.00 spent") == 2


@pytest.mark.long
@pytest.mark.timeout(600)
async def test_200_turns_on_three_workers_spend_the_budget_exactly_though_one_is_killed(lab):
    lab.write(with_tools("{daily_limit_usd: 2.00}"), FILES)
    workers = await asyncio.gather(*(lab.spawn("--scripted") for _ in range(3)))
    sending = asyncio.gather(*(lab.send("slow") for _ in range(200)))
    await eventually(lambda: len(lab.ledger()) >= 20, 300)
    await lab.kill(workers[0])
    lab.open_gate("go")
    turns = await asyncio.gather(*(turn.result() for turn in await sending))

    events = (await lab.client.audit(lab.name)).items
    assert Counter(event.decision for event in events) == {"allow": 40, "deny": 160}
    assert len({event.turn_id for event in events}) == 200
    assert sum(turn.output == "found" for turn in turns) == 40
    assert len({entry["key"] for entry in lab.ledger()}) == 40 < len(lab.ledger()), "no call was cut off"
    assert sum(round(event.cost_usd * 100) for event in events) == 200
    assert await money(lab) == (2.0, 0)


@pytest.mark.parametrize(
    ("scope", "same", "other"),
    [
        ("session", {"session_id": "s"}, {"session_id": "s", "tenant_id": "t"}),
        ("user", {"user_id": "u"}, {"user_id": "u", "tenant_id": "t"}),
        ("user", {}, {"user_id": "u"}),
        ("tenant", {"tenant_id": "t"}, {"tenant_id": "other"}),
    ],
)
async def test_each_holder_has_a_budget_of_its_own(lab, scope, same, other):
    await lab.serve(with_tools(f"{{{scope}: {{limit_usd: 0.05}}}}"), FILES, scripted=True)
    assert await allowed(lab, **same)
    assert f"The {scope}'s budget of $0.05" in (await lab.run("search", **same)).output
    assert await allowed(lab, **other)


async def test_days_and_months_turn_over_in_the_budgets_time_zone(lab, monkeypatch):
    moment = datetime(2031, 1, 30, 14, 59, tzinfo=UTC)  # A minute to midnight in Tokyo.

    class Clock(datetime):
        @classmethod
        def now(cls, tz=None):
            return moment.astimezone(tz)

    monkeypatch.setattr(ledger, "datetime", Clock)
    limits = "{daily_limit_usd: 0.10, monthly_limit_usd: 0.15, timezone: Asia/Tokyo}"
    await lab.serve(with_tools(limits), FILES, scripted=True)
    assert [await allowed(lab) for _ in range(3)] == [True, True, False]
    moment += timedelta(minutes=2)
    assert await allowed(lab)
    assert "monthly budget" in (await lab.run("search")).output
    moment += timedelta(days=1)
    assert await allowed(lab)
    reports = [await lab.client.budget(lab.name, period) for period in ("2031-01-30", "2031-01", "2031-02")]
    assert [(one.spent_usd, one.limit_usd) for one in reports] == [(0.1, 0.1), (0.15, 0.15), (0.05, 0.15)]
    with pytest.raises(UsageError, match="no period"):
        await lab.client.budget(lab.name, "January")


async def test_a_tool_that_is_approved_and_retried_is_charged_and_audited_once(lab):
    await lab.serve(with_tools("{}", "{cost_usd: 0.05, approval: always}"), FILES, scripted=True)
    turn = await lab.send("flaky")
    approval = await lab.approval(turn)
    assert await money(lab) == (0, 0)
    await lab.client.approve(approval.id, by="ops")
    await turn.result()
    assert (len(lab.ledger()), await money(lab)) == (3, (0.05, 0))
    assert [event.decision for event in (await lab.client.audit(lab.name)).items] == ["approve", "allow"]


async def test_an_expiry_is_audited_and_not_charged(lab):
    crew = with_tools("{}, approval_timeout_seconds: 0.2", "{cost_usd: 0.05, approval: always}")
    await lab.serve(crew, FILES, scripted=True)
    assert not await allowed(lab)
    (event,) = (await lab.client.audit(lab.name)).items
    assert (event.decision, event.chain, await money(lab)) == ("expire", ["a", "search"], (0, 0))


async def test_a_model_call_is_reserved_then_settled_and_one_over_budget_ends_the_turn(lab, provider):
    await lab.serve(with_model(provider, "{daily_limit_usd: 1.50}"))
    hold = threading.Event()
    provider.queue(fail(500), say("One", output_tokens=30, hold=hold), say("Two", output_tokens=30))
    first = await lab.send()
    await eventually(lambda: len(provider.requests) == 2)
    assert await money(lab) == (0, 1.0)
    second = await lab.send()  # Only the reservation is in its way, so it waits.
    await asyncio.sleep(0.5)
    assert len(provider.requests) == 2
    hold.set()
    assert [(await turn.result()).output for turn in (first, second)] == ["One", "Two"]
    with pytest.raises(BudgetExceededError, match=r"daily budget of \$1.50 has \$0.60 spent"):
        await lab.run()
    report = await lab.client.budget(lab.name)
    assert (report.by_model, report.by_agent, report.reserved_usd) == ({"openai:priced": 0.6}, {"a": 0.6}, 0)
    (event,) = (await lab.client.audit(lab.name)).items
    assert (event.decision, event.model, event.by) == ("deny", "openai:priced", "budget")


async def test_a_reservation_lasts_as_long_as_its_call_and_a_cancel_returns_it(lab, provider, monkeypatch):
    monkeypatch.setattr(budget, "_HOLD_SECONDS", 1.0)
    await lab.serve(with_model(provider, "{limit_usd: 1}"))
    provider.queue(say("x", stall=True))
    turn = await lab.send()
    await eventually(lambda: provider.requests)
    await asyncio.sleep(1.5)

    async def is_held():
        return await money(lab) == (0, 1.0)

    await eventually(is_held)
    await turn.cancel()
    with pytest.raises(TurnCancelledError):
        await turn.result()
    assert await money(lab) == (0, 0)


@pytest.mark.long
async def test_a_dead_workers_reservation_comes_back_though_its_turn_never_goes_on(lab, provider):
    lab.write(with_model(provider, "{limit_usd: 1}"))
    worker = await lab.spawn()
    provider.queue(say("x", stall=True), say("Done", output_tokens=10))
    turn = await lab.send()
    await eventually(lambda: provider.requests)
    await lab.kill(worker)
    await lab.temporal.get_workflow_handle(turn.turn_id).terminate()
    assert await money(lab) == (0, 1.0)
    await lab.serve()
    assert (await lab.run()).output == "Done"
    assert await money(lab) == (0.1, 0)


async def test_going_over_can_ask_and_a_retry_keeps_an_approval_but_not_a_refusal(lab, provider):
    await lab.serve(with_model(provider, "{turn: {limit_usd: 0.50}, on_exceeded: ask, approvers: [cfo]}"))
    provider.queue(fail(401), say("Done", output_tokens=70))
    turn = await lab.send()
    approval = await lab.approval(turn)
    assert (approval.kind, approval.approvers) == ("budget", ["cfo"])
    await lab.client.reject(approval.id, by="cfo", reason="Too dear")
    with pytest.raises(BudgetExceededError, match="Too dear"):
        await turn.result()
    await lab.client.retry(turn.turn_id)
    await lab.client.approve((await lab.approval(turn)).id, by="cfo")
    with pytest.raises(ModelError):
        await turn.result()
    await lab.client.retry(turn.turn_id)
    assert (await turn.result()).output == "Done"
    assert await money(lab) == (0.7, 0)
    assert [event.decision for event in (await lab.client.audit(lab.name)).items] == ["deny", "approve"]


@pytest.mark.parametrize(
    "model", ["openai:unheard-of", "{name: 'openai:gpt-5-mini', fallbacks: [openai:x9]}"]
)
async def test_a_model_with_no_known_price_under_a_budget_is_an_error_at_load(lab, model):
    assert load_crew(lab.write(f"agents: {{a: {{}}}}\nmodel: {model}"))
    with pytest.raises(CrewError, match="isn't known.*input_per_million_usd"):
        load_crew(lab.write(f"agents: {{a: {{}}}}\nmodel: {model}\npolicy: {{budget: {{limit_usd: 1}}}}"))


async def test_the_commands_show_the_spend_and_audit_of_the_manuals_budget(lab, provider):
    await lab.serve(example("governance.md", "budget"), FILES)
    provider.queue(calls(*[("search", {})] * 3), say("Done"), call("search"), say("Done"))
    first, second = await lab.run(user_id="u1"), await lab.run(user_id="u2")
    report = await lab.client.budget(lab.name)
    assert report.by_tool == {"search": 0.2} and report.by_model["openai:gpt-5-mini"] > 0
    assert report.spent_usd == pytest.approx(first.usage.cost_usd + second.usage.cost_usd, abs=1e-12)
    assert "of $20.00 spent" in (await lab.cli("budget", lab.name)).out

    exported = await lab.cli("audit", lab.name, "--jsonl", "--user", "u1", "--limit", "2", "--since", "1h")
    events = [json.loads(line) for line in exported.out.splitlines()]
    assert [event["turn_id"] for event in events] == [first.turn_id] * 3
    assert len({event["id"] for event in events}) == 3
    assert not (await lab.client.audit(lab.name, until=first.started_at)).items
    assert not (await lab.client.audit(lab.name, decision="deny")).items
