"""What a graph is given from turn to turn, and what the crew's model is then sent."""

import pytest

from steadycrew import load_crew
from steadycrew.errors import CrewError, ModelError
from tests.support.provider import call, calls, fail, say

CODE = {
    "parts.py": """
    from dataclasses import dataclass
    from langchain.agents import create_agent
    from langchain_core.messages import AIMessage, HumanMessage, SystemMessage
    from langgraph.graph import START, MessagesState, StateGraph
    from pydantic import BaseModel
    from steadycrew import AgentMiddleware

    class Contact(BaseModel):
        email: str

    @dataclass
    class Style:
        tone: str = "warm"

    def look(item: int):
        "Look."
        return "seen"

    def agent(model):
        return create_agent(model, [look])

    def contact(model):
        return create_agent(model, [], response_format=Contact)

    def one(node, **options):
        return StateGraph(MessagesState, **options).add_node("node", node).add_edge(START, "node")

    def picture(model):
        async def node(state):
            system = SystemMessage([{"type": "text", "text": "Long", "cache_control": {"type": "ephemeral"}}])
            return {"messages": [await model.ainvoke([system, *state["messages"]])]}
        return one(node)

    def as_json(model):
        async def node(state):
            found = await model.with_structured_output(Contact, method="json_mode").ainvoke(state["messages"])
            return {"messages": [AIMessage(found.email)]}
        return one(node)

    def write(state, runtime):
        return {"messages": [AIMessage(f"A {runtime.context.tone} essay"), HumanMessage("Fine")]}

    reflect = one(write, context_schema=Style)

    def native(crew):
        return crew.native_graph("plain")

    class Trim(AgentMiddleware):
        async def before_invoke(self, name, state, config):
            return {"messages": state["messages"][-3:]}

    class Plan(AgentMiddleware):
        async def before_invoke(self, name, state, config):
            return {"messages": [SystemMessage(f"plan {state['task']}"), *state["messages"]]}
    """
}


def graph(name, more=""):
    return f"agents: {{g: {{type: graph, graph: 'parts:{name}', {more}}}}}\n"


def said(request):
    return [message["content"] for message in request.messages if message["role"] != "system"]


@pytest.mark.parametrize(
    ("middleware", "system", "messages"),
    [("Trim", "", ["m2", "r2", "m3"]), ("Plan", "plan m3", ["m1", "r1", "m2", "r2", "m3"])],
)
async def test_what_middleware_changes_does_not_pile_up_in_the_state(
    lab, provider, middleware, system, messages
):
    await lab.serve(graph("agent", f"middleware: ['parts:{middleware}']"), CODE)
    for number in (1, 2, 3):
        provider.queue(say(f"r{number}"))
        await lab.run(f"m{number}", session_id="s")
    assert (provider.requests[-1].system, said(provider.requests[-1])) == (system, messages)


async def test_a_graph_sees_the_turns_that_others_answered(lab, provider):
    await lab.serve(
        "agents: {boss: {type: supervisor}, g: {type: graph, graph: 'parts:agent', return_direct: true}}",
        CODE,
    )
    provider.queue(call("transfer_to_g"), say("r1"), say("r2"), call("transfer_to_g"), say("r3"))
    for number in (1, 2, 3):
        await lab.run(f"m{number}", session_id="s")
    assert said(provider.requests[-1]) == ["m1", "r1", "m2", "r2", "m3"]


async def test_the_crews_model_gets_a_graphs_messages_as_they_are(lab, provider):
    await lab.serve(
        graph("picture") + f"model: {{name: 'anthropic:m', base_url: '{provider.anthropic_url}'}}", CODE
    )
    provider.queue(say("Hi"))
    await lab.run()
    assert provider.requests[0].body["system"][0]["cache_control"] == {"type": "ephemeral"}


async def test_a_redacted_structured_reply_is_not_left_in_the_trace(lab, provider):
    await lab.serve(graph("contact", "guardrails: {output: [{type: pii, action: redact}]}"), CODE)
    provider.queue(call("Contact", email="someone@example.com"))
    assert "someone@" not in (await lab.run()).model_dump_json()


async def test_a_broken_call_is_asked_for_again(lab, provider):
    await lab.serve(graph("agent"), CODE)
    provider.queue(calls(("look", '{"item":')), call("look", item=1), say("Done"))
    assert (await lab.run()).output == "Done"


async def test_json_mode_is_parsed_and_a_provider_that_refuses_it_is_not_asked_for_ever(lab, provider):
    await lab.serve(graph("as_json"), CODE)
    provider.queue(fail(400), say('{"email": "a@example.com"}'), fail(400), fail(400))
    assert (await lab.run()).output == "a@example.com"
    with pytest.raises(ModelError):
        await lab.run()
    assert ["response_format" in request.body for request in provider.requests] == [True, False] * 2


async def test_a_default_context_and_a_closing_critique(lab):
    await lab.serve(graph("reflect"), CODE)
    assert (await lab.run()).output == "A warm essay"


async def test_an_agent_that_replies_in_tags_is_no_native_graph(lab):
    folder = lab.write(
        "entry: g\nagents: {plain: {reply_format: tags}, g: {type: graph, graph: 'parts:native'}}", CODE
    )
    with pytest.raises(CrewError, match="reply_format: tools"):
        load_crew(folder)
