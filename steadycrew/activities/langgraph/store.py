"""The `store` that a graph's nodes are given. It is the user's own, or with no user the session's.

Each item is one field of a hash. The vectors of its texts are in a second field, so that only a search by
meaning has to read them. They are a cache: a search computes any that it finds missing.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote

from langgraph.store.base import (
    BaseStore,
    GetOp,
    IndexConfig,
    Item,
    Op,
    PutOp,
    Result,
    SearchItem,
    SearchOp,
    get_text_at_path,
)
from langgraph.store.memory import InMemoryStore

from steadycrew.activities.context import StepContext
from steadycrew.activities.langgraph.serde import dumps, loads
from steadycrew.core.base import Json, digest
from steadycrew.core.wire.steps import Step
from steadycrew.crew.code.store_index import SearchIndex
from steadycrew.store.turn.ordered import OrderedHash

# Before an item's field, this names the field of its vectors. Quoting keeps it out of namespaces.
_VECTORS = "!"
# The key under which LangGraph's store is shown the ids of an item's vectors.
_VECTOR_IDS = "steadycrew_vector_ids"

# Vectors, each under an id that stands for its text and for the model that embedded it.
Vectors = dict[str, list[float]]


def _prefix(namespace: tuple[str, ...]) -> str:
    return "".join(f"{quote(part, safe='')}/" for part in namespace)


class RedisItems(BaseStore):
    def __init__(
        self,
        storage: Callable[[], OrderedHash],
        blocking: Callable[[Coroutine[Any, Any, Any]], Any],
        index: SearchIndex | None = None,
    ) -> None:
        self._storage = storage
        self._blocking = blocking
        self._index = index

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
                return Item(**_public(old)) if old else None
            await self._put(field, op, old)
            return None
        if isinstance(op, SearchOp):
            return await self._search(op)
        names: Result = _ask_langgraph(op, list((await self._items(())).values()))
        return names

    async def _put(self, field: str, op: PutOp, old: Json | None) -> None:
        if op.value is None:
            await self._storage().delete([field, _VECTORS + field])
            return
        now = datetime.now(UTC)
        times = {"created_at": old["created_at"] if old else now, "updated_at": now}
        item = {"namespace": list(op.namespace), "key": op.key, "value": op.value, **times}
        if op.index is not None:
            item["index"] = op.index
        written = {field: dumps(item)}
        if self._index:
            written[_VECTORS + field] = dumps(await _embed(self._index, _texts(self._index, item)))
        await self._storage().put(written)

    async def _items(self, namespace: tuple[str, ...]) -> dict[str, Json]:
        """The items under a namespace, by field. The oldest comes first, as in LangGraph's own store."""
        storage = self._storage()
        fields = [
            field for field in await storage.fields(_prefix(namespace)) if not field.startswith(_VECTORS)
        ]
        stored = zip(fields, await storage.get(fields), strict=True)
        items = [(field, loads(text)) for field, text in stored if text]
        return dict(sorted(items, key=lambda pair: pair[1]["created_at"]))

    async def _search(self, op: SearchOp) -> list[SearchItem]:
        items = await self._items(op.namespace_prefix)
        if self._index and op.query and items:
            found = await self._search_by_meaning(self._index, op, items)
        else:
            found = _ask_langgraph(op, list(items.values()))
        by_name = {(tuple(item["namespace"]), item["key"]): item for item in items.values()}
        return [SearchItem(**_public(by_name[one.namespace, one.key]), score=one.score) for one in found]

    async def _search_by_meaning(self, index: SearchIndex, op: SearchOp, items: dict[str, Json]) -> Any:
        query = await index.embeddings.aembed_query(str(op.query))
        texts = {field: _texts(index, item) for field, item in items.items()}
        vectors = await self._vectors(index, texts, len(query)) | {str(op.query): query}
        # LangGraph's store "embeds" each id, and the query, by looking it up.
        lookup = IndexConfig(embed=lambda ids: [vectors[one] for one in ids], fields=[f"{_VECTOR_IDS}[*]"])
        shown = [
            {**item, "value": {**item["value"], _VECTOR_IDS: list(texts[field])}}
            for field, item in items.items()
        ]
        return await asyncio.to_thread(_ask_langgraph, op, shown, lookup)

    async def _vectors(self, index: SearchIndex, texts: dict[str, dict[str, str]], size: int) -> Vectors:
        """The vectors of the items' texts. An item that is older than the embeddings gets its own now."""
        stored = await self._storage().get([_VECTORS + field for field in texts])
        kept: list[Vectors] = await asyncio.to_thread(lambda: [loads(text) for text in stored if text])
        vectors = {name: vector for some in kept for name, vector in some.items() if len(vector) == size}
        lacking = {field: own for field, own in texts.items() if own.keys() - vectors.keys()}
        vectors |= await _embed(index, {name: own[name] for own in lacking.values() for name in own})
        await self._storage().put(
            {_VECTORS + field: dumps({name: vectors[name] for name in own}) for field, own in lacking.items()}
        )
        return vectors


def _texts(index: SearchIndex, item: Json) -> dict[str, str]:
    """The texts by which an item is found, each under the id of its vector."""
    paths = item.get("index", index.fields) or []
    texts = [text for path in paths for text in get_text_at_path(item["value"], path)]
    return {digest(index.model_id, text): text for text in texts}


async def _embed(index: SearchIndex, texts: dict[str, str]) -> Vectors:
    made = await index.embeddings.aembed_documents(list(texts.values())) if texts else []
    return {name: [float(number) for number in vector] for name, vector in zip(texts, made, strict=True)}


def _ask_langgraph(op: Op, items: list[Json], index: IndexConfig | None = None) -> Any:
    """LangGraph's own store knows what its filters and namespace patterns mean, and how it ranks."""
    memory = InMemoryStore(index=index)
    for item in items:  # One at a time, since it refuses a batch in which two items have the same text.
        memory.batch([PutOp(tuple(item["namespace"]), item["key"], item["value"])])
    return memory.batch([op])[0]


def _public(item: Json) -> Json:
    fields = {name: item[name] for name in ("key", "value", "created_at", "updated_at")}
    return {**fields, "namespace": tuple(item["namespace"])}


def store_for(context: StepContext[Step]) -> RedisItems:
    return RedisItems(
        lambda: context.store.session(context.ticket.long_term_owner).items,
        context.runtime.loops.run_blocking,
        context.crew.search_index,
    )
