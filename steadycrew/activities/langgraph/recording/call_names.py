"""Naming the calls that a node makes, so that a node which runs again finds their records."""

from __future__ import annotations

import json
import re
from collections import Counter
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig, ensure_config

from steadycrew.activities.context import StepContext
from steadycrew.activities.postponing import Waiting
from steadycrew.core.base import digest
from steadycrew.core.errors import AgentError
from steadycrew.core.wire.protocol import Step

# A key of our graph's config. LangGraph drops it for a graph that a node runs on a thread id of its own.
OURS = "__steadycrew"
_UNKNOWN_NODE = "?"
# What may be a timestamp or a random id. Each is looked for in what the ones before it have left.
_STAMPS = (
    re.compile(r"(\d{1,4}[/-]\d\d?[/-]\d{1,4}[T ])?\d\d?:\d\d[\d:.]*"),  # A time, with any date before it.
    re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE),  # A UUID.
    re.compile(r"(?<![\w-])(?=[\w-]*[A-Z])[\w-]{20,}"),  # A token, such as a ULID or base 64.
    re.compile(r"[0-9a-f][0-9a-f-]{5,}(\.\d+)?", re.IGNORECASE),  # Digits or hex, as in a Unix time.
)
_UNKNOWN_ARGUMENTS = "1"  # What the first release kept for each call.
_CLOCK_TICK_SECONDS = 1.1

# The path of the tool call that the running code is part of.
enclosing_tool: ContextVar[str | None] = ContextVar("steadycrew_enclosing_tool", default=None)


@dataclass
class Namespaces:
    """The graph runs of one step. `saved` has the latest checkpoint of each that our checkpointer served."""

    saved: dict[str, str] = field(default_factory=dict)
    unsaved: set[str] = field(default_factory=set)

    def lasting(self, parts: list[str]) -> int:
        """How many parts of a task's namespace come before a graph that has no checkpointer."""
        beneath = False
        for count, part in enumerate(parts):
            outer = "|".join(parts[:count])
            beneath |= outer in self.unsaved
            if beneath and outer not in self.saved and not part.isdigit():
                return count
        return len(parts)


class Task:
    """The run of a node, or of a tool, that a call is made in. Its `path` is the same on every run."""

    def __init__(self, namespaces: Namespaces, config: RunnableConfig | None = None) -> None:
        outer, own = ensure_config(), ensure_config(config)
        settings = outer["configurable"] if "checkpoint_ns" in outer["configurable"] else own["configurable"]
        parts: list[str] = settings.get("checkpoint_ns", "").split("|")
        names = [part.partition(":")[0] for part in parts]
        # A graph that we don't checkpoint gives its tasks new ids on every run, so those are left out.
        if OURS in settings:
            lasting = namespaces.lasting(parts)
            self.path = "|".join([*parts[:lasting], *names[lasting:]])
        else:
            self.path = "|".join([enclosing_tool.get() or f"{_UNKNOWN_NODE}{namespaces.saved['']}", *names])
        self.node = next((name for name in reversed(names) if not name.isdigit()), "")
        info = getattr(settings.get("__pregel_runtime"), "execution_info", None)
        self.attempt: int = getattr(info, "node_attempt", 1)
        self.quiet = "nostream" in own["tags"]

    def is_within(self, path: str) -> bool:
        return f"{self.path}|".startswith(f"{path}|")

    def may_be_within(self, path: str) -> bool:
        return self.is_within(path) or self.path.startswith(_UNKNOWN_NODE)

    def may_belong_to(self, task_id: str) -> bool:
        return f":{task_id}" in self.path or self.path.startswith(_UNKNOWN_NODE)


class _Stamped(NamedTuple):
    """Digests of a call's arguments: of each part that looks like a time or a random id, and of the rest."""

    rest: str
    stamps: list[str]


class CallNames:
    """A call is known by its task, its subject, its arguments, and how often the task has made it already.

    Arguments may hold the time or a random id, and so differ on a second run. A call with unknown arguments
    therefore takes the name of the call that had its position, unless that one ran beside others, or has
    turned up on this run already. A `strict` call, which is gated or priced, must also prove to be that one.
    """

    def __init__(self, context: StepContext[Step], frame: str) -> None:
        self._context = context
        self._frame = frame
        self._counts: Counter[tuple[Any, ...]] = Counter()
        self._open: Counter[tuple[Any, ...]] = Counter()
        self._used: set[tuple[int, str]] = set()

    async def name(
        self, task: Task, subject: str, arguments: Any, *, exact: bool, strict: bool = False
    ) -> str:
        """With `exact`, the arguments are known to be the same on every run."""
        series, content = (task.path, task.attempt, subject), digest(arguments)
        self._counts[*series, content] += 1
        label, repeat = subject.partition(":")[0], self._counts[*series, content]
        name = f"{self._frame}{label}-{digest(task.path, subject, content, repeat)}"
        if exact or not self._context.can_wait:
            return name
        if (task.attempt, name) in self._used:
            raise AgentError(
                f'Node "{task.node}" ran again and made its calls to {subject} in another order, so they'
                " can't be matched with their records. Make the calls in a fixed order."
            )
        self._used.add((task.attempt, name))
        return await self._by_position(task, subject, name, _stamped(arguments), strict)

    async def _by_position(self, task: Task, subject: str, name: str, stamped: _Stamped, strict: bool) -> str:
        journal, series = self._context.journal, (task.path, task.attempt, subject)
        self._counts[series] += 1
        number, overlaps = self._counts[series], self._open[series]
        position = f"position:{digest(self._frame, task.path, subject, number)}"
        self._open[series] += 1
        try:
            known, holder = await journal.recall(name, position)
        finally:
            self._open[series] -= 1
        if known:
            return name
        alone = not overlaps and self._counts[series] == number
        free = holder and alone and (task.attempt, holder) not in self._used
        if holder and free and (not strict or await self._is_restamped(holder, name, stamped)):
            self._used.add((task.attempt, holder))
            await self._warn(task, subject, holder)
            return holder
        await journal.remember(name, json.dumps(stamped))
        if alone:
            await journal.remember(position, name)
        return name

    async def _is_restamped(self, holder: str, name: str, stamped: _Stamped) -> bool:
        """Whether the call is the earlier one, with only new times or random ids in its arguments.

        An order's number can look like either. So the node is run once more: what a clock or a random source
        gives changes again, and a value that the node really means holds still.
        """
        journal, key = self._context.journal, f"variant:{holder}"
        written, variant = await journal.recall(holder, key)
        if written == _UNKNOWN_ARGUMENTS:
            earlier, stamped = _Stamped("", [holder]), _Stamped("", [name])
        else:
            earlier = _Stamped(*json.loads(written or '["", []]'))
        if earlier.rest != stamped.rest:
            return False
        # The stamps of the node's last run, and the places of those that are known to change on every run.
        last, changing = json.loads(variant or json.dumps([earlier.stamps, []]))
        undecided = False
        for place, (first, before, now) in enumerate(zip(earlier.stamps, last, stamped.stamps, strict=True)):
            if now == first or place in changing:
                continue
            if now == before:
                return False
            if before == first:
                undecided = True
            else:
                changing.append(place)
        await journal.remember(key, json.dumps([stamped.stamps, changing]))
        if undecided:
            raise Waiting(_CLOCK_TICK_SECONDS)
        return True

    async def _warn(self, task: Task, subject: str, holder: str) -> None:
        kind, _, tool = subject.partition(":")
        if kind == "tool":
            text = (
                f'Node "{task.node}" ran again and called {tool} with other arguments. It was taken for the'
                " call that the node had made at that point before."
            )
            await self._context.journal.publish([self._context.emission("warning", holder, text=text)])


def _stamped(arguments: Any) -> _Stamped:
    text, stamps = json.dumps(arguments, sort_keys=True, default=repr), []
    for pattern in _STAMPS:
        stamps += [digest(found[0]) for found in pattern.finditer(text)]
        text = pattern.sub("\0", text)
    return _Stamped(digest(text), stamps)
