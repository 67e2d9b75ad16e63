import asyncio
import threading

import pytest

from steadycrew.errors import AgentError
from tests.support.docs import example
from tests.support.lab import eventually
from tests.support.provider import fail, say


def limited(limit):
    return f"agents: {{a: {{}}}}\nretry: {{max_attempts: 1}}\npolicy: {{rate_limits: [{limit}]}}"


async def stays_at(provider, count):
    await eventually(lambda: len(provider.requests) >= count)
    await asyncio.sleep(0.7)
    assert len(provider.requests) == count


async def let_a_minute_pass(lab):
    async for key in lab.redis.scan_iter("*{limits}*:requests"):
        for request in await lab.redis.zrange(key, 0, -1):
            await lab.redis.zincrby(key, -60, request)


async def is_on_a_timer(lab, turn):
    (history,) = await lab.histories(turn)
    return any(event.HasField("timer_started_event_attributes") for event in history.events)


async def test_concurrency_is_shared_by_workers_and_waiting_uses_up_no_attempt(lab, provider):
    await lab.serve(limited("{max_concurrent: 2}"), worker={"max_concurrent_steps": 3})
    await lab.serve(worker={"max_concurrent_steps": 3})
    hold = threading.Event()
    provider.respond = lambda request: say("Done", hold=hold)
    turns = [await lab.send() for _ in range(6)]
    await stays_at(provider, 2)
    hold.set()
    assert [(await turn.result()).output for turn in turns] == ["Done"] * 6
    assert len(provider.requests) == 6


async def test_one_tenant_at_its_limit_waits_on_a_timer_and_others_go_on(lab, provider):
    await lab.serve(limited("{per_tenant: true, requests_per_minute: 1}"))
    provider.respond = lambda request: say("Done")
    await lab.run(tenant_id="busy")
    waiting = await lab.send(tenant_id="busy")
    await eventually(lambda: is_on_a_timer(lab, waiting))
    await lab.run(tenant_id="quiet")
    assert len(provider.requests) == 2
    await let_a_minute_pass(lab)
    await lab.run(tenant_id="busy")
    await waiting.cancel()


@pytest.mark.long
async def test_a_request_over_the_limit_goes_when_the_minute_is_up(lab, provider):
    await lab.serve(limited("{requests_per_minute: 2}"))
    provider.respond = lambda request: say("Done")
    await asyncio.gather(*(lab.run() for _ in range(3)))
    assert len(provider.requests) == 3 and provider.requests[2].at - provider.requests[0].at > 55


async def test_tokens_count_at_their_estimate_and_then_as_reported(lab, provider):
    name = f"openai:{lab.name}"
    model = f"\nmodel: {{name: '{name}', base_url: '{provider.url}', params: {{max_tokens: 6000}}}}"
    await lab.serve(limited(f"{{model: '{name}', tokens_per_minute: 10000}}") + model)
    hold = threading.Event()
    provider.queue(say("Short", hold=hold), say("Long", output_tokens=5000))
    turns = [await lab.send(), await lab.send()]
    await stays_at(provider, 1)
    hold.set()
    await eventually(lambda: len(provider.requests) == 2)
    await asyncio.gather(*(turn.result() for turn in turns))
    third = await lab.send()
    await eventually(lambda: is_on_a_timer(lab, third))
    assert len(provider.requests) == 2
    await third.cancel()


async def test_a_dead_workers_permit_comes_back(lab, provider):
    lab.write(limited("{max_concurrent: 1}"))
    worker = await lab.spawn()
    provider.queue(say("x", stall=True), say("Done"))
    turn = await lab.send()
    await eventually(lambda: provider.requests)
    await lab.kill(worker)
    await lab.serve()
    assert (await turn.result()).output == "Done"


async def test_the_manuals_limits_and_limiter_let_calls_through(lab, provider):
    await lab.serve(
        example("governance.md", "rate-limits"), {"limits.py": example("governance.md", "limiter")}
    )
    hold = threading.Event()
    provider.respond = lambda request: say("Done", hold=hold)
    turns = [await lab.send(user_id=user) for user in ("u1", "u1", "u2")]
    await stays_at(provider, 2)
    hold.set()
    assert [(await turn.result()).output for turn in turns] == ["Done"] * 3


async def test_your_limiter_is_released_after_each_request_and_its_faults_lose_no_reply(lab, provider):
    limiter = """
    from ledger import note
    from steadycrew import RateLimiter, tool_context

    class Limiter(RateLimiter):
        async def acquire(self):
            if tool_context().user_id == "banned":
                raise PermissionError("no quota")
            note("acquire")

        async def release(self):
            note("release")
            raise ConnectionError("the quota service is down")
    """
    await lab.serve("agents: {a: {}}\npolicy: {rate_limiter: limits:Limiter}", {"limits.py": limiter})
    provider.queue(fail(500), say("Done"))
    assert (await lab.run()).output == "Done"
    with pytest.raises(AgentError, match="no quota"):
        await lab.run(user_id="banned")
    assert [entry["what"] for entry in lab.ledger()] == ["acquire", "release"] * 2
