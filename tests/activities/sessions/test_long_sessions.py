"""Sessions as they grow: the window, the summary, paging, and what each turn costs."""

import asyncio
import re
import secrets

import pytest

from steadycrew.errors import ModelError, SessionBusyError, TurnCancelledError, UsageError
from tests.support.docs import example
from tests.support.lab import eventually
from tests.support.provider import call, fail, say

FILES = {
    "tools.py": """
        from steadycrew import AgentResponse, tool_context

        def look(words: int) -> str:
            "Look."
            return "seen " * words

        def mark(marker: str) -> str:
            "Keep the marker."
            tool_context().slots.set("marker", marker, tier="long_term")
            return marker

        def recap(state):
            return {"summary": state["summary"], "said": [one.text for one in state["messages"]]}

        def greet(state):
            return AgentResponse("greeter", "Greetings", next_agent="clerk")
    """
}


def asked(request):
    return [int(number) for number in re.findall(r"question (\d+)", request.text)]


def summarising(request):
    return "running summary" in request.system


async def chat(lab, numbers, padding=""):
    return [await lab.run(f"question {number}{padding}", session_id="s") for number in numbers]


async def test_the_window_drops_whole_turns_and_never_parts_a_call_from_its_result(lab, provider):
    await lab.serve("agents: {a: {tools: [tools:look]}}\nsession: {max_tokens: 420}", FILES)
    provider.respond = lambda request: call("look", words=100) if "question" in request.last else "done"
    await chat(lab, range(5))
    last = provider.requests[-1]
    assert asked(last) == [3, 4]
    assert [one["role"] for one in last.messages] == [
        "user",
        "assistant",
        "tool",
        "assistant",
        "user",
        "assistant",
        "tool",
    ]
    assert len((await lab.client.session(lab.name, "s")).messages) == 20


@pytest.mark.parametrize(("memory", "seen"), [("window", [1, 2, 3]), ("buffer", [0, 1, 2, 3])])
async def test_max_turns_bounds_a_window_and_not_a_buffer(lab, provider, memory, seen):
    await lab.serve(f"agents: {{a: {{}}}}\nsession: {{memory: {memory}, max_turns: 2}}")
    provider.respond = lambda request: "done"
    await chat(lab, range(4))
    assert asked(provider.requests[-1]) == seen


async def test_a_provider_that_overflows_gets_less_even_behind_a_long_system_prompt(lab, provider):
    await lab.serve(f"agents: {{a: {{system_prompt: {'rule ' * 640}}}}}")
    provider.respond = lambda request: "done"
    await chat(lab, range(4), " pad" * 120)
    provider.context_limit, before = 1000, len(provider.requests)
    await chat(lab, [4])
    assert asked(provider.requests[-1])[-1] == 4
    assert len(provider.requests) - before < 8
    with pytest.raises(ModelError, match="context"):
        await chat(lab, [5], " pad" * 1000)


async def test_old_turns_roll_into_a_summary_that_the_turn_pays_for(lab, provider):
    settings = example("sessions.md", "settings").replace("max_turns: 20", "max_turns: 2")
    await lab.serve(settings)
    provider.respond = lambda request: f"Covers {asked(request)}" if summarising(request) else "done"
    turns = await chat(lab, range(6))
    first, second = filter(summarising, provider.requests)
    assert (asked(first), asked(second)) == ([0, 1], [2, 3])
    assert "Covers [0, 1]" in second.text
    assert "Covers [2, 3]" in provider.requests[-1].system
    assert asked(provider.requests[-1]) == [4, 5]
    assert [turn.usage.model_calls for turn in turns] == [1, 1, 1, 2, 1, 2]
    assert [turn.output for turn in turns] == ["done"] * 6
    assert (await lab.client.session(lab.name, "s")).summary == "Covers [2, 3]"


async def test_a_summary_that_the_provider_refuses_does_not_end_the_session(lab, provider):
    agents = "agents: {a: {type: custom, handler: tools:recap, output_type: {type: object}}}"
    await lab.serve(agents + "\nsession: {memory: summary, max_turns: 1}", FILES)
    provider.queue(fail(400, "content_policy_violation"), "The gist")
    *_, refused, following = await chat(lab, range(4))
    assert (refused.data["summary"], refused.data["said"][::2]) == (None, ["question 1", "question 2"])
    assert following.data == {"summary": "The gist", "said": ["question 3"]}


@pytest.mark.parametrize("wire", ["openai:gpt-5-mini", "anthropic:claude-sonnet-4-5"])
async def test_after_handoffs_every_agent_sends_what_a_strict_provider_accepts(lab, provider, wire):
    url = provider.url if "openai" in wire else provider.anthropic_url
    await lab.serve(
        f"""
        model: {{name: '{wire}', base_url: '{url}'}}
        agents:
          boss: {{type: supervisor}}
          greeter: {{type: custom, handler: tools:greet}}
          clerk: {{tools: [tools:look]}}
          writer: {{}}
        topology:
          edges:
            - {{from_agent: boss, to_agent: greeter}}
            - {{from_agent: greeter, to_agent: clerk}}
            - {{from_agent: boss, to_agent: writer}}
        """,
        FILES,
    )
    late = [{"role": "assistant", "content": "Welcome"}, {"role": "system", "content": "Be kind"}]
    for message in ([*late, {"role": "user", "content": "Hi", "name": "a b"}], "Again"):
        provider.queue(call("transfer_to_greeter", task="Greet"), call("look", words=1), "Looked")
        provider.queue(call("transfer_to_writer", task="Write"), "Written", call("finish"))
        assert (await lab.run(message, session_id="s")).output == "Written"
    for request in provider.requests:
        assert request.messages[-1]["role"] in ("user", "tool")
        assert "system" not in [one["role"] for one in request.messages[1:]]
        assert not any("name" in one for one in request.body["messages"] if one["role"] != "tool")


async def test_pages_cover_a_session_once_from_its_end(lab, provider):
    await lab.serve("agents: {a: {}}")
    provider.respond = lambda request: "answer " + request.last[-1]
    await chat(lab, range(4))
    texts, cursor = [], None
    for size in (3, 3, 2):
        page = await lab.client.session(lab.name, "s", limit=3, cursor=cursor)
        assert len(page.messages) == size
        texts[:0], cursor = [message.text for message in page.messages], page.next_cursor
    assert cursor is None
    assert texts == [f"{word} {number}" for number in range(4) for word in ("question", "answer")]
    with pytest.raises(UsageError, match="no cursor"):
        await lab.client.session(lab.name, "s", cursor="next")


async def test_all_of_a_session_expires_with_its_time_to_live(lab, provider):
    await lab.serve(example("sessions.md", "settings"))
    provider.queue("done")
    await chat(lab, [0])
    keys = await lab.redis_contents(f"*session:{lab.name}:*")
    assert {round(await lab.redis.ttl(key) / 86400) for key in keys} == {30}


async def test_a_busy_session_rejects_or_interrupts_as_its_crew_says(lab, provider):
    await lab.serve("agents: {a: {}}\nsession: {on_busy: reject}")
    provider.queue(say("never", stall=True), "second")
    first = await lab.send(session_id="s")
    await eventually(lambda: provider.requests)
    with pytest.raises(SessionBusyError):
        await lab.run(session_id="s")
    version = (await lab.serve("agents: {a: {}}\nsession: {on_busy: interrupt}")).version
    assert (await lab.run(session_id="s", crew_version=version)).output == "second"
    with pytest.raises(TurnCancelledError):
        await first.result()


@pytest.mark.parametrize("users", [8, pytest.param(50, marks=pytest.mark.long)])
async def test_no_marker_crosses_between_users_who_talk_at_once(lab, provider, users):
    prompt = "system_prompt: 'Known: {slots.marker}'"
    await lab.serve(f"agents: {{a: {{tools: [tools:mark, store_memory], {prompt}}}}}", FILES)

    def respond(request):
        if request.last == "Who am I?":
            return request.system
        if request.last.startswith("I am "):
            return call("mark", marker=request.last[5:])
        return "ok" if request.last == "Stored." else call("store_memory", key="me", value=request.last)

    async def visit(number):
        await lab.run(f"I am <{number}>", user_id=f"u{number}")
        return (await lab.run("Who am I?", user_id=f"u{number}")).output

    provider.respond = respond
    for number, output in enumerate(await asyncio.gather(*map(visit, range(users)))):
        assert re.findall(r"<(\d+)>", output) == [str(number)] * 2
    assert all(len(set(re.findall(r"<\d+>", request.text))) == 1 for request in provider.requests)


@pytest.mark.parametrize("count", [10, pytest.param(500, marks=[pytest.mark.long, pytest.mark.timeout(900)])])
async def test_a_turn_costs_the_same_late_in_a_session_and_a_delete_leaves_nothing(lab, provider, count):
    await lab.serve("agents: {a: {middleware: [metrics]}}\nsession: {max_turns: 3}")
    provider.respond = lambda request: "An answer. " * 40
    marker, turns, session_bytes = secrets.token_hex(6), [], {}

    async def stored(pattern):
        return sum(map(len, (await lab.redis_contents(pattern)).values()))

    for number in range(count):
        turns.append(await lab.send(f"{marker} {number:03}", session_id=marker, user_id="u"))
        await turns[-1].result()
        if number in (4, count - 1):
            session_bytes[number] = await stored(f"*{marker}*")
    early, late = turns[4], turns[-1]
    assert provider.requests[-1].tokens == provider.requests[4].tokens
    assert len(await lab.history_bytes(late)) < 1.2 * len(await lab.history_bytes(early))
    assert 0 < await stored(f"*{late.turn_id}*") < 1.1 * await stored(f"*{early.turn_id}*")
    assert 0 < session_bytes[count - 1] / count < 1.1 * session_bytes[4] / 5

    assert (await lab.client.delete_session(lab.name, marker)).turns == count
    assert not await lab.redis_contents(f"*{late.turn_id}*")
    assert marker not in str(await lab.redis_contents(f"*{lab.name}*"))
