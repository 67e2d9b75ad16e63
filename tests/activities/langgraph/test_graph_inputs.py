"""What a graph is given: the message, by the shape of its state, and the settings that it declares."""

import pytest

from steadycrew.errors import AgentError
from tests.support.graphs import SHOP, crew
from tests.support.projects import own_environment, write_project  # noqa: F401

SHAPES = """
from dataclasses import dataclass
from typing import NotRequired, Sequence
from langchain_core.messages import BaseMessage
from langgraph.graph import add_messages
from pydantic import BaseModel
from typing_extensions import TypeAliasType

def one_node(node, **keys):
    return StateGraph(TypedDict("State", keys)).add_node("node", node).add_edge(START, "node")

class Mail(BaseModel):
    subject: str

class Letter(TypedDict):
    subject: str

class Question(BaseModel):
    question: str
    answer: str = ""

@dataclass
class Topic:
    topic: str
    joke: str = ""

def count_of(key):
    return lambda state: {key: [AIMessage(f"{len(state[key])}: {state[key][-1].text}")]}

def tally(state):
    return {"count": len(state["messages"])}

def answer(state):
    return {"answer": state.question.upper()}

def joke(state):
    return {"joke": f"No {state.topic}"}

other_key = one_node(count_of("history"), history=Annotated[list, add_messages], summary=str)
typed_key = one_node(count_of("chat"), chat=Annotated[Sequence[BaseMessage], operator.add])
aliased = one_node(
    count_of("messages"), messages=Annotated[TypeAliasType("Chat", list[BaseMessage]), operator.add], user=str
)
untyped = one_node(count_of("messages"), messages=Annotated[list, operator.add])
dicts = one_node(
    lambda state: {"messages": [{"role": "assistant", "content": state["messages"][-1]["content"] + "!"}]},
    messages=Annotated[list[dict], operator.add],
)
log = one_node(lambda state: {"messages": ["done"]}, messages=Annotated[list[str], operator.add])
log_and_text = one_node(lambda state: {"messages": [state["job"]]}, messages=list[str], job=str)
mails = one_node(tally, messages=list[Mail], count=int)
letters = one_node(tally, messages=list[Letter], count=int)
rows = one_node(tally, messages=list, count=int)
number = one_node(lambda state: {"messages": state["messages"] + 1}, messages=int)
text = one_node(lambda state: {"words": len(state["text"].split())}, text=str, words=int)
optional = one_node(lambda state: {"b": state["a"]}, a=str, b=NotRequired[str])
two_texts = one_node(lambda state: {}, a=str, b=str)
model, data_class = line(answer, state=Question), line(joke, state=Topic)
keys_win = one_node(lambda state: {"log": [AIMessage("x", id="1")]}, n=int, log=Annotated[list, add_messages])
"""
MAIL = [{"subject": "Hi"}]
REPLIES = dict.fromkeys(("other_key", "typed_key", "aliased", "untyped"), "1: a b") | {"dicts": "a b!"}
DATA = {
    "log": (None, {"messages": ["a b", "done"]}),
    "log_and_text": (None, {"job": "a b", "messages": ["a b"]}),
    "mails": ({"messages": MAIL}, {"messages": MAIL, "count": 1}),
    "rows": ({"messages": MAIL}, {"messages": MAIL, "count": 1}),
    "number": ({"messages": 1}, {"messages": 2}),
    "text": (None, {"text": "a b", "words": 2}),
    "optional": (None, {"a": "a b", "b": "a b"}),
    "model": (None, {"question": "a b", "answer": "A B"}),
    "data_class": (None, {"topic": "a b", "joke": "No a b"}),
}


async def test_the_message_goes_where_the_states_types_say(lab):
    names = [*REPLIES, *DATA, "letters", "two_texts", "keys_win"]
    graphs = {name: f"./shapes.py:{name}" for name in names}
    write_project(lab.folder, {"graphs": graphs}, {"shapes.py": SHOP + SHAPES})
    await lab.serve()

    async def run(name, given=None, **options):
        return await lab.run("a b", input=given, context={"graph_id": name}, **options)

    assert {name: (await run(name, session_id=name)).output for name in REPLIES} == REPLIES
    assert (await run("other_key", session_id="other_key")).output == "3: a b"
    for name, (given, data) in DATA.items():
        assert (name, (await run(name, given)).data) == (name, data)
    assert set((await run("keys_win", {"n": 1})).data) == {"n", "log"}
    for name in ("letters", "two_texts"):
        with pytest.raises(AgentError, match="Give the agent a `map_input`"):
            await run(name)


async def test_declared_settings_arrive_and_never_replace_ours(lab):
    source = """
        class Outer(TypedDict, total=False):
            search: str
            user_id: str
            thread_id: str
            checkpoint_ns: str

        class Inner(TypedDict, total=False):
            depth: dict

        def report(state, config):
            names = ("search", "depth", "undeclared", "kept", "user_id", "thread_id")
            return said([config["configurable"].get(name) for name in names])

        inner = StateGraph(MessagesState, Inner).add_node(report).add_edge(START, "report").compile()
        outer = StateGraph(MessagesState, Outer).add_node("inner", inner).add_edge(START, "inner")
        graph = outer.compile().with_config(configurable={"search": "on", "kept": 1})
    """
    await lab.serve(*crew(source))
    context = dict.fromkeys(("undeclared", "user_id", "thread_id", "checkpoint_ns"), "x")
    turn = await lab.run(
        context={**context, "search": "off", "depth": {"max": 2}}, user_id="u1", session_id="s"
    )
    assert turn.output == "['off', {'max': 2}, None, 1, 'u1', 's/desk']"
