"""What each model call was sent: that it is what the provider got, and that keeping it takes little room."""

import base64
import random

import pytest

from steadycrew.errors import AccessError, ModelError, NotFoundError
from tests.support.provider import call, fail, say
from tests.turns.forks.shop import CREWS, as_received, deploy, files, received

CODE = """
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from pydantic import BaseModel

class Verdict(BaseModel):
    fair: bool

def own():
    return ChatOpenAI(model="own", base_url="URL", api_key="sk-a-secret-of-some-length", temperature=0.5)

@tool
def translate(text: str) -> str:
    "Translate."
    return own().invoke([("system", "To French."), ("user", text)]).text

async def judge(state):
    return (await own().ainvoke(state["messages"], stop=["END"])).text

def structured(model):
    async def ask(state):
        return {"messages": [("ai", str(await model.with_structured_output(Verdict).ainvoke("Fair?")))]}
    return StateGraph(MessagesState).add_node(ask).add_edge(START, "ask")
"""


async def kept_requests(lab, turn):
    return [await lab.client.request(turn.turn_id, step.id) for step in turn.steps if step.kind == "model"]


def assert_same(kept, got):
    assert [*map(as_received, kept)] == [*map(received, got)]
    assert [one.tools for one in kept] == [one.body.get("tools", []) for one in got]
    assert [one.model for one in kept] == [f"openai:{one.model}" for one in got]


@pytest.mark.parametrize("kind", CREWS)
async def test_the_requests_are_what_the_provider_got(lab, kind):
    await deploy(lab, kind, "Sois poli.\u2028 Réponds « vite ». " * 30)
    kept = []
    for message in ("Find 1 " + "très\nlong " * 100, "Refund 2 for 10", "Thanks"):
        kept += await kept_requests(lab, await lab.run(message, session_id="s"))
    assert len(kept) >= 5
    assert_same(kept, lab.provider.requests)


async def test_the_requests_of_code_react_agents_and_summaries_are_kept_too(lab):
    crew = """
    agents:
      react: {reply_format: tags, tools: [parts:translate]}
      judge: {type: custom, handler: parts:judge}
      structured: {type: graph, graph: parts:structured}
    graph: {steps: [{id: react}, {id: judge}, {id: structured}]}
    session: {memory: summary, max_turns: 1}
    """
    await lab.serve(crew, {"parts.py": CODE.replace("URL", lab.provider.url)})

    def respond(request):
        if "translate" not in request.system:
            return '{"fair": true}'
        action = (
            ("complete", '{"content": "Salut"}')
            if "fair" in request.last
            else ("translate", '{"text": "Hi"}')
        )
        return '<thought>So.</thought><action type="{}">{}</action>'.format(*action)

    lab.provider.respond = respond
    kept = []
    for _ in range(3):
        kept += await kept_requests(lab, await lab.run(session_id="s"))
    assert_same(kept, lab.provider.requests)
    assert "running summary" in kept[-6].messages[0].text
    assert kept[-2].settings == {"temperature": 0.5, "stop": ["END"]}
    assert kept[-1].settings["response_format"] == lab.provider.requests[-1].body["response_format"]


async def test_a_failed_call_keeps_its_request_and_no_secret(lab):
    params = {
        "temperature": 0.25,
        "default_headers": {"X-Key": "hunter2"},
        "extra_body": {"api_key": "hunter2"},
    }
    await lab.serve(f"model: {lab.provider.model('openai', params=params)}\n{CREWS['llm']}", files())
    lab.provider.queue(call("lookup", order=1), fail(401))
    with pytest.raises(ModelError) as failure:
        await lab.run(user_id="ana")
    turn_id = failure.value.turn.turn_id

    last = await lab.client.request(turn_id, "last", user_id="ana")
    assert as_received(last) == received(lab.provider.requests[1])
    assert last.settings["temperature"] == 0.25 and "hunter2" not in str(last)
    with pytest.raises(AccessError):
        await lab.client.request(turn_id, 1, user_id="bo")
    with pytest.raises(NotFoundError, match="Step 2 is a tool step.*Model calls are steps 1"):
        await lab.client.request(turn_id, 2)
    with pytest.raises(NotFoundError, match='no step "9". Give a number from 1 to 2'):
        await lab.client.request(turn_id, 9)

    shown = await lab.cli("show", turn_id, "--request", "last")
    assert "[system]\n  Refunds take 50 days." in shown.out and 'calls lookup({"order": 1})' in shown.out
    assert (await lab.cli("show", turn_id, "--request", "1", "--json")).json["step"] == "1-clerk/1"


async def test_a_request_that_quotes_an_expired_session_says_so(lab):
    await deploy(lab, "llm")
    turns = [await lab.run(word * 100, session_id="s") for word in ("Hello ", "Again ")]
    await lab.redis.delete(*await lab.redis.keys("*{session:*"))
    assert (await lab.client.request(turns[0].turn_id, 1)).messages[-1].text == "Hello " * 100
    with pytest.raises(NotFoundError, match="has expired with them"):
        await lab.client.request(turns[1].turn_id, 1)


def noise(size):
    return base64.b64encode(random.randbytes(size * 3 // 4)).decode()


async def bytes_stored(lab, turn):
    """What is kept only for looking back, and all else that the turn and its session hold."""
    kept = await lab.redis.hgetall(f"sc1:{{turn:{turn.turn_id}}}:whole")
    rest = await lab.redis_contents(f"*{turn.turn_id}*") | await lab.redis_contents(f"*{turn.session_id}*")
    rest = [text for key, text in rest.items() if not key.endswith(":whole")]
    return sum(len(name) + len(text) for name, text in kept.items()), sum(map(len, rest))


@pytest.mark.parametrize(("kind", "chars"), [("llm", 0), ("llm", 3000), ("graph", 3000)])
async def test_a_turn_of_100_steps_stores_at_most_a_quarter_more(lab, kind, chars):
    """The texts are random, so that compression alone would gain little."""
    tool = (
        f"import secrets\ndef lookup(order: int) -> str:\n 'Find.'\n return secrets.token_urlsafe({chars})\n"
    )
    crew = CREWS[kind] + "limits: {max_steps: 200}\nexecution: {local_steps: true}"
    await lab.serve(crew, {**files(noise(5000)), "shop.py": files()["shop.py"] + tool})
    passes = 50 if kind == "llm" else 25
    lab.provider.queue(*(call("lookup", order=number) for number in range(passes)), say("Done"))
    turn = await lab.run()

    kept, rest = await bytes_stored(lab, turn)
    assert len(turn.steps) > 100 and kept <= rest / 4, kept / rest
    assert as_received(await lab.client.request(turn.turn_id, "last")) == received(lab.provider.requests[-1])


@pytest.mark.parametrize(("kind", "prompt_chars", "most"), [("llm", 20_000, 1500), ("graph", 10, 8000)])
async def test_no_prompt_history_or_attachment_is_stored_again(lab, kind, prompt_chars, most):
    """This graph has its prompt from its own code, so that is stored with each turn."""
    await lab.serve(CREWS[kind], files(noise(prompt_chars)))
    lab.provider.respond = lambda request: noise(2000)
    for _ in range(8):
        await lab.run(noise(2000), session_id="s")
    for _ in range(2):
        again = await lab.run("Go on", session_id="same words")
    assert (await bytes_stored(lab, again))[0] < 2000  # Less than one reply.
    picture = {"type": "image", "base64": noise(2_000_000), "mime_type": "image/png"}
    turn = await lab.run([{"type": "text", "text": "Look"}, picture], session_id="s")

    assert (await bytes_stored(lab, turn))[0] < most
    request = await lab.client.request(turn.turn_id, 1)
    assert as_received(request) == received(lab.provider.requests[-1])
    assert request.messages[-1].content[1] == picture
    assert (await bytes_stored(lab, await lab.run("Thanks", session_id="s")))[0] < most
