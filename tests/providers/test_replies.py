"""The odd replies of servers that speak OpenAI's format."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

from steadycrew.errors import ModelUnavailableError
from steadycrew.providers.think_tags import ThinkFilter, without_thinking
from steadycrew.store.turn.step_journal import StepJournal
from tests.support.desk import TOOLS, results
from tests.support.provider import call, calls, say

CLERK = "agents: {a: {tools: [tools:lookup]}}"
OWN_MODEL = """
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

graph = create_agent(ChatOpenAI(model="m", base_url="{url}", api_key="k"))
"""


def ended(*reasons):
    return say(deltas=(({"role": "assistant", "content": "Half"}, None), *(({}, one) for one in reasons)))


def piece(arguments, name=None, **head):
    return {
        "role": "assistant",
        "tool_calls": [{**head, "function": {"name": name, "arguments": arguments}}],
    }, None


async def test_good_endings_may_be_spelt_in_many_ways_and_said_twice(lab, provider):
    await lab.serve(CLERK, TOOLS)
    good = [["eos"], ["end_turn"], ["STOP"], ["eos_token"], ["stop", "stop"], ["null", "null", "stop"]]
    for reasons in good:
        provider.queue(ended(*reasons))
        assert (await lab.run()).output == "Half", reasons
    for reasons in (["length", "length"], ["length", "stop"], ["eos", "model_length"]):
        provider.queue(ended(*reasons), say("Whole"))
        assert (await lab.run()).output == "Whole" and "token limit" in provider.requests[-1].last
    for reasons in (["stop", "error"], ["abort", "stop"], ["null"], ["7"]):
        provider.queue(ended(*reasons), say("Whole"))
        assert (await lab.run()).output == "Whole" and provider.requests[-1].last == "Hello"


async def test_a_server_with_endings_of_its_own_can_be_trusted(lab, provider):
    model = provider.model("openai", params={"require_finish_signal": False})
    await lab.serve(f"model: {model}\nagents: {{a: {{}}}}")
    provider.queue(ended("fertig"), ended(), ended("abort"), say("Whole"))
    assert [(await lab.run()).output for _ in range(3)] == ["Half", "Half", "Whole"]


async def test_a_model_object_needs_no_finish_reason(lab):
    aborted = AIMessage("Half", response_metadata={"finish_reason": "abort"})
    await lab.serve(
        "agents: {a: {}}", model=GenericFakeChatModel(messages=iter([aborted, AIMessage("Whole")]))
    )
    assert (await lab.run()).output == "Whole"


async def test_a_graphs_own_model_fails_only_when_its_reply_does(lab, provider):
    files = {"graphs.py": OWN_MODEL.format(url=provider.url)}
    await lab.serve("agents: {a: {type: graph, graph: 'graphs:graph'}}", files)
    provider.queue(ended("abort"), ended(), say("Whole"), ended("pause_turn"))
    assert [(await lab.run()).output for _ in range(2)] == ["Whole", "Half"]
    provider.respond = lambda request: ended("error")
    with pytest.raises(ModelUnavailableError, match='ended with "error"'):
        await lab.run()


async def test_each_streamed_call_runs_once_however_its_pieces_are_marked(lab, provider):
    await lab.serve(CLERK, TOOLS)
    one, two, name = '{"order": 1}', '{"order": 2}', "lookup"
    streams = [
        ([1], [piece("", name, id="a"), piece('{"ord'), piece('er": 1}')]),
        ([1], [piece("", name, id="a"), piece(one, name, id="a")]),
        ([1], [piece('{"ord', name), piece('er": 1}', name)]),
        ([1], [piece("", name, id="a"), piece('{"ord', id="b"), piece('er": 1}', id="c")]),
        ([1], [piece("", name, id="a", index=0), piece(one), piece(one, name, id="a")]),
        ([1], [piece("{}", name, id="a"), piece(one, name, id="a")]),
        ([1, 2], [piece("", name, id="a"), piece(one), piece("", name, id="b"), piece(two)]),
        ([1, 2], [piece("", name, id="a"), piece("", name, id="b"), piece(one, id="a"), piece(two, id="b")]),
        ([1, 2], [piece(one, name, id=""), piece(two, name, id="")]),
        ([1, 2], [piece(one, name, index=0), piece(two, name, index=0)]),
        ([1, 1], [piece(one, name, id="a"), piece(one, name, id="b")]),
    ]
    for orders, pieces in streams:
        provider.queue(say(deltas=(*pieces, ({}, "tool_calls"))), say("Done"))
        before = len(lab.ledger())
        assert (await lab.run()).output == "Done"
        assert sorted(entry["order"] for entry in lab.ledger()[before:]) == orders, pieces
        assert len(results(provider.requests[-1])) == len(orders)


async def test_arguments_inside_a_json_string_are_decoded(lab, provider):
    await lab.serve(CLERK, TOOLS)
    quoted = [json.dumps(text) for text in ('{"order": 1}', '{"order": 2', "order 3", '{"order": NaN}')]
    provider.queue(calls(*(("lookup", text) for text in quoted)), say("Done"))
    await lab.run()
    assert [entry["order"] for entry in lab.ledger()] == [1]
    assert ["not valid JSON" in text for text in results(provider.requests[-1])] == [False, True, True, True]


async def test_reasoning_in_think_tags_is_neither_shown_nor_answered(lab, provider):
    await lab.serve(CLERK, TOOLS)
    split = ["\n<th", "ink>Let me", " weigh this.</thi", "nk>", "\n\n", "Use <think>", " tags</think>."]
    provider.queue(
        call("lookup", order=1).but(text="<think>Look it up.</think>"),
        say("<think>I never finish"),
        say(deltas=(*(({"role": "assistant", "content": text}, None) for text in split), ({}, "stop"))),
    )
    turn = await lab.send()
    shown = "".join(event.text for event in await lab.events(turn, "text"))
    assert (await turn.result()).output == shown == "Use <think> tags</think>."
    assert "Your reply was empty" in provider.requests[-1].last


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("<think>a</think>\n<think></think> b ", "b "),
        ("  plain", "  plain"),
        ("<thi", "<thi"),
        ("<thinker>a</think>", "<thinker>a</think>"),
        ("a</think>b", "a</think>b"),
    ],
)
def test_only_a_leading_tag_starts_reasoning(text, answer):
    assert without_thinking(text) == answer


@given(st.lists(st.sampled_from(["<think>", "</think>", "<", "</", "thi", "nk>", " ", "\n", "word"])))
def test_text_in_pieces_gives_the_same_answer_as_whole(pieces):
    answer = ThinkFilter()
    assert "".join([*map(answer.add, pieces), answer.finish()]) == without_thinking("".join(pieces))


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    ("wire", "provider_name", "field"),
    [
        ("openai", "openai", "reasoning_content"),
        ("deepseek", "deepseek", "reasoning_content"),
        ("gemini-as-openai", "openai", "thought_signature"),
        ("openrouter", "openai", "reasoning_details"),
    ],
)
async def test_a_message_that_code_passes_on_shows_its_reasoning_to_no_other_model(
    ask, provider, wire, provider_name, field, stream
):
    first, second = (
        provider.model(wire).replace(json.loads(provider.model(wire))["name"], f"{provider_name}:{name}")
        for name in ("first", "second")
    )
    provider.queue(call("lookup", order=1).but(reasoning="Look it up", signature="c2ln"), "Done", "Done")
    asked = (await ask(first, stream=stream)).message
    messages = [HumanMessage("Hello"), asked, ToolMessage("Found", tool_call_id=asked.tool_calls[0]["id"])]
    await ask(first, messages)
    await ask(second, messages)
    same, other = (json.dumps(request.body) for request in provider.requests[1:])
    assert field in same and ("Look it up" in same or "c2ln" in same)
    assert "Look it up" not in other and "c2ln" not in other


async def test_text_that_reaches_redis_after_it_was_taken_back_is_dropped(lab, provider, monkeypatch):
    publish, held = StepJournal.publish, []

    async def overtaken(journal, emissions):
        if emissions and emissions[0].event.type == "text" and emissions[0].event.attempt == 1:
            held.extend(emissions)
            return
        await publish(journal, emissions)
        await publish(journal, held)

    monkeypatch.setattr(StepJournal, "publish", overtaken)
    await lab.serve(CLERK, TOOLS)
    provider.queue(say("Half of it", finish="abort", chunk_delay=0.1), say("Whole"))
    events = await lab.events(await lab.send(), "text", "reset")
    assert held and [event.text for event in events] == [None, "Whole"]
