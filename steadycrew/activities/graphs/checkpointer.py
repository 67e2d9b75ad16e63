"""A LangGraph checkpointer on plain Redis."""

from __future__ import annotations

import json
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Sequence
from typing import Any
from urllib.parse import quote, unquote

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    get_checkpoint_id,
    get_checkpoint_metadata,
)

from steadycrew.activities.graphs.serde import SERDE, dumps, loads
from steadycrew.core.secrets import describe
from steadycrew.store.ordered import OrderedHash

INTERRUPT, RESUME, ERROR = "__interrupt__", "__resume__", "__error__"
Writes = Sequence[tuple[str, Any]]


def _path(*parts: object) -> str:
    return "".join(f"{quote(str(part), safe='')}/" for part in parts)


def _place(config: RunnableConfig) -> tuple[str, str]:
    return str(config["configurable"]["thread_id"]), config["configurable"].get("checkpoint_ns", "")


def _config(thread: str, namespace: str, checkpoint_id: str) -> RunnableConfig:
    return {"configurable": {"thread_id": thread, "checkpoint_ns": namespace, "checkpoint_id": checkpoint_id}}


class RedisCheckpointer(BaseCheckpointSaver[str]):
    """Fields are `c/thread/namespace/id/` for a checkpoint, and `w/thread/namespace/id/task/index/` for a write.

    `blocking` runs a coroutine for synchronous callers. `before_saving` sees each task's writes first, and
    is called with no task before each checkpoint.
    """

    def __init__(
        self,
        storage: Callable[[], OrderedHash],
        blocking: Callable[[Coroutine[Any, Any, Any]], Any],
        before_saving: Callable[[str | None, Writes], Awaitable[None]] | None = None,
    ) -> None:
        super().__init__(serde=SERDE)
        self._storage = storage
        self._blocking = blocking
        self._before_saving = before_saving

    def get_next_version(self, current: str | None, channel: None) -> str:
        number = int(str(current).partition(".")[0]) if current else 0
        return f"{number + 1:032}.{secrets.token_hex(6)}"

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        if self._before_saving:
            await self._before_saving(None, ())
        stored = {
            "checkpoint": dumps(checkpoint, self.serde),
            "metadata": dumps(get_checkpoint_metadata(config, metadata), self.serde),
            "parent": get_checkpoint_id(config),
        }
        await self._storage().put({_path("c", *_place(config), checkpoint["id"]): json.dumps(stored)})
        return _config(*_place(config), checkpoint["id"])

    async def aput_writes(
        self, config: RunnableConfig, writes: Writes, task_id: str, task_path: str = ""
    ) -> None:
        if self._before_saving:
            await self._before_saving(task_id, writes)
        prefix = _path("w", *_place(config), get_checkpoint_id(config), task_id)
        special: dict[str, str] = {}
        regular: dict[str, str] = {}
        for position, (channel, value) in enumerate(writes):
            index = WRITES_IDX_MAP.get(channel, position)
            kept = describe(value) if channel == ERROR and isinstance(value, BaseException) else value
            entry = json.dumps([task_path, task_id, index, channel, dumps(kept, self.serde)])
            (special if index < 0 else regular)[prefix + _path(index)] = entry
        channels = {channel for channel, _ in writes}
        if {RESUME, ERROR} <= channels:
            # The interrupt has had its answer. Sent again, that answer would go to the node's next interrupt.
            await self._storage().delete([prefix + _path(WRITES_IDX_MAP[INTERRUPT])])
        await self._storage().put(special, unless_set=regular)

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        prefix, wanted = _path("c", *_place(config)), get_checkpoint_id(config)
        field = prefix + _path(wanted) if wanted else await self._storage().last(prefix)
        return await self._read(field) if field else None

    async def _read(self, field: str) -> CheckpointTuple | None:
        (text,) = await self._storage().get([field])
        if text is None:
            return None
        stored, (thread, namespace, checkpoint_id) = json.loads(text), map(unquote, field.split("/")[1:4])
        writes = sorted(
            json.loads(write) for write in (await self._storage().items(f"w{field[1:]}")).values()
        )
        return CheckpointTuple(
            config=_config(thread, namespace, checkpoint_id),
            checkpoint=loads(stored["checkpoint"], self.serde),
            metadata=loads(stored["metadata"], self.serde),
            parent_config=_config(thread, namespace, stored["parent"]) if stored["parent"] else None,
            pending_writes=[
                (task, channel, loads(value, self.serde)) for _, task, _, channel, value in writes
            ],
        )

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        given = config["configurable"] if config else {}
        scope = [given[key] for key in ("thread_id", "checkpoint_ns") if given.get(key) is not None]
        wanted, bound, found = given.get("checkpoint_id"), get_checkpoint_id(before) if before else None, 0
        for field in sorted(await self._storage().fields(_path("c", *scope)), key=_id_of, reverse=True):
            if limit is not None and found >= limit:
                return
            if wanted not in (None, _id_of(field)) or (bound and _id_of(field) >= bound):
                continue
            saved = await self._read(field)
            if saved and all(saved.metadata.get(key) == value for key, value in (filter or {}).items()):
                found += 1
                yield saved

    async def adelete_thread(self, thread_id: str) -> None:
        await self._keep_only(thread_id, set())

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        for thread in thread_ids:
            await self._keep_only(thread, await self._needed(thread) if strategy == "keep_latest" else set())

    async def tidy(self, thread: str) -> None:
        """Between steps: keep the latest state, and nothing of the subgraph runs that led to it."""
        needed = await self._needed(thread)
        await self._keep_only(thread, {field for field in needed if ":" not in unquote(field.split("/")[2])})

    async def _needed(self, thread: str) -> set[str]:
        """Each namespace's latest checkpoint, and the ancestors that its delta channels are rebuilt from."""
        latest = {field.split("/")[2]: field for field in await self._storage().fields(_path("c", thread))}
        needed = set()
        for field in latest.values():
            saved = await self._read(field)
            unseeded = set(saved.metadata.get("counters_since_delta_snapshot", ())) if saved else set()
            while saved:
                needed.add(_path("c", *_place(saved.config), get_checkpoint_id(saved.config)))
                unseeded -= set(saved.checkpoint["channel_values"])
                saved = (
                    await self.aget_tuple(saved.parent_config) if unseeded and saved.parent_config else None
                )
        return needed

    async def _keep_only(self, thread: str, kept: set[str]) -> None:
        storage = self._storage()
        fields = [*await storage.fields(_path("c", thread)), *await storage.fields(_path("w", thread))]
        await storage.delete(
            [field for field in fields if "/".join(["c", *field.split("/")[1:4], ""]) not in kept]
        )

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        saved: CheckpointTuple | None = self._blocking(self.aget_tuple(config))
        return saved

    def list(self, config: RunnableConfig | None, **options: Any) -> Iterator[CheckpointTuple]:
        async def collect() -> Sequence[CheckpointTuple]:
            return [saved async for saved in self.alist(config, **options)]

        yield from self._blocking(collect())

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        saved: RunnableConfig = self._blocking(self.aput(config, checkpoint, metadata, new_versions))
        return saved

    def put_writes(self, config: RunnableConfig, writes: Writes, task_id: str, task_path: str = "") -> None:
        self._blocking(self.aput_writes(config, writes, task_id, task_path))

    def delete_thread(self, thread_id: str) -> None:
        self._blocking(self.adelete_thread(thread_id))


def _id_of(field: str) -> str:
    return unquote(field.split("/")[3])
