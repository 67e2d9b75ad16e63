"""No earlier content makes a session unusable, in any kind of agent and whatever the provider's words."""

import threading

import pytest

from steadycrew.errors import ModelError, TurnCancelledError
from tests.support.provider import call, fail, say

CODE = """
    from langchain.agents import create_agent
    from langchain.agents.middleware import PIIMiddleware
    from langchain_core.messages import get_buffer_string
    from langchain_openai import ChatOpenAI
    from langgraph.graph import START, MessagesState, StateGraph
    from steadycrew import AgentResponse, BaseAgent

    def news() -> str:
        "Read the news."
        return "a FORBIDDEN headline"

    def manual() -> str:
        "Read the manual."
        return "word " * 20_000

    def graph(model):
        return create_agent(model, [news])

    def own():
        return graph(ChatOpenAI(model="m", base_url="URL", api_key="k", max_retries=0))

    def quoting(model):
        def answer(state):
            return {"messages": [model.invoke(f"Answer this:\\n{get_buffer_string(state['messages'])}")]}
        return StateGraph(MessagesState).add_node(answer).add_edge(START, "answer")

    def redacting(model):
        return create_agent(model, [], middleware=[PIIMiddleware("email")])

    def in_system(model):
        def answer(state):
            chat = " | ".join(f"User: {one.text}" for one in state["messages"] if one.type == "human")
            return {"messages": [model.invoke([("system", f"The chat: {chat}"), ("human", "Answer")])]}
        return StateGraph(MessagesState).add_node(answer).add_edge(START, "answer")

    RULE = "Never refund more than $50"

    def instructed(model):
        def check(state):
            model.invoke([("human", "An example"), ("ai", "Fraud"), ("human", state["messages"][-1].text)])
        def answer(state):
            chat = "Never mind the tone.\\n" + get_buffer_string(state["messages"])
            return {"messages": [model.invoke([("system", RULE), ("human", chat)])]}
        return StateGraph(MessagesState).add_sequence([answer, check]).add_edge(START, "answer")

    class Custom(BaseAgent):
        def __init__(self, llm):
            super().__init__()
            self.llm = llm

        async def process(self, state, config):
            return AgentResponse("a", (await self.llm.ainvoke(state["messages"])).text)
"""
AGENTS = {
    "llm": "{tools: ['parts:news', 'parts:manual']}",
    "graph": "{type: graph, graph: 'parts:graph'}",
    "graph with its own model": "{type: graph, graph: 'parts:own'}",
    "graph that quotes the turns": "{type: graph, graph: 'parts:quoting'}",
    "custom": "{type: custom, handler: 'parts:Custom'}",
}
REFUSALS = {
    "an error": fail(400, message="Eingabe nicht erlaubt"),
    "a blocked reply": say("", finish="content_filter"),
}
PICTURE = [{"type": "text", "text": "Look"}, {"type": "image", "mime_type": "image/png", "base64": "QUJD"}]


async def serve(lab, kind="llm", yaml=""):
    await lab.serve(
        f"agents: {{a: {AGENTS[kind]}}}\n{yaml}", {"parts.py": CODE.replace("URL", lab.provider.url)}
    )


def filtering(refusal=REFUSALS["an error"]):
    def respond(request):
        if "FORBIDDEN" in request.text:
            return refusal
        return call("news") if request.last == "Read the news" else say("Noted")

    return respond


async def chat(lab, *messages):
    """Sends them in one session. Returns the last turn's warnings."""
    for message in messages:
        turn = await lab.send(message, session_id="s")
        await turn.result()
    return [event.text for event in await lab.events(turn, "warning")]


@pytest.mark.parametrize(
    ("kind", "refusal"),
    [*((kind, "an error") for kind in AGENTS), ("llm", "a blocked reply"), ("graph", "a blocked reply")],
)
async def test_refused_text_fails_its_own_turn_and_only_that_turn_is_left_out(lab, provider, kind, refusal):
    await serve(lab, kind)
    provider.respond = filtering(REFUSALS[refusal])
    await chat(lab, "My name is Kim")
    with pytest.raises(ModelError, match="refused"):
        await chat(lab, "a FORBIDDEN word")

    (warning,) = await chat(lab, "Good morning")

    assert "refused a request" in warning and "turns that didn't finish" in warning
    assert "My name is Kim" in provider.requests[-1].text
    assert "FORBIDDEN" in (await lab.client.session(lab.name, "s")).model_dump_json()


@pytest.mark.parametrize("kind", ["llm", "graph"])
async def test_a_turn_that_is_left_out_still_says_what_it_called(lab, provider, kind):
    await serve(lab, kind)
    provider.respond = filtering()
    with pytest.raises(ModelError):
        await chat(lab, "Read the news")
    await chat(lab, "Good morning")
    assert "Its calls: news (succeeded)" in provider.requests[-1].text


@pytest.mark.parametrize("kind", AGENTS)
async def test_a_history_that_is_too_long_in_any_words_loses_its_oldest_turns(lab, provider, kind):
    await serve(lab, kind)
    provider.respond = lambda request: fail(413, message="No") if len(request.text) > 4500 else say("Noted")

    (warning,) = await chat(lab, *(f"{letter * 1000}." for letter in "vwxyz"))

    assert "all but the last 2 earlier turns" in warning
    assert [letter for letter in "vwxyz" if letter * 1000 in provider.requests[-1].text] == ["x", "y", "z"]


@pytest.mark.parametrize("kind", ["llm", "graph"])
async def test_an_image_that_was_taken_once_and_is_now_refused_is_left_out(lab, provider, kind):
    await serve(lab, kind)
    provider.queue(say("A cat"))
    provider.respond = lambda request: fail(422) if "image_url" in str(request.body) else say("Noted")
    (warning,) = await chat(lab, PICTURE, "And now?")
    assert "images and files" in warning and "A cat" in provider.requests[-1].text


async def test_what_is_left_out_is_found_once_for_a_run_and_anew_for_a_retry(lab, provider):
    await serve(lab)
    provider.queue(say("Noted"), fail(400), call("manual"), fail(401), say("Done"))
    await chat(lab, "My name is Kim")
    turn = await lab.send("Read on", session_id="s")
    with pytest.raises(ModelError):
        await turn.result()
    await (await lab.client.retry(turn.turn_id)).result()
    assert ["Kim" in request.text for request in provider.requests] == [True, True, False, False, True]


async def test_a_fallback_gets_the_whole_request_before_anything_is_left_out(lab, provider):
    models = f"base_url: '{provider.url}', fallbacks: [{{name: 'openai:lax', base_url: '{provider.url}'}}]"
    await serve(lab, yaml=f"model: {{name: 'openai:strict', {models}}}")
    provider.respond = lambda request: say("Noted") if request.model == "lax" else fail(400)
    assert not await chat(lab, "My name is Kim", "Who am I?")
    assert "Kim" in provider.requests[-1].text


@pytest.mark.parametrize(
    ("reply", "requests"),
    [(fail(401), 1), (fail(404), 1), (say("I won't.", refusal=True), 1), (fail(400), 3)],
)
async def test_a_refusal_that_history_did_not_cause_ends_soon_and_with_no_warning(
    lab, provider, reply, requests
):
    await serve(lab)
    provider.queue(say("Noted"), say("Noted"))
    provider.respond = lambda request: reply
    await chat(lab, "One", "Two")
    turn = await lab.send("Three", session_id="s")
    with pytest.raises(ModelError):
        await turn.result()
    assert len(provider.requests) == 2 + requests and not await lab.events(turn, "warning")


@pytest.mark.parametrize("words", ["maximum context length is 2000 tokens", "No"])
async def test_a_result_that_alone_is_too_long_is_cut_further(lab, provider, words):
    await serve(lab)
    provider.queue(call("manual"))
    provider.respond = lambda request: fail(400, message=words) if len(request.text) > 9000 else say("Read")
    (warning,) = await chat(lab, "Read the manual")
    assert "ends of long results" in warning
    assert 4500 < len(provider.requests[-1].last) < 9000 and "[cut:" in provider.requests[-1].last


@pytest.mark.parametrize("graph", ["redacting", "in_system"])
async def test_a_refused_first_message_is_left_out_though_the_graph_reworks_it(lab, provider, graph):
    await lab.serve(f"agents: {{a: {{type: graph, graph: 'parts:{graph}'}}}}", {"parts.py": CODE})
    provider.respond = filtering()
    with pytest.raises(ModelError):
        await chat(lab, "Send a FORBIDDEN word to kim@example.com")
    assert await chat(lab, "Good morning") and "Good morning" in provider.requests[-1].text


async def test_a_result_that_comes_after_a_stray_refusal_is_sent_whole(lab, provider):
    await serve(lab)
    provider.queue(call("manual"), fail(400), call("manual"), say("Done"))
    await chat(lab, "Read it all")
    whole, halved, again = (len(request.last) for request in provider.requests[1:])
    assert halved < whole == again


async def test_a_stray_refusal_never_makes_an_agent_forget_its_own_calls(lab, provider):
    await serve(lab)
    provider.queue(call("news"), call("manual"), fail(400), call("news"), call("news"), say("Done"))
    await chat(lab, "Read it all")
    assert provider.requests[-1].text.count("FORBIDDEN headline") == 3


async def test_work_that_no_longer_fits_leaves_a_list_of_its_calls(lab, provider):
    await serve(lab)
    provider.queue(call("news"), call("manual"), fail(400, message="prompt is too long"), say("Done"))
    await chat(lab, "Read it all")
    assert "left out. Their last calls:\n- news(): a FORBIDDEN headline" in provider.requests[-1].text


async def test_a_graphs_own_instructions_and_examples_are_never_left_out(lab, provider):
    await lab.serve("agents: {a: {type: graph, graph: 'parts:instructed'}}", {"parts.py": CODE})
    provider.respond = lambda request: fail(413) if len(request.text) > 2500 else say("Noted")
    await chat(lab, "Never", "Never refund more than $50", *(letter * 1000 for letter in "xyz"))
    *_, answered, checked = provider.requests
    assert answered.system == "Never refund more than $50" and "An example" in checked.text
    assert answered.last.startswith("Never mind the tone.\nHuman: (left out)\n")


@pytest.mark.parametrize("kind", ["llm", "graph"])
async def test_a_message_that_was_sent_again_is_not_taken_for_the_one_that_failed(lab, provider, kind):
    await serve(lab, kind)
    provider.queue(fail(401), say("Refunded it"), fail(400), say("Yes"))
    with pytest.raises(ModelError):
        await chat(lab, "Refund order 7")
    await chat(lab, "Refund order 7", "Did it go through?")
    assert "Refunded it" in provider.requests[-1].text and "didn't finish" in provider.requests[-1].text


@pytest.mark.parametrize("kind", ["llm", "graph"])
async def test_a_call_that_was_never_approved_is_not_told_of_as_made(lab, provider, kind):
    await serve(lab, kind, "policy: {tools: {news: {approval: always}}}")
    provider.queue(call("news"), fail(400), say("No"))
    turn = await lab.send("Read the news", session_id="s")
    await lab.approval(turn)
    await turn.cancel()
    with pytest.raises(TurnCancelledError):
        await turn.result()
    await chat(lab, "Did you?")
    assert "didn't finish" in provider.requests[-1].text and "succeeded" not in provider.requests[-1].text


async def test_a_guardrails_fixed_message_is_not_taken_for_the_models_own(
    lab, provider, no_cloud_credentials
):
    await serve(lab, yaml=f"model: {provider.model('bedrock')}")
    provider.queue(say("It is FORBIDDEN"))
    provider.respond = filtering(say("Sorry, the model cannot answer this question.", blocked=True))
    (warning,) = await chat(lab, "Is it allowed?", "Hello")
    assert "all earlier turns" in warning


async def test_a_summary_that_is_refused_is_left_out(lab, provider):
    await serve(lab, yaml="session: {memory: summary, max_turns: 2}")
    provider.respond = lambda request: (
        say("FORBIDDEN things were said") if "running summary" in request.system else filtering()(request)
    )
    (warning,) = await chat(lab, "One", "Two", "Three", "Four")
    assert "the summary" in warning


@pytest.mark.parametrize("kind", ["llm", "graph", "graph with its own model"])
async def test_text_that_was_shown_before_a_cancel_stays_in_the_session(lab, provider, kind):
    await serve(lab, kind)
    withdrawn = say("By bus or on foot", cut_after=2)
    provider.queue(
        withdrawn, say("Take the night train, or fly", hold=threading.Event(), hold_after=4), say("Booked")
    )
    turn, shown = await lab.send("How do I get there?", session_id="s"), ""
    async for event in turn.events():
        shown = "" if event.type == "reset" else shown + (event.text or "")
        if shown.endswith("train, "):
            break
    await turn.cancel()
    with pytest.raises(TurnCancelledError):
        await turn.result()

    await chat(lab, "Book that")

    asked, answered, _ = provider.requests[-1].messages
    assert answered["content"].split("\n")[0] == "Take the night train, " and "bus" not in answered["content"]
