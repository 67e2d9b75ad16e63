"""What holds of eviction for any slots and any budgets."""

from hypothesis import given, settings
from hypothesis import strategies as st

from steadycrew import EvictionStrategy, Slot
from steadycrew.core.eviction import BUILT_IN, TIERS, fit
from steadycrew.core.settings.sections import SlotSettings

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
ROOMY = 10**6

times = st.integers(0, 20).map(float)
slot_lists = st.lists(
    st.builds(
        Slot,
        key=st.sampled_from("abcdefgh"),
        tier=st.sampled_from(TIERS),
        priority=st.integers(-2, 2),
        agent=st.sampled_from([None, None, "x", "y"]),
        tokens=st.integers(0, 30),
        created_at=times,
        used_at=times,
    ),
    max_size=14,
    unique_by=lambda slot: slot.name,
)


def budgets(strategy, turn=ROOMY, session=ROOMY, long_term=ROOMY, shared=ROOMY, agent=ROOMY):
    tiers = {"turn": turn, "session": session, "long_term": long_term}
    return SlotSettings(
        eviction_strategy=strategy,
        tiered_slots={tier: {"max_tokens": most} for tier, most in tiers.items()},
        shared_slots={"max_tokens": shared},
        agent_slots={"max_tokens": agent},
    )


any_budgets = st.builds(budgets, st.sampled_from(sorted(BUILT_IN)), *[st.integers(1, 80)] * 5)


class Silent(EvictionStrategy):
    def order(self, slots):
        return []


class Broken(EvictionStrategy):
    def order(self, slots):
        raise RuntimeError("no order")


class Inventive(EvictionStrategy):
    def order(self, slots):
        return [Slot(key="unknown", tokens=ROOMY), *slots[:1], *slots[:1]]


def total(slots, **wanted):
    return sum(slot.tokens for slot in slots if wanted.items() <= dict(slot).items())


@seeded
@given(slot_lists, any_budgets, st.sampled_from([None, Silent(), Broken(), Inventive()]))
def test_every_budget_holds_whatever_the_strategy_does(slots, limits, strategy):
    kept = fit(slots, limits, strategy)
    for tier in TIERS:
        assert total(kept, tier=tier) <= getattr(limits.tiered_slots, tier).max_tokens
    assert total(kept, agent=None) <= limits.shared_slots.max_tokens
    assert max(total(kept, agent="x"), total(kept, agent="y")) <= limits.agent_slots.max_tokens
    assert {slot.name for slot in kept} <= {slot.name for slot in slots}


@seeded
@given(slot_lists, any_budgets)
def test_the_outcome_is_stable_and_does_not_depend_on_the_order_given(slots, limits):
    kept = fit(slots, limits)
    assert fit(reversed(slots), limits) == kept
    assert fit(kept, limits) == kept


@seeded
@given(slot_lists, st.integers(1, 80), st.sampled_from(["lru", "fifo", "priority"]))
def test_slots_go_in_the_strategys_order_and_only_until_the_rest_fit(slots, budget, strategy):
    slots = [slot.model_copy(update={"tier": "session"}) for slot in slots]
    field = {"lru": "used_at", "fifo": "created_at", "priority": "priority"}[strategy]
    kept = fit(slots, budgets(strategy, session=budget))
    gone = [slot for slot in slots if slot not in kept and slot.tokens <= budget]
    assert all(slot.tokens for slot in gone)
    assert all(getattr(a, field) <= getattr(b, field) for a in gone for b in kept if b.tokens)
    assert not gone or total(kept) + max(slot.tokens for slot in gone) > budget


@seeded
@given(slot_lists, st.integers(1, 80))
def test_demotion_moves_only_the_overflow_and_only_one_tier_on(slots, budget):
    kept = {slot.name: slot for slot in fit(slots, budgets("demotion", turn=budget))}
    moved = [slot for slot in slots if kept[slot.name].tier != slot.tier]
    assert all((slot.tier, kept[slot.name].tier) == ("turn", "session") for slot in moved)
    assert bool(moved) == (total(slots, tier="turn") > budget)
    assert not moved or total(kept.values(), tier="turn") + max(slot.tokens for slot in moved) > budget
