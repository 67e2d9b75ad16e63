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

from steadycrew.activities.langgraph.serde import SERDE, dumps, loads
from steadycrew.compat import ERROR, INTERRUPT, delta_channels
from steadycrew.core.secrets import describe
from steadycrew.store.turn.mirror import Mirror

Writes = Sequence[tuple[str, Any]]


def _path(*parts: object) -> str:
    return "".join(f"{quote(str(part), safe='')}/" for part in parts)


def _place(config: RunnableConfig) -> tuple[str, str]:
    return str(config["configurable"]["thread_id"]), config["configurable"].get("checkpoint_ns", "")


def _config(thread: str, namespace: str, checkpoint_id: str) -> RunnableConfig:
    return {"configurable": {"thread_id": thread, "checkpoint_ns": namespace, "checkpoint_id": checkpoint_id}}


class RedisCheckpointer(BaseCheckpointSaver[str]):
    """Keeps checkpoints in one Redis hash, under these fields:

        c/<thread>/<namespace>/<id>/                  a checkpoint
        w/<thread>/<namespace>/<id>/<task>/<index>/   one write of a task

    `blocking` runs a coroutine for LangGraph's synchronous calls. `before_saving` is called before each save,
    and may refuse it. `visited` is filled with the latest checkpoint id of each namespace.
    """

    def __init__(
        self,
        storage: Mirror,
        blocking: Callable[[Coroutine[Any, Any, Any]], Any],
        before_saving: Callable[[str | None, Writes], Awaitable[None]] | None = None,
        visited: dict[str, str] | None = None,
    ) -> None:
        super().__init__(serde=SERDE)
        self._storage = storage
        self._blocking = blocking
        self._before_saving = before_saving
        self._visited = {} if visited is None else visited

    async def load(self, thread: str, *, claim: bool = False) -> None:
        """Read the thread's latest checkpoint, and the names of all its fields, for later reads to use."""
        await self._storage.load(
            [_path("c", thread), _path("w", thread)], _path("c", thread, ""), claim=claim
        )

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
        stored = self._encoded(checkpoint, get_checkpoint_metadata(config, metadata), config)
        await self._storage.put({_path("c", *_place(config), checkpoint["id"]): stored})
        self._visited[_place(config)[1]] = checkpoint["id"]
        return _config(*_place(config), checkpoint["id"])

    def _encoded(
        self, checkpoint: Checkpoint, metadata: CheckpointMetadata, parent: RunnableConfig | None
    ) -> str:
        stored = {"checkpoint": dumps(checkpoint, self.serde), "metadata": dumps(metadata, self.serde)}
        return json.dumps({**stored, "parent": get_checkpoint_id(parent) if parent else None})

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
        if any(channel == ERROR for channel, _ in writes):
            # Drop the task's old interrupt, which may have been answered before the error. If it stayed, the
            # answer would be sent again on a retry, and would go to the task's next interrupt.
            await self._storage.delete([prefix + _path(WRITES_IDX_MAP[INTERRUPT])])
        await self._storage.put(special, unless_set=regular)

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        prefix, wanted = _path("c", *_place(config)), get_checkpoint_id(config)
        field = prefix + _path(wanted) if wanted else await self._storage.last(prefix)
        if field and not wanted:
            self._visited[_place(config)[1]] = _id_of(field)
        return await self._read(field) if field else None

    async def _read(self, field: str) -> CheckpointTuple | None:
        text, *written = await self._storage.get([field, *await self._storage.fields(f"w{field[1:]}")])
        if text is None:
            return None
        stored, (thread, namespace, checkpoint_id) = json.loads(text), map(unquote, field.split("/")[1:4])
        writes = sorted(json.loads(write) for write in written if write)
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
        for field in sorted(await self._storage.fields(_path("c", *scope)), key=_id_of, reverse=True):
            if limit is not None and found >= limit:
                return
            if wanted not in (None, _id_of(field)) or (bound and _id_of(field) >= bound):
                continue
            saved = await self._read(field)
            if saved and all(saved.metadata.get(key) == value for key, value in (filter or {}).items()):
                found += 1
                yield saved

    async def adelete_thread(self, thread_id: str) -> None:
        await self._storage.delete(await self._fields(thread_id))

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        for thread in thread_ids:
            await (
                self._prune(thread, keep_subgraph_runs=True)
                if strategy == "keep_latest"
                else self.adelete_thread(thread)
            )

    async def tidy(self, thread: str) -> None:
        """Between steps: keep the latest state, and nothing of the subgraph runs that led to it."""
        await self.load(thread)  # What goes depends on what Redis has now, even if it has lost a write.
        await self._prune(thread, keep_subgraph_runs=False)

    async def _fields(self, thread: str) -> Sequence[str]:
        storage = self._storage
        return [*await storage.fields(_path("c", thread)), *await storage.fields(_path("w", thread))]

    async def _prune(self, thread: str, *, keep_subgraph_runs: bool) -> None:
        """Only fields that were there at the start can go, so a checkpoint written meanwhile is safe."""
        fields = await self._fields(thread)
        latest = {field.split("/")[2]: field for field in fields if field.startswith("c")}
        kept: set[str] = set()
        for namespace, field in latest.items():
            if keep_subgraph_runs or ":" not in unquote(namespace):
                kept |= await self._needed(field, fields)
        await self._storage.delete([field for field in fields if field not in kept])

    async def _needed(self, latest: str, fields: Sequence[str]) -> set[str]:
        """The fields to keep: the checkpoint, its writes, and what delta channels need of older ones."""
        needed = {latest, *(field for field in fields if field.startswith(f"w{latest[1:]}"))}
        saved = await self._read(latest)
        without_value = delta_channels(saved.metadata) if saved else set()
        while (
            saved
            and saved.parent_config
            and (without_value := without_value - set(saved.checkpoint["channel_values"]))
        ):
            if saved := await self.aget_tuple(saved.parent_config):
                needed |= await self._slimmed(saved, without_value)
        return needed

    async def _slimmed(self, saved: CheckpointTuple, channels: set[str]) -> set[str]:
        """Drop the values of all other channels from a checkpoint. Returns its fields that still matter."""
        field = _path("c", *_place(saved.config), get_checkpoint_id(saved.config))
        values = saved.checkpoint["channel_values"]
        if set(values) - channels:
            slim = saved.checkpoint.copy()
            slim["channel_values"] = {name: value for name, value in values.items() if name in channels}
            await self._storage.put({field: self._encoded(slim, saved.metadata, saved.parent_config)})
        names = await self._storage.fields(f"w{field[1:]}")
        writes = zip(names, await self._storage.get(names), strict=True)
        return {field, *(name for name, write in writes if write and json.loads(write)[3] in channels)}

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
