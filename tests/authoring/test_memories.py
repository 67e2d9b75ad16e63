"""Memories, and the session manager that looks after them."""

import json

import pytest

from steadycrew.errors import NotFoundError, UsageError
from tests.support.docs import example
from tests.support.lab import eventually
from tests.support.provider import call

FILES = {
    "tools.py": example("sessions.md", "memory-tool"),
    "clerk.py": """
        from langchain_core.embeddings import Embeddings
        from steadycrew import tool_context

        async def clerk(state):
            "Makes the calls that the turn's input lists."
            session = tool_context().session
            return [await getattr(session, name)(*args, **named) for name, args, named in state["turn_input"]]

        class Topics(Embeddings):
            def embed_query(self, text):
                return [sum(word in text for word in topic) for topic in (("dog", "pet"), ("tea", "drink"))]

            def embed_documents(self, texts):
                return [self.embed_query(text) for text in texts]
    """,
}
CLERK = "agents: {clerk: {type: custom, handler: clerk:clerk}}\n"


def op(name, *args, **named):
    return [name, args, named]


async def do(lab, *operations, session="s", user="u"):
    return (await lab.run("Hi", input=operations, session_id=session, user_id=user)).data


def keys(memories):
    return [memory["key"] for memory in memories]


async def test_memories_are_searched_in_a_session_or_across_one_users_sessions(lab):
    await lab.serve(CLERK, FILES)
    await do(lab, op("store_memory", "home", "green tea at home", importance=0.9, categories=["taste"]))
    searches = [op("search_memories", "Tea"), op("search_memories", "green tea", all_sessions=True)]
    _, here, anywhere, tastes = await do(
        lab,
        op("store_memory", "work", "black tea"),
        *searches,
        op("list_memories", category="taste"),
        session="b",
    )
    assert (keys(here), keys(anywhere), keys(tastes)) == (["work"], ["home", "work"], ["home"])
    assert await do(lab, *searches, session="c", user="v") == [[], []]
    assert [one.key for one in await lab.client.memories(lab.name, "u", query="black")] == ["work"]


async def test_a_question_with_no_spaces_finds_the_memory_that_shares_a_word(lab):
    await lab.serve(CLERK, FILES)
    stores = [op("store_memory", "drink", "每天早上喝咖啡"), op("store_memory", "home", "住在东京")]
    *_, found = await do(lab, *stores, op("search_memories", "我喜欢什么咖啡"))
    assert keys(found) == ["drink"]
    assert [one.key for one in await lab.client.memories(lab.name, "u", query="东京的天气")] == ["home"]


async def test_an_update_changes_content_and_ignores_identity(lab):
    await lab.serve(CLERK, FILES)
    stored, updated, deleted, recalled = await do(
        lab,
        op("store_memory", "k", "old", metadata={"a": 1}),
        op("update_memory", "k", value="new", key="other", session_id="other", id=7),
        op("delete_memory", "k"),
        op("recall_memory", "k"),
    )
    assert (stored["source_agent"], stored["session_id"]) == ("clerk", "s")
    assert (updated, deleted, recalled) == ({**stored, "value": "new"}, True, None)


async def test_bad_requests_to_memory_say_what_is_wrong(lab):
    await lab.serve(CLERK, FILES)
    for operation, error, words in [
        (op("update_memory", "absent", value=1), NotFoundError, "no memory"),
        (op("update_memory", "k", importanse=1), UsageError, 'Did you mean "importance"'),
        (op("store_memory", "k", 1, importance="high"), UsageError, "importance can't be used"),
        (op("store_memory", "k", 1, ttl_seconds=1e300), UsageError, "ttl_seconds"),
        (op("search_memories", "k", limit=-1), UsageError, "at least 1"),
    ]:
        with pytest.raises(error, match=words):
            await do(lab, op("store_memory", "k", 1), operation)


async def test_a_memory_expires(lab):
    await lab.serve(CLERK, FILES)
    await do(lab, op("store_memory", "brief", "fleeting", ttl_seconds=0.2), op("store_memory", "kept", 2))

    async def only_one_is_left():
        return [one.key for one in await lab.client.memories(lab.name, "u")] == ["kept"]

    await eventually(only_one_is_left)
    assert "fleeting" not in str(await lab.redis_contents(f"*user:{lab.name}*"))


async def test_embeddings_find_by_meaning_even_what_was_stored_before_them(lab):
    await lab.serve(CLERK, FILES)
    await do(lab, op("store_memory", "a", "has a dog"))
    await lab.stop()
    await lab.serve(CLERK + "session: {embeddings: clerk:Topics}", FILES)
    _, pets, drinks = await do(
        lab,
        op("store_memory", "b", "likes tea"),
        op("search_memories", "pet"),
        op("search_memories", "drink"),
    )
    assert (keys(pets), keys(drinks)) == (["a", "b"], ["b", "a"])


async def test_the_session_manager_keeps_memories_that_reach_later_prompts(lab, provider):
    await lab.serve(
        "agents: {m: {type: session_manager, tools: [tools:seat_preference]}}\nsession: {inject_memories: 1}",
        FILES,
    )
    provider.queue(
        call("store_memory", key="seat", value="aisle", importance=0.9),
        call("store_memory", key="meal", value="soup", importance=0.1),
        call("save_summary", summary="Booking a flight"),
        call("complete", content="Noted", slots_update={"trip": "Oslo"}, slots_tier={"trip": "long_term"}),
        call("get_messages", limit=1),
        "Read",
        call("seat_preference"),
        "Found",
    )
    assert (await lab.run(session_id="s", user_id="u")).output == "Noted"
    for tool in provider.requests[0].body["tools"]:
        assert not {"session_id", "user_id"} & set(tool["function"]["parameters"]["properties"])
    await lab.run(session_id="s", user_id="u")
    assert "Booking a flight" in provider.requests[-1].system
    assert json.loads(provider.requests[-1].last)["messages"] == [{"role": "assistant", "content": "Noted"}]
    assert (await lab.run(user_id="u")).slots == {"trip": "Oslo"}
    assert provider.requests[-1].last == "aisle"
    assert "- seat: aisle" in provider.requests[-1].system
    assert "soup" not in provider.requests[-1].system
