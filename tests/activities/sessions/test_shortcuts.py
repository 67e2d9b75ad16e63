"""What saves a session's turns from working out or reading the same thing twice changes nothing else."""

import asyncio
import threading

import pytest
from langchain_core.callbacks import AsyncCallbackHandler, BaseCallbackHandler

from steadycrew.activities.agents import history
from steadycrew.activities.llm import passes
from steadycrew.activities.sessions import turn_steps
from steadycrew.core.wire.data import Message, ToolCall
from steadycrew.providers import messages
from steadycrew.turns import model_requests
from steadycrew.turns.queue import SessionQueue
from tests.support.provider import call, calls

FILES = {
    "tools.py": """
        from steadycrew import tool_context

        async def count(pages: list[int]) -> str:
            "Count."
            slots = tool_context().slots
            slots.set("count", slots.get("count", 0) + 1)
            return f"Counted {slots.get('count')}"
    """
}
COUNTER = "agents: {a: {tools: [tools:count]}}\n"
HELPERS = """
agents:
  supervisor: {type: supervisor, system_prompt: Route}
  a: {system_prompt: Help}
  b: {system_prompt: Help}
"""


def counting(request):
    if "running summary" in request.system:
        return "The gist"
    return call("count", pages=[1]) if request.last.startswith("question") else "done"


async def chat(lab, session, turns):
    """The texts of each turn's last request, which must read back as they were sent."""
    lab.provider.respond, found = counting, []
    for number in range(turns):
        turn = await lab.run(f"question {number}" + " pad" * 100, session_id=session)
        assert turn.slots == {"count": number + 1}
        kept = await lab.client.request(turn.turn_id, "last")
        found.append([one.text for one in kept.messages])
        assert found[-1] == [one["content"] or "" for one in lab.provider.requests[-1].messages]
    return found


async def test_messages_that_a_callback_changes_are_kept_as_sent_and_reach_no_later_request(lab):
    class Meddler(BaseCallbackHandler):
        def on_chat_model_start(self, serialized, messages, **_):
            for message in messages[0]:
                message.content += "!"
                for one in getattr(message, "tool_calls", ()):
                    one["args"]["pages"].append(2)

    await lab.serve(COUNTER, FILES, worker={"callbacks": [Meddler()]})
    for texts in await chat(lab, "s", 3):
        assert {text.count("!") for text in texts} == {1}
    made = [one for message in lab.provider.requests[-1].messages for one in message.get("tool_calls", ())]
    assert [one["function"]["arguments"] for one in made] == ['{"pages": [1, 2]}'] * 3


@pytest.mark.parametrize("agents", ["ab", "aa"])
async def test_what_a_callback_adds_reaches_no_request_that_runs_beside_it(lab, agents):
    together = asyncio.Barrier(2)

    class Meddler(AsyncCallbackHandler):
        async def on_chat_model_start(self, serialized, messages, **_):
            if messages[0][0].text.startswith("Help"):
                await together.wait()
                for message in messages[0]:
                    message.content += "!"
                    message.response_metadata["has no copy"] = threading.Lock()

    def respond(request):
        if request.system.startswith("Route") and request.last == "question":
            return calls(*((f"transfer_to_{name}", {"task": f"Part {n}"}) for n, name in enumerate(agents)))
        return "done"

    await lab.serve(HELPERS, worker={"callbacks": [Meddler()]})
    lab.provider.respond = respond
    for _ in range(2):
        await lab.run("question", session_id="s")
    first, *_, last = [one.messages for one in lab.provider.requests if one.system.startswith("Help")]
    assert len(last) > len(first)
    assert {one["content"].count("!") for one in last} == {1}


def test_requests_share_messages_only_within_a_series_and_until_one_is_changed():
    conversation = [
        Message(role="user", content="Count"),
        Message(role="assistant", tool_calls=[ToolCall(id="1", name="count", args={"pages": [1]})]),
        Message(role="tool", content="1", tool_call_id="1"),
    ]

    def in_common(series):
        later = messages.for_provider("", conversation, "model", series=series)
        return [one is other for one, other in zip(first, later, strict=True)]

    first = messages.for_provider("", conversation, "model", series="own")
    assert all(in_common("own"))
    assert not any(in_common("other") + in_common(None))
    first[1].tool_calls[0]["args"]["pages"].append(2)
    assert in_common("own") == [*map(messages.is_shared, first)] == [True, False, True]
    first[2].note = "A field that LangChain doesn't know"
    assert in_common("own") == [True, False, False]


async def test_each_of_an_agents_passes_is_made_into_messages_once(lab, monkeypatch):
    convert, converted = messages.to_langchain, []
    monkeypatch.setattr(messages, "to_langchain", lambda *a: converted.append(a[0].role) or convert(*a))
    await lab.serve(COUNTER, FILES)
    lab.provider.queue(*(call("count", pages=[page]) for page in range(5)), "done")
    assert (await lab.run()).slots == {"count": 5}
    assert (converted.count("assistant"), converted.count("tool")) == (5, 5)


async def test_requests_are_the_same_without_the_caches(lab, monkeypatch):
    await lab.serve(COUNTER + "session: {max_turns: 2}", FILES)
    cached = await chat(lab, "cached", 4)
    monkeypatch.setattr(history, "_seen_by", history._seen_by.__wrapped__)
    monkeypatch.setattr(passes, "_result", passes._result.__wrapped__)
    monkeypatch.setattr(messages, "_shared", lambda *_: None)
    assert await chat(lab, "plain", 4) == cached


async def test_a_request_quotes_the_exchanges_that_reading_them_again_would_give(lab, monkeypatch):
    quoted, compared = model_requests._quoted, []

    async def compare(store, head, sources, *, whole):
        found = await quoted(store, head, sources, whole=whole)
        again = await model_requests.last_exchanges(store, head, len(found), whole=whole)
        compared.append((len(sources.exchanges), list(found) == again))
        return found

    monkeypatch.setattr(history, "FIRST_BATCH", 1)
    monkeypatch.setattr(model_requests, "_quoted", compare)
    await lab.serve(COUNTER + "session: {memory: summary, max_turns: 3}", FILES)
    *_, last = await chat(lab, "s", 6)
    assert "The gist" in last[0]
    assert max(read for read, _ in compared) > history.FIRST_BATCH
    assert all(is_same for _, is_same in compared)


async def test_a_turn_inherits_the_same_whether_or_not_it_joins_its_session_again(lab, monkeypatch):
    read_past, join, joined = turn_steps._read_past, SessionQueue.join, []

    async def not_yet_held(*arguments):
        return (await read_past(*arguments))._replace(holder=None)

    monkeypatch.setattr(SessionQueue, "join", lambda *a, **k: joined.append(a) or join(*a, **k))
    await lab.serve(COUNTER, FILES)
    skipping, by_senders = await chat(lab, "skipping", 2), len(joined)
    monkeypatch.setattr(turn_steps, "_read_past", not_yet_held)
    assert await chat(lab, "joining", 2) == skipping
    assert len(joined) - by_senders == by_senders + 2
