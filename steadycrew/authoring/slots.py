"""The slots, as one step sees and changes them."""

from __future__ import annotations

import copy
import time
from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from contextvars import ContextVar
from typing import Any

from steadycrew.authoring.plugins import TokenCounter
from steadycrew.core import limits
from steadycrew.core.base import as_text, changed, jsonable
from steadycrew.core.errors import LimitError, UsageError
from steadycrew.core.eviction import TIERS
from steadycrew.core.settings.sections import SlotSettings
from steadycrew.core.wire.data import Slot
from steadycrew.core.wire.step_ids import StepId
from steadycrew.core.wire.stored import SlotWrite

# The tool calls that the running code is inside, outermost first. A fork repeats each call's writes.
running_calls: ContextVar[tuple[StepId, ...]] = ContextVar("steadycrew_running_calls", default=())


class Slots(MutableMapping[str, Any]):
    """The shared slots and the agent's own. Changes are saved with the step's result, or not at all."""

    def __init__(
        self, slots: Sequence[Slot], agent: str, settings: SlotSettings, counter: TokenCounter
    ) -> None:
        self._agent = agent
        self._settings = settings
        self._counter = counter
        # These three are keyed by `Slot.name`, which tells a private slot from a shared one of the same key.
        self._slots = {slot.name: slot for slot in slots if slot.agent in (None, agent)}
        self._writes: dict[str, SlotWrite] = {}
        self._read_at: dict[str, float] = {}

    def _take_changes(self) -> tuple[list[SlotWrite], dict[str, float]]:
        """Return the writes, and the time at which each slot was read, and start both afresh.

        The worker calls this to save them with a step's result. The underscore keeps it from users.
        """
        changes = list(self._writes.values()), self._read_at
        self._writes = {}
        self._read_at = {}
        return changes

    def _repeat(self, writes: Iterable[SlotWrite], call: StepId) -> None:
        """Make the writes that a recorded call made."""
        for write in writes:
            self._writes[write.slot.name] = changed(write, calls=(*running_calls.get(), call))
            self._slots.pop(write.slot.name, None)
            if not write.deleted and write.slot.agent in (None, self._agent):
                self._slots[write.slot.name] = write.slot

    def _has_writes(self) -> bool:
        return bool(self._writes)

    def _find(self, key: str) -> Slot | None:
        """The agent's private slot with this key, or else the shared one."""
        return self._slots.get(f"{self._agent}:{key}") or self._slots.get(f":{key}")

    def __getitem__(self, key: str) -> Any:
        slot = self._find(key)
        if slot is None:
            raise KeyError(key)
        self._read_at[slot.name] = time.time()
        return copy.deepcopy(slot.value)

    def __setitem__(self, key: str, value: Any) -> None:
        self.set(key, value)

    def __delitem__(self, key: str) -> None:
        slot = self._find(key)
        if slot is None:
            raise KeyError(key)
        del self._slots[slot.name]
        gone = slot.model_copy(update={"value": None, "updated_at": time.time()})
        self._writes[slot.name] = SlotWrite(slot=gone, deleted=True, calls=running_calls.get())

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(slot.key for slot in self._slots.values()))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(self.snapshot())

    def snapshot(self) -> dict[str, Any]:
        """All values. Unlike reading them one by one, this doesn't count as a use when slots are evicted."""
        return {key: copy.deepcopy(slot.value) for key in self if (slot := self._find(key))}

    def set(
        self,
        key: str,
        value: Any,
        *,
        tier: str | None = None,
        priority: int | None = None,
        private: bool | None = None,
    ) -> None:
        """Write a slot. What isn't given stays as it was; a new slot is shared, in the session tier."""
        if not isinstance(key, str) or not key or len(key) > limits.ID_CHARS:
            raise UsageError(
                f"A slot's key must be text of 1 to {limits.ID_CHARS} characters; got {key!r:.80}."
            )
        tier = None if tier is None else str(getattr(tier, "value", tier))
        if tier not in (None, *TIERS):
            raise UsageError(f'Slot "{key}" has the tier {tier!r:.40}. Choose from: {", ".join(TIERS)}.')
        if not isinstance(priority, int | None):
            raise UsageError(f'Slot "{key}" has the priority {priority!r:.40}. Give a whole number.')
        try:
            value = jsonable(value)
        except ValueError as error:
            raise UsageError(f'Slot "{key}" can\'t be stored: {error}. Use JSON values.') from None
        now = time.time()
        fresh = Slot(key=jsonable(key), agent=self._agent if private else None, created_at=now)
        existing = self._find(key) if private is None else self._slots.get(fresh.name)
        old = existing or fresh
        changes = {
            "value": value,
            "tier": tier or old.tier,
            "priority": old.priority if priority is None else priority,
            "tokens": self._counter.count(as_text(value)),
            "updated_at": now,
            "used_at": now,
        }
        slot = old.model_copy(update=changes)
        self._check_size(slot)
        self._slots[slot.name] = slot
        self._writes[slot.name] = SlotWrite(slot=slot, calls=running_calls.get())

    def _check_size(self, slot: Slot) -> None:
        """Refuse a slot that could never fit its budgets. It would be evicted without a word."""
        if len(as_text(slot.value).encode()) > limits.SLOT_BYTES:
            raise LimitError(
                f'Slot "{slot.key}" is over {limits.SLOT_BYTES // limits.MB} MB. Store a reference.'
            )
        pool = "agent_slots" if slot.agent else "shared_slots"
        tiers: Sequence[str] = [slot.tier]
        if self._settings.eviction_strategy == "demotion":
            # A slot that is too large for its own tier moves on, so the later tiers' budgets count too.
            tiers = TIERS[TIERS.index(slot.tier) :]
        budgets = {
            pool: getattr(self._settings, pool).max_tokens,
            f"tiered_slots.{slot.tier}": max(
                getattr(self._settings.tiered_slots, tier).max_tokens for tier in tiers
            ),
        }
        for setting, budget in budgets.items():
            if slot.tokens > budget:
                raise LimitError(
                    f'Slot "{slot.key}" has {slot.tokens:,} tokens, and its whole budget is {budget:,}.'
                    f" Store less, or raise context.{setting}.max_tokens."
                )
