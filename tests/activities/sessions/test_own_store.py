"""A user's own store: it receives each commit, and gives back what Redis no longer has."""

import pytest

from steadycrew.errors import AccessError, ServerError
from steadycrew.testing import InMemorySessionStore, check_session_store
from tests.support.docs import example
from tests.support.lab import eventually
from tests.support.provider import call

FILES = {
    "sqlite_store.py": example("sessions.md", "store"),
    "own.py": """
        from steadycrew.testing import InMemorySessionStore

        class Flaky(InMemorySessionStore):
            down = ()

            def __getattribute__(self, name):
                if name != "down" and name in self.down:
                    raise ConnectionError("the database is away")
                return super().__getattribute__(name)

        store = Flaky()

        def report() -> str:
            "A long report."
            return "line " * 100_000
    """,
}
AGENTS = "agents: {a: {tools: [set_slot, own:report], system_prompt: 'Slots: {context_slots}'}}\n"
OWNER = {"session_id": "s", "user_id": "stored-user"}


@pytest.fixture
async def store(lab, provider):
    """The store, after a turn that wrote a session slot and a long-term one."""
    crew = await lab.serve(AGENTS + "session: {store: own:store}", FILES)
    await first_turn(lab, provider)
    return crew.code.resolve("own:store")


async def first_turn(lab, provider):
    provider.queue(
        call("set_slot", key="cart", value=2), call("set_slot", key="diet", value="vegan", tier="long_term")
    )
    provider.respond = lambda request: "ok"
    await lab.run("First", **OWNER)


async def lose(lab, *kinds):
    for kind in kinds:
        await lab.redis.delete(*await lab.redis_contents(f"*{kind}:{lab.name}:*"))


def positions(store):
    return [sorted(commits) for commits in store.commits.values()]


async def test_the_manuals_store_keeps_the_contract_and_refills_redis(lab, provider, tmp_path):
    plugin = f"{{use: 'sqlite_store:SqliteStore', with: {{path: '{tmp_path / 'own.db'}'}}}}"
    crew = await lab.serve(AGENTS + f"session: {{store: {plugin}}}", FILES)
    await check_session_store(crew.code.resolve("sqlite_store:SqliteStore")(tmp_path / "contract.db"))
    await first_turn(lab, provider)
    await lose(lab, "session", "user")
    with pytest.raises(AccessError):
        await lab.run("Mine now", session_id="s", user_id="another")
    assert (await lab.run("Second", **OWNER)).slots == {"cart": 2, "diet": "vegan"}
    assert "First" in provider.requests[-1].text
    assert (await lab.client.session(lab.name, "s")).turns == 2


async def test_the_contract_passes_the_in_memory_store_and_catches_one_that_mixes_tenants():
    class Careless(InMemorySessionStore):
        async def load(self, key):
            return await super().load(key.model_copy(update={"tenant_id": None}))

    await check_session_store(sound := InMemorySessionStore())
    assert not sound.commits and not sound.user_slots
    with pytest.raises(AssertionError, match="keep sessions apart"):
        await check_session_store(Careless())


async def test_commits_missed_in_an_outage_arrive_when_it_ends(lab, store):
    store.down = ("save",)
    for _ in range(2):
        assert (await lab.events(await lab.send(**OWNER)))[-1].status == "completed"
    assert positions(store) == [[0]]
    store.down = ()
    await eventually(lambda: positions(store) == [[0, 1, 2]])


async def test_a_turn_that_could_not_load_the_users_slots_does_not_wipe_them(lab, store):
    await lose(lab, "session", "user")
    store.down = ("load_user_slots",)
    turn = await lab.send(**OWNER)
    with pytest.raises(ServerError, match=r"load_user_slots\(\).*the database is away"):
        await turn.result()
    store.down = ()
    assert (await (await lab.client.retry(turn.turn_id)).result()).slots == {"cart": 2, "diet": "vegan"}


async def test_a_store_that_prunes_old_commits_still_gets_new_ones_last(lab, provider, store):
    await lab.run("Second", **OWNER)
    del next(iter(store.commits.values()))[0]
    await lose(lab, "session")
    await lab.run("Third", **OWNER)
    assert positions(store) == [[1, 2]]
    assert "Second" in provider.requests[-1].text


async def test_the_store_gets_a_large_result_whole_and_the_model_still_gets_it_cut(lab, provider, store):
    provider.queue(call("report"))
    await lab.run(**OWNER)
    assert len(next(iter(store.commits.values()))[1].messages[2].text) == 500_000
    await lose(lab, "session")
    await lab.run(**OWNER)
    assert "First" in provider.requests[-1].text
    assert "of 500,000 characters shown" in provider.requests[-1].text


async def test_deleting_a_user_reaches_the_store_even_for_a_session_that_redis_has_dropped(lab, store):
    await lab.run(session_id="theirs", user_id="another")
    await lose(lab, "session")
    await lab.run(session_id="live", user_id="stored-user")
    with pytest.raises(AccessError):
        await lab.run(session_id="theirs", user_id="stored-user")
    await lab.redis.delete(*await lab.redis_contents(f"*session:{lab.name}::theirs*"))
    await lab.client.delete_user("stored-user")
    await lab.run(session_id="theirs", user_id="another")  # A turn passes on the deletes that wait.
    assert [key.session_id for key in store.commits] == ["theirs"]
    assert positions(store) == [[0, 1]]
    assert not store.user_slots
