"""Turns of a LangGraph project: choosing a graph, factories, a policy beside it, and its store's index."""

import pytest

from steadycrew.errors import UsageError
from tests.support.docs import example
from tests.support.graphs import SHOP, approve_next, noted
from tests.support.projects import SAYS, own_environment, write_project  # noqa: F401
from tests.support.provider import call, say

TWO = {"graphs": {"first": "./graph.py:one", "The Second": "./graph.py:two"}}
TWO_GRAPHS = {"graph.py": SAYS + "one, two = says('one'), says('two')"}


async def test_a_turn_chooses_its_graph(lab):
    state = "def to_state(state): return {'messages': [state['task']]}"
    policy = """
        agents: {The_Second: {type: graph, map_input: 'mapping:to_state'}}
        guardrails: {input: [{type: pii, action: redact}]}
    """
    write_project(lab.folder, TWO, {**TWO_GRAPHS, "mapping.py": state, "crew.yaml": policy})
    await lab.serve()
    contexts = [{}, {"graph_id": "The Second"}, {"graph_id": "The_Second"}]
    assert [(await lab.run(context=context)).output for context in contexts] == ["one", "two", "two"]
    with pytest.raises(UsageError, match='no graph "frist". Did you mean "first"'):
        await lab.run(context={"graph_id": "frist"}, session_id="s")
    assert (await lab.run(session_id="s")).output == "one"


async def test_a_graph_gets_the_settings_that_are_sent_and_no_user_unless_there_is_one(lab):
    source = """
def tell(state, config):
    return said([config["configurable"].get(key, "default") for key in ("search", "user_id")])
graph = line(tell)
"""
    write_project(lab.folder, {"graphs": {"desk": "./telling.py:graph"}}, {"telling.py": SHOP + source})
    await lab.serve()
    sent = {"search": "off", "user_id": "bob"}
    assert (await lab.run()).output == "['default', 'default']"
    assert (await lab.run(context=sent)).output == "['off', 'bob']"
    assert (await lab.run(context=sent, user_id="ann")).output == "['off', 'ann']"


async def test_a_turn_cannot_choose_its_way_past_a_supervisor(lab, provider):
    write_project(lab.folder, TWO, TWO_GRAPHS)
    await lab.serve("agents: {boss: {type: supervisor}, first: {type: graph}}")
    provider.queue(say("The boss"))
    assert (await lab.run(context={"graph_id": "first"})).output == "The boss"
    assert provider.requests[0].tools == ["transfer_to_first", "transfer_to_The_Second", "finish"]


async def test_run_says_which_graph_it_runs_and_what_it_ignores(lab):
    write_project(lab.folder, {**TWO, "auth": {"path": "./auth.py:auth"}}, TWO_GRAPHS)
    default = await lab.cli("run", lab.folder, "Hello")
    assert default.out == "one\n" and "--graph you can choose another: The Second" in default.err
    assert "auth: this is ignored" in default.err
    assert (await lab.cli("run", lab.folder, "Hello", "--graph", "The Second")).out == "two\n"


FACTORIES = """
import contextlib
from langchain_core.runnables import RunnableConfig
from langgraph_sdk.runtime import ServerRuntime

def word(config):
    settings = config["configurable"]
    return f"{settings.get('word')} for {settings.get('user_id')}"

def bare():
    return says("hi for u1")

def plain(config):
    return says(word(config))

def renamed(cfg: RunnableConfig = None):
    return says(word(cfg)).compile()

async def awaited(config):
    return says(word(config))

@contextlib.contextmanager
def managed(config):
    yield says(word(config))

@contextlib.asynccontextmanager
async def async_managed(config):
    yield says(word(config))

async def with_runtime(rt: ServerRuntime, config):
    run = rt.execution_runtime
    await rt.store.aget(("any",), "thing")
    return says(run and f"{run.context['word']} for {config['configurable']['user_id']}")
"""


async def test_each_kind_of_factory_gets_the_turns_settings(lab):
    names = ["bare", "plain", "renamed", "awaited", "managed", "async_managed", "with_runtime"]
    graphs = {name: f"./graph.py:{name}" for name in names}
    write_project(lab.folder, {"graphs": graphs}, {"graph.py": SAYS + FACTORIES})
    assert (await lab.serve()).warnings == []
    for name in names:
        turn = await lab.run(user_id="u1", context={"graph_id": name, "word": "hi", "user_id": "another"})
        assert (name, turn.output) == (name, "hi for u1")


CONNECTED = """
import contextlib

@contextlib.asynccontextmanager
async def graph(model):
    note("opened")
    async with asyncio.TaskGroup():
        yield tool_loop(model)
    note("closed")
"""


async def test_what_a_factory_opens_lasts_until_the_graph_waits_or_ends(lab, provider):
    write_project(lab.folder, {"graphs": {"desk": "./graph.py:graph"}}, {"graph.py": SHOP + CONNECTED})
    await lab.serve("policy: {tools: {refund: {approval: always}}}")
    provider.queue(call("look", order=1), call("refund", order=1), say("Done"))
    turn = await lab.send()
    await approve_next(lab, turn)
    assert (await turn.result()).output == "Done"
    at_loading = ["opened", "closed"]
    assert noted(lab) == [*at_loading, "opened", "look", "closed", "opened", "refund", "closed"]


async def test_the_manuals_project_keeps_its_gate_through_a_kill(lab, provider):
    page = "langgraph-projects.md"
    files = {
        "src/shop/graph.py": example(page, "graph"),
        "crew.yaml": example(page, "policy"),
        ".env": f"OPENAI_API_KEY=key\nOPENAI_BASE_URL={provider.url}",
    }
    write_project(lab.folder, example(page, "project"), files)
    worker = await lab.spawn()
    provider.queue(call("refund", order=7, amount=90), say("Refunded"))
    turn = await lab.send()
    await lab.approval(turn)
    await lab.kill(worker)
    await lab.spawn()
    await approve_next(lab, turn)
    assert (await turn.result()).output == "Refunded"
    assert [request.last for request in provider.requests] == ["Hello", "Refunded 90.0 of order 7"]


INDEXED = """
def embed(texts):
    return [[text.count("a"), text.count("b")] for text in texts]

def save(state, *, store):
    store.put(("notes",), "as", {"text": "aaa", "other": "bbbbbbbb"})
    store.put(("notes",), "bs", {"text": "bbb", "other": "aaaaaaaa"})
    return said("saved")

def find(state, *, store):
    return said([(one.key, one.score) for one in store.search(("notes",), query="b")])

saver, finder = line(save), line(find)
"""


async def test_the_graphs_share_a_store_with_the_projects_index(lab):
    settings = {
        "graphs": {"saver": "./graph.py:saver", "finder": "./graph.py:finder"},
        "store": {"index": {"embed": "./graph.py:embed", "dims": 2, "fields": ["text"]}},
    }
    write_project(lab.folder, settings, {"graph.py": SHOP + INDEXED})
    await lab.serve()
    await lab.run(user_id="u1")
    assert (
        await lab.run(user_id="u1", context={"graph_id": "finder"})
    ).output == "[('bs', 1.0), ('as', 0.0)]"
