"""The graph's store searches by meaning, as LangGraph's own does."""

import json
import textwrap

from langgraph.store.memory import InMemoryStore

from tests.support.graphs import crew
from tests.support.provider import call, say

LETTERS = """
    import json
    from langchain_core.embeddings import Embeddings

    class Letters(Embeddings):
        def __init__(self, letters="aeiou"):
            self.letters = letters

        def embed_documents(self, texts):
            note("embedded", texts=texts)
            return [self.embed_query(text) for text in texts]

        def embed_query(self, text):
            return [float(text.count(letter)) + 0.5 for letter in self.letters]

    def fill(store):
        store.put(("food", "fruit"), "z", {"text": "banana papaya", "kind": "sweet"})
        store.put(("food", "fruit"), "y", {"text": "banana papaya", "kind": "sweet"})
        store.put(("food",), "eggs", {"text": "three green eggs", "kind": "plain"}, index=["text"])
        store.put(("food",), "hidden", {"text": "aaaa", "kind": "sweet"}, index=False)
        store.put(("food",), "parts", {"parts": [{"t": "ooo"}, {"t": "uuu"}]}, index=["parts[*].t"])
        store.put(("food",), "changed", {"text": "iii"})
        store.put(("food",), "changed", {"text": "eee"})
        store.put(("tools",), "gone", {"text": "aaa"})
        store.put(("tools",), "saw", {"text": "a saw"})
        store.delete(("tools",), "gone")

    def search(store):
        searches = [
            store.search(("food",), query="aaa"),
            store.search(("food",), query="ee", limit=2, offset=1),
            store.search(("food",), query="uu", filter={"kind": "sweet"}),
            store.search(("food", "fruit"), query="a"),
            store.search((), query="oo", limit=3),
            store.search(("nothing",), query="a"),
            store.search(("food",)),
        ]
        found = [[(one.namespace, one.key, one.value, one.score) for one in some] for some in searches]
        return json.dumps([found, store.list_namespaces()])
"""
GRAPH = """
    def work(state, *, store):
        if state["messages"][-1].text == "fill":
            fill(store)
        return said(search(store))

    graph = line(work)
"""


def on_plain_langgraph(letters):
    code = {"note": lambda *_, **__: None}
    exec(textwrap.dedent(LETTERS), code)
    store = InMemoryStore(index=letters and {"embed": code["Letters"](letters), "dims": len(letters)})
    code["fill"](store)
    return json.loads(code["search"](store))


async def serve(lab, letters):
    await lab.stop()
    yaml = (
        f"session: {{embeddings: {{use: 'desk:Letters', with: {{letters: {letters}}}}}}}" if letters else ""
    )
    await lab.serve(*crew(LETTERS + GRAPH, yaml))


async def results(lab, message):
    return json.loads((await lab.run(message, user_id="u1")).output)


async def test_results_and_scores_are_langgraphs_and_no_item_is_embedded_twice(lab):
    await serve(lab, "aeiou")
    assert await results(lab, "fill") == on_plain_langgraph("aeiou")
    embedded = lab.ledger("embedded")
    assert await results(lab, "search") == on_plain_langgraph("aeiou")
    assert lab.ledger("embedded") == embedded
    await lab.client.delete_user("u1")
    assert not await lab.redis_contents(f"*{lab.name}*u1*")


async def test_items_are_found_after_embeddings_are_added_or_changed(lab):
    await serve(lab, None)
    assert await results(lab, "fill") == on_plain_langgraph(None)
    for letters in ("aeiou", "tnsrg"):
        await serve(lab, letters)
        assert await results(lab, "search") == on_plain_langgraph(letters)


async def test_an_llm_agents_tool_searches_in_the_same_way(lab, provider):
    _, files = crew(f"""{LETTERS}
    def find(runtime: ToolRuntime) -> str:
        "Search."
        fill(runtime.store)
        return search(runtime.store)
    """)
    await lab.serve("agents: {a: {tools: ['desk:find']}}\nsession: {embeddings: 'desk:Letters'}", files)
    provider.queue(call("find"), say("Found"))
    await lab.run()
    assert json.loads(provider.requests[-1].last) == on_plain_langgraph("aeiou")
