"""Publishing what a graph sends to `get_stream_writer()`, as `custom` events."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import json
import threading
from collections import Counter
from typing import Any

from langgraph.errors import GraphInterrupt
from pydantic_core import to_jsonable_python

from steadycrew.activities.langgraph.recording.step_calls import StepCalls
from steadycrew.activities.langgraph.recording.tasks import Task
from steadycrew.core import limits
from steadycrew.core.base import Json, digest, jsonable, valid_text
from steadycrew.core.errors import SteadycrewError
from steadycrew.store.turn.events import Emission

# The most events in one write to Redis.
_BATCH = 100


class CustomEvents:
    """One step's custom events. They go out in the background, so that writing one never blocks a node.

    A node that runs again writes its values again. So each event is known by its task, its value, and how
    often the task has written that value, and the turn's stream skips those that it already has.
    """

    def __init__(self, calls: StepCalls) -> None:
        self._calls = calls
        self._loop = asyncio.get_running_loop()
        self._flushing: asyncio.Task[None] | None = None
        # Guards the next three, since synchronous nodes write from their threads.
        self._lock = threading.Lock()
        self._times_written: Counter[str] = Counter()
        self._serial = itertools.count()
        self._unconfirmed: dict[int, Emission] = {}

    def write(self, value: Any) -> None:
        """The graph's stream writer."""
        context, task = self._calls.context, Task(self._calls.namespaces)
        # An output guardrail has yet to see what the agent says, and these values may hold the same text.
        if context.assignment.withheld or self._has_caught_a_pause(task):
            return
        data = _as_json(value)
        event_type, fields = _event(task.node, data)
        key = digest(task.path, task.attempt, data)
        emission = context.emission(event_type, self._calls.frame, key, attempt=task.attempt, **fields)
        with self._lock:
            self._times_written[key] += 1
            self._unconfirmed[next(self._serial)] = emission._replace(number=self._times_written[key])
        self._loop.call_soon_threadsafe(self._wake)

    async def flush(self) -> None:
        """Publish all that has been written. Two flushes may overlap, since no event is published twice."""
        while batch := self._oldest():
            await self._calls.context.journal.publish(list(batch.values()))
            with self._lock:
                for serial in batch:
                    self._unconfirmed.pop(serial, None)

    def _oldest(self) -> dict[int, Emission]:
        with self._lock:
            return dict(itertools.islice(self._unconfirmed.items(), _BATCH))

    def _wake(self) -> None:
        if self._flushing is None or self._flushing.done():
            self._flushing = asyncio.create_task(self._flush_quietly())

    async def _flush_quietly(self) -> None:
        with contextlib.suppress(SteadycrewError):  # The next checkpoint meets the same error.
            await self.flush()

    def _has_caught_a_pause(self, task: Task) -> bool:
        """Such code takes a waiting call for a failed one, so what it reports is untrue."""
        try:
            self._calls.check_not_paused(task.path)
        except GraphInterrupt:
            return True
        return False


def _event(node: str, data: Any) -> tuple[str, Json]:
    size = len(json.dumps(data, ensure_ascii=False).encode())
    if size <= limits.EVENT_BYTES:
        return "custom", {"name": node, "data": data}
    text = (
        f'The node "{node}" sent {size:,} bytes to its stream writer, which makes no event of more than'
        f" {limits.EVENT_BYTES // limits.MB} MB. Send it in parts, or send a reference to it."
    )
    return "warning", {"text": text}


def _as_json(value: Any) -> Any:
    """A part that has no JSON form becomes its `repr`, since a report of progress must not fail its node."""
    with contextlib.suppress(ValueError):
        return jsonable(value)
    with contextlib.suppress(ValueError, TypeError):
        return jsonable(to_jsonable_python(value, fallback=repr, bytes_mode="base64"))
    return valid_text(repr(value))
