"""Delivering an outside event. It is stored first, so it needs neither a worker nor a turn that waits yet."""

from __future__ import annotations

import json
from typing import Any

from steadycrew.client.connections import Connections
from steadycrew.core import limits
from steadycrew.core.base import jsonable
from steadycrew.core.errors import LimitError, TurnConflictError, UsageError
from steadycrew.core.requests import check_id
from steadycrew.core.wire.waits import Delivery
from steadycrew.store.crew.deliveries import EventKey
from steadycrew.turns.deliveries import pass_on


async def deliver(
    connections: Connections, crew: str, key: str, value: Any, tenant_id: str | None
) -> Delivery:
    check_id("key", "" if key is None else key)
    check_id("tenant id", tenant_id)
    value, store, event = _checked(value), connections.store, EventKey(tenant_id, key)
    info = await connections.crew(crew)
    retention = (await store.crews.plan(info.name, info.version)).limits.retention_seconds
    kept, is_first = await store.deliveries(info.name).add(event, value, retention)
    # Even after a conflict, in case the sender of the first value was cut off before it had passed that on.
    waiting, late = await pass_on(store, connections.workflows, info.name, event, kept.value)
    if not _is_same(kept.value, value):
        raise TurnConflictError(
            f'"{key}" was delivered before with another value, and that one stands.'
            " Give each event its own key."
        )
    return Delivery(key=key, repeated=not is_first, turns=sorted(waiting), too_late_for=sorted(late))


def _checked(value: Any) -> Any:
    try:
        json.dumps(value, allow_nan=False, default=str, skipkeys=True)  # `jsonable` would turn NaN into null.
        value = jsonable(value)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"A delivered value must be JSON: {error}. Nothing was delivered.") from None
    size = len(json.dumps(value, ensure_ascii=False).encode())
    if size > limits.DELIVERY_BYTES:
        raise LimitError(
            f"The value is {size // 1024:,} kB, and the limit is {limits.DELIVERY_BYTES // 1024} kB."
            " Nothing was delivered. Put the content where a tool can read it, and deliver its name."
        )
    return value


def _is_same(one: Any, other: Any) -> bool:
    """Equal as JSON: the order of keys doesn't count and 1 is 1.0, but true is not 1."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_is_same(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_is_same, one, other))
    return bool(one == other) and isinstance(one, bool) == isinstance(other, bool)
