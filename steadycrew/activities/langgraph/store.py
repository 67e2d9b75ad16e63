"""The `store` that a graph's nodes are given. It is the user's own, or with no user the session's."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Iterable
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote

from langgraph.store.base import BaseStore, GetOp, Item, Op, PutOp, Result, SearchItem, SearchOp
from langgraph.store.memory import InMemoryStore

from steadycrew.activities.langgraph.serde import dumps, loads
from steadycrew.store.turn.ordered import OrderedHash


def _prefix(namespace: tuple[str, ...]) -> str:
    return "".join(f"{quote(part, safe='')}/" for part in namespace)


class RedisItems(BaseStore):
    def __init__(
        self, storage: Callable[[], OrderedHash], blocking: Callable[[Coroutine[Any, Any, Any]], Any]
    ) -> None:
        self._storage = storage
        self._blocking = blocking

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        return list(self._blocking(self.abatch(ops)))

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        return [await self._run(op) for op in ops]

    async def _run(self, op: Op) -> Result:
        if isinstance(op, GetOp | PutOp):
            field = f"{_prefix(op.namespace)} {op.key}"
            (stored,) = await self._storage().get([field])
            old = loads(stored) if stored else None
            if isinstance(op, GetOp):
                return _item(Item, old) if old else None
            await self._put(field, op, old)
            return None
        stored_items = await self._storage().items(
            _prefix(op.namespace_prefix) if isinstance(op, SearchOp) else ""
        )
        items = {(tuple(item["namespace"]), item["key"]): item for item in map(loads, stored_items.values())}
        # LangGraph's own store knows what its filters and namespace patterns mean.
        memory = InMemoryStore()
        memory.batch([PutOp(namespace, key, item["value"]) for (namespace, key), item in items.items()])
        found: Any = memory.batch([op])[0]
        return (
            [_item(SearchItem, items[one.namespace, one.key]) for one in found]
            if isinstance(op, SearchOp)
            else found
        )

    async def _put(self, field: str, op: PutOp, old: dict[str, Any] | None) -> None:
        if op.value is None:
            await self._storage().delete([field])
            return
        now = datetime.now(UTC)
        times = {"created_at": old["created_at"] if old else now, "updated_at": now}
        await self._storage().put(
            {field: dumps({"namespace": list(op.namespace), "key": op.key, "value": op.value, **times})}
        )


def _item(kind: Any, fields: dict[str, Any]) -> Any:
    return kind(**{**fields, "namespace": tuple(fields["namespace"])})
