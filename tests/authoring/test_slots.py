"""Slots: tiers, owners, budgets, and writes that race."""

import asyncio

import pytest

from steadycrew.errors import LimitError, UsageError
from tests.support.docs import example
from tests.support.lab import eventually
from tests.support.provider import call, calls, say

CODE = """
import asyncio
from ledger import is_open, note
from steadycrew import AgentResponse, tool_context

async def keeper(state):
    "Does as the turn's input says, and replies with the slots that it began with."
    slots, orders = tool_context().slots, state["turn_input"] or {}
    seen = dict(state["context_slots"].items())
    for key in orders.get("read", []):
        state["context_slots"][key]
    for key in orders.get("delete", []):
        del slots[key]
    for key, value, options in orders.get("set", []):
        slots.set(key, value, **options)
    note("written")
    while "gate" in orders and not is_open(orders["gate"]):
        await asyncio.sleep(0.02)
    return seen

async def write(value: str, gate: str = "") -> str:
    "Write the slot."
    while gate and not is_open(gate):
        await asyncio.sleep(0.02)
    tool_context().slots["winner"] = value
    return "ok"

def first(state):
    return AgentResponse("first", "1", slots_update={"winner": "first"})

async def slow_first(state):
    await write("first", "go")
    return "1"

def second(state):
    return AgentResponse("second", "2", slots_update={"winner": "second"})
"""
FILES = {"slot_code.py": CODE, "plugins.py": example("sessions.md", "plugins")}
KEEPER = "agents: {keeper: {type: custom, handler: slot_code:keeper}}\n"
LASTING, SCRATCH = {"tier": "long_term"}, {"tier": "turn"}


def keep(lab, *writes, session="s", user="u", tenant=None, **orders):
    sets = [[*write, {}][:3] for write in writes]
    return lab.run("Hi", input={"set": sets, **orders}, session_id=session, user_id=user, tenant_id=tenant)


async def test_each_tier_lasts_as_long_as_it_says_across_a_restart(lab):
    await lab.serve(KEEPER, FILES)
    turn = await keep(lab, ("t", 1, SCRATCH), ("s", 2), ("l", 3, LASTING))
    assert turn.slots == {"t": 1, "s": 2, "l": 3}
    await lab.stop()
    await lab.serve()
    assert (await keep(lab)).data == {"s": 2, "l": 3}
    assert (await keep(lab, session="other", delete=["l"])).data == {"l": 3}
    assert (await keep(lab)).data == {"s": 2}


async def test_long_term_slots_reach_no_other_user_or_tenant_and_no_stranger(lab):
    await lab.serve(KEEPER, FILES)
    await keep(lab, ("mine", 1, LASTING))
    await keep(lab, ("nobodys", 1, LASTING), session="anonymous", user=None)
    others = await asyncio.gather(
        keep(lab, session="a", user="v"),
        keep(lab, session="b", tenant="t"),
        keep(lab, session="c", user=None),
    )
    assert [turn.data for turn in others] == [{}, {}, {}]
    assert (await keep(lab, session="anonymous", user=None)).data == {"nobodys": 1}


async def test_two_sessions_of_one_user_at_once_both_keep_their_long_term_slots(lab):
    await lab.serve(KEEPER, FILES)
    await keep(lab, ("city", "Oslo", LASTING), ("old", 1, LASTING))
    slow = asyncio.create_task(keep(lab, ("a", 1, LASTING), session="a", gate="go", read=["city", "old"]))
    await eventually(lambda: len(lab.ledger()) == 2)
    await keep(lab, ("b", 2, LASTING), ("city", "Rome"), session="b", delete=["old"])
    lab.open_gate("go")
    await slow
    assert (await keep(lab, session="c")).data == {"a": 1, "b": 2, "city": "Rome"}


async def test_with_sessions_off_only_long_term_slots_pass_between_turns(lab):
    await lab.serve(KEEPER + "session: {enabled: false}", FILES)
    await keep(lab, ("s", 2), ("l", 3, LASTING))
    assert (await keep(lab)).data == {"l": 3}
    assert (await lab.client.session(lab.name, "s")).messages == []


@pytest.mark.parametrize(
    ("strategy", "gone"), [("lru", "b"), ("fifo", "a"), ("priority", "c"), ("plugins:LargestFirst", "d")]
)
async def test_a_full_tier_evicts_by_the_strategy_and_the_users_counter(lab, strategy, gone):
    context = "tiered_slots: {session: {max_tokens: 5}}, token_counter: plugins:Words"
    await lab.serve(KEEPER + f"context: {{{context}, eviction_strategy: '{strategy}'}}", FILES)
    word = "long" * 50
    await keep(lab, ("a", word), ("b", word), ("c", word, {"priority": -1}), ("d", "two words"))
    await keep(lab, ("e", word), read=["a"])
    assert set((await lab.client.session(lab.name, "s")).slots) == set("abcde") - {gone}


async def test_demotion_keeps_what_overflows_the_turn_and_nothing_else(lab):
    await lab.serve(
        KEEPER + "context: {eviction_strategy: demotion, tiered_slots: {turn: {max_tokens: 2}}}", FILES
    )
    await keep(lab, *[(key, "four", SCRATCH) for key in "abc"])
    assert (await keep(lab)).data == {"a": "four"}
    assert (await keep(lab, session="other")).data == {}


async def test_a_slot_that_cannot_be_kept_is_refused_by_name_and_evicts_nothing(lab):
    await lab.serve(KEEPER + example("sessions.md", "budgets"), FILES)
    await keep(lab, ("small", 1))
    with pytest.raises(LimitError, match=r'"big" has 2,001 tokens.*tiered_slots.session.max_tokens'):
        await keep(lab, ("big", "word " * 2001))
    with pytest.raises(UsageError, match="Choose from: turn, session, long_term"):
        await keep(lab, ("x", 1, {"tier": "forever"}))
    with pytest.raises(UsageError, match="whole number"):
        await keep(lab, ("x", 1, {"priority": "high"}))
    assert (await keep(lab)).data == {"small": 1}


async def test_a_tool_writes_slots_that_prompts_read_and_private_ones_stay_private(lab, provider):
    await lab.serve(
        """
        agents:
          boss: {type: supervisor, system_prompt: 'Boss sees: {context_slots}'}
          clerk: {tools: [tools:set_city], system_prompt: 'In {slots.city}, move {slots.moves}. {"a": {b}}'}
        """,
        {"tools.py": example("sessions.md", "slot-tools")},
    )
    provider.queue(
        call("transfer_to_clerk", task="t"), call("set_city", city="{session_id}"), "ok", call("finish")
    )
    assert (await lab.run()).slots == {"city": "{session_id}", "clerk:moves": 1}
    assert provider.requests[1].system == 'In , move . {"a": {b}}'
    assert provider.requests[2].system == 'In {session_id}, move 1. {"a": {b}}'
    assert "- city: {session_id}" in provider.requests[3].system
    assert "moves" not in provider.requests[3].system


async def finished(turn, event_type):
    async for event in turn.events():
        if event.type == event_type:
            return


async def test_of_parallel_calls_the_last_declared_wins_though_it_finishes_first(lab, provider):
    await lab.serve("agents: {a: {tools: [slot_code:write]}}", FILES)
    provider.queue(
        calls(("write", {"value": "first", "gate": "go"}), ("write", {"value": "second"})), say("ok")
    )
    turn = await lab.send()
    await finished(turn, "tool_result")
    lab.open_gate("go")
    assert (await turn.result()).slots == {"winner": "second"}


async def test_of_parallel_branches_the_last_declared_wins_though_it_finishes_first(lab):
    await lab.serve(
        """
        agents:
          z: {type: custom, handler: slot_code:slow_first}
          a: {type: custom, handler: slot_code:second}
        teams: {both: {mode: parallel, members: [z, a]}}
        """,
        FILES,
    )
    turn = await lab.send()

    async def second_has_written():
        return (await turn.state()).slots

    await eventually(second_has_written)
    lab.open_gate("go")
    assert (await turn.result()).slots == {"winner": "second"}


async def test_in_a_pipeline_the_later_step_wins_however_the_steps_are_listed(lab):
    await lab.serve(
        """
        agents: {z: {type: custom, handler: slot_code:first}, a: {type: custom, handler: slot_code:second}}
        graph: {steps: [{id: a}, {id: z}], edges: [{from: z, to: a}]}
        """,
        FILES,
    )
    assert (await lab.run()).slots == {"winner": "second"}
