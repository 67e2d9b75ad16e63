"""Naming the calls that a node makes, so that a node which runs again finds their records."""

from __future__ import annotations

from collections import Counter
from typing import Any

from langchain_core.runnables import RunnableConfig, ensure_config

from steadycrew.activities.context import StepContext
from steadycrew.core.base import digest
from steadycrew.core.errors import AgentError
from steadycrew.core.protocol import GraphStep


class Task:
    """The node run that a call is made in. Its `path` holds LangGraph's task ids, which are the same each time."""

    def __init__(self, config: RunnableConfig | None = None) -> None:
        outer, own = ensure_config(), ensure_config(config)
        settings = outer["configurable"] if "checkpoint_ns" in outer["configurable"] else own["configurable"]
        self.path: str = settings.get("checkpoint_ns", "")
        self.node: str = self.path.rpartition("|")[2].partition(":")[0]
        info = getattr(settings.get("__pregel_runtime"), "execution_info", None)
        self.attempt: int = getattr(info, "node_attempt", 1)
        self.quiet = "nostream" in own["tags"]


class CallNames:
    """A call is known by its task, its subject, its arguments, and how often the task has made it already.

    Arguments may hold the time or a random id, and so differ on a second run. A call with unknown arguments
    therefore takes the name of the call that had its position, unless that one ran beside others.
    """

    def __init__(self, context: StepContext[GraphStep]) -> None:
        self._context = context
        self._counts: Counter[tuple[Any, ...]] = Counter()
        self._lent: set[str] = set()
        self._open: Counter[tuple[Any, ...]] = Counter()

    async def name(self, task: Task, subject: str, arguments: Any, *, exact: bool) -> str:
        """With `exact`, the arguments include an id from a model's reply, which is the same on every run."""
        series, content = (task.path, task.attempt, subject), digest(arguments)
        self._counts[series] += 1
        self._counts[*series, content] += 1
        label = subject.partition(":")[0]
        name = f"{self._context.step.frame}{label}-{digest(task.path, subject, content, self._counts[*series, content])}"
        if exact:
            return name
        position = f"position:{digest(task.path, subject, self._counts[series])}"
        number, overlaps = self._counts[series], self._open[series]
        self._open[series] += 1
        try:
            known, holder = await self._context.journal.recall(name, position)
        finally:
            self._open[series] -= 1
        alone = not overlaps and self._counts[series] == number
        if name in self._lent:
            raise AgentError(
                f'Node "{task.node}" ran again and made its calls to {subject} in another order, so they can\'t be matched'
                " with their records. Make the calls in a fixed order."
            )
        if not known and holder and alone:
            self._lent.add(holder)
            return holder
        if not known:
            await self._context.journal.remember(name, "1")
            if alone:
                await self._context.journal.remember(position, name)
        return name
