"""Fitting slots into their token budgets."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence

import structlog

from steadycrew.core.secrets import describe
from steadycrew.core.settings.sections import SlotSettings
from steadycrew.core.wire.data import Slot, Tier
from steadycrew.core.wire.plan import Plan
from steadycrew.core.wire.stored import SlotWrite

log = structlog.get_logger("steadycrew")

TIERS: tuple[Tier, ...] = ("turn", "session", "long_term")


class EvictionStrategy(ABC):
    """Your own choice of which slots are evicted first when a budget is exceeded."""

    @abstractmethod
    def order(self, slots: Sequence[Slot]) -> Iterable[Slot]:
        """Return `slots` in the order to evict them. Eviction stops as soon as the rest fit."""


class _ByKey(EvictionStrategy):
    def __init__(self, key: Callable[[Slot], tuple[float, ...]]) -> None:
        self._key = key

    def order(self, slots: Sequence[Slot]) -> Iterable[Slot]:
        return sorted(slots, key=lambda slot: (*self._key(slot), slot.name))


BUILT_IN: dict[str, EvictionStrategy] = {
    "lru": _ByKey(lambda slot: (slot.used_at,)),
    "fifo": _ByKey(lambda slot: (slot.created_at,)),
    "priority": _ByKey(lambda slot: (slot.priority, slot.used_at)),
    "demotion": _ByKey(lambda slot: (slot.used_at,)),
}


def live_slots(
    writes: Sequence[SlotWrite], plan: Plan, strategy: EvictionStrategy | None = None
) -> list[Slot]:
    """The slots that a turn has now: what it has inherited and written, within their budgets."""
    return fit([write.slot for write in writes if not write.deleted], plan.slots, strategy)


def fit(
    slots: Iterable[Slot], settings: SlotSettings, strategy: EvictionStrategy | None = None
) -> list[Slot]:
    """Evict slots until every budget is met, and return those that stay.

    Each tier's budget is met first, and then the budgets of the shared slots and of each agent's own.
    """
    chosen = strategy or BUILT_IN.get(settings.eviction.use, BUILT_IN["lru"])
    kept = {slot.name: slot for slot in slots}
    for tier, next_tier in zip(TIERS, [*TIERS[1:], None], strict=True):
        budget = getattr(settings.tiered_slots, tier).max_tokens
        for slot in _excess([slot for slot in kept.values() if slot.tier == tier], budget, chosen):
            if settings.eviction_strategy == "demotion" and next_tier:
                kept[slot.name] = slot.model_copy(update={"tier": next_tier})
            else:
                del kept[slot.name]
    for agent in {slot.agent for slot in kept.values()}:
        budget = (settings.agent_slots if agent else settings.shared_slots).max_tokens
        for slot in _excess([slot for slot in kept.values() if slot.agent == agent], budget, chosen):
            del kept[slot.name]
    return sorted(kept.values(), key=lambda slot: (slot.created_at, slot.name))


def _excess(slots: list[Slot], budget: int, strategy: EvictionStrategy) -> list[Slot]:
    """The slots that must go for the rest to fit in `budget`."""
    over = sum(slot.tokens for slot in slots) - budget
    if over <= 0:
        return []
    left = {slot.name: slot for slot in slots if slot.tokens}
    # A slot that is over the budget by itself goes first. Otherwise others would be evicted in vain.
    names = [slot.name for slot in slots if slot.tokens > budget]
    # A user's strategy may list too few slots, so the least recently used ones follow its choices.
    names += [*_order(strategy, slots), *_order(BUILT_IN["lru"], slots)]
    going = []
    for name in names:
        if over > 0 and name in left:
            going.append(left.pop(name))
            over -= going[-1].tokens
    return going


def _order(strategy: EvictionStrategy, slots: list[Slot]) -> list[str]:
    try:
        return [slot.name for slot in strategy.order(list(slots))]
    except Exception as error:
        # Slots are also evicted when a turn is committed. Raising there would lose a finished turn.
        log.warning("your eviction strategy raised, so lru is used", error=describe(error))
        return []
