"""How many requests a turn makes to Redis, and that what saves requests changes nothing else."""

import secrets
from functools import partial

from benchmarks.job import InstantModel, request
from benchmarks.redis_requests import MOST_REQUESTS, requests_of
from steadycrew.activities import attempts
from steadycrew.core.requests import input_record, ticket_for
from steadycrew.core.wire import facts
from steadycrew.core.wire.protocol import Request
from steadycrew.core.wire.records import ValueRecord
from steadycrew.core.wire.step_ids import INPUT, StepId
from steadycrew.core.wire.stored import Marks, Pin
from steadycrew.store.turn.journal import Entry, call_fields, fact_field, record_field
from steadycrew.store.turn.leases import Lease
from steadycrew.store.turn.read_ahead import ReadAhead, Wanted
from tests.client.lists.reading import store_of
from tests.support import graphs
from tests.support.provider import call, calls, say

JOB = """
agents:
  supervisor: {type: supervisor, system_prompt: Route}
  worker: {system_prompt: Work, tools: [benchmarks.job:fetch], return_direct: true}
"""
COUNTING = {
    "counting.py": '''
    from steadycrew import tool_context

    async def count():
        """Count."""
        slots = tool_context().slots
        slots.set("count", slots.get("count", 0) + 1)
        return slots.get("count")

    async def greet():
        """Greet."""
        return "Hello"
    '''
}
STEP = StepId("1-a/1")


async def test_a_turn_of_four_steps_makes_few_requests(lab):
    await lab.serve(JOB, model=InstantModel())

    async def fewest(**options):
        """A turn makes more if it has scripts to load, or lasts long enough to renew a lease."""
        return min([await requests_of(partial(lab.run, request(), **options)) for _ in range(4)])

    assert 20 < await fewest() < MOST_REQUESTS
    await lab.run(request(), session_id="s")
    # Each of the three model calls reads the session.
    assert await fewest(session_id="s") < MOST_REQUESTS + 3


async def test_a_model_is_sent_the_same_whether_or_not_its_lease_reads_ahead(lab, provider, monkeypatch):
    await lab.serve("agents: {a: {tools: [counting:count, counting:greet]}}", COUNTING)

    async def sent():
        provider.reset()
        provider.queue(call("count"), calls(("greet", {}), ("count", {})), say("Done"))
        turn = await lab.run("Too long to be read ahead. " * 3000)
        assert turn.slots == {"count": 2}
        kept = await lab.client.request(turn.turn_id, "last")
        return [one.text for one in kept.messages], [one.last for one in provider.requests]

    with_reading_ahead = await sent()
    monkeypatch.setattr(attempts, "first_reads", lambda _: Wanted())
    assert await sent() == with_reading_ahead


async def test_a_graph_does_the_same_whether_or_not_its_leases_read_ahead(lab, provider, monkeypatch):
    source = "from counting import count\ngraph = lambda model: tool_loop(model, [count, look])"
    yaml, files = graphs.crew(source)
    await lab.serve(yaml, files | COUNTING)

    async def done():
        provider.reset()
        provider.queue(call("count"), call("look", order=1), call("count"), say("Done"))
        turn = await lab.run("Count")
        assert turn.slots == {"count": 2}
        kept = await lab.client.request(turn.turn_id, "last")
        kinds = [step.kind for step in turn.steps]
        return [one.text for one in kept.messages], [one.last for one in provider.requests], kinds

    with_reading_ahead = await done()
    monkeypatch.setattr(ReadAhead, "fill", lambda *_: None)
    assert await done() == with_reading_ahead


async def leased(lab, wanted):
    """The journal of an attempt that has read ahead, and that of a parallel one."""
    store, message = store_of(lab), Request(message="Hi")
    turn = store.turn(f"turn-{secrets.token_hex(6)}")
    await turn.create(ticket_for(turn.id, lab.name, message), input_record(message))
    await turn.claim("run", "version", "default")
    await turn.admit(Pin(), [])
    ours, other = Lease(turn.id, STEP), Lease(turn.id, "other")
    await ours.take(store.connection, [], wanted=wanted)
    await other.take(store.connection, [])
    return turn.step_journal(ours), turn.step_journal(other)


async def test_a_second_look_sees_a_record_that_came_after_the_lease(lab):
    ours, other = await leased(lab, Wanted(call_fields(STEP)))
    record = await other.record(STEP, Entry(ValueRecord(at=1)))
    assert await ours.look_up(STEP) == (None, Marks())
    assert await ours.look_up(STEP) == (record, Marks())


async def test_an_attempt_reads_what_it_has_written_since_the_lease(lab):
    fact = facts.stale_result(STEP)
    ours, _ = await leased(lab, Wanted([fact_field(fact)]))
    await ours.set_flag(fact)
    assert await ours.is_set(fact)


async def test_a_reader_that_changes_a_record_changes_only_its_own(lab):
    ours, _ = await leased(lab, Wanted([record_field(INPUT)]))
    (await ours.get(INPUT)).message.response_metadata["changed"] = True
    assert (await ours.get(INPUT)).message.response_metadata == {}
