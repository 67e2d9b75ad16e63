"""Exceptions that calls gave to a node. One that the node dealt with is raised again when the node reruns.

Were the call made anew, it might succeed, and the node would take another path and repeat its later work.
"""

from __future__ import annotations

import inspect
import json
import sys

from pydantic import ValidationError

from steadycrew.activities.context import StepContext
from steadycrew.activities.langgraph.recording.call_names import Task
from steadycrew.core.base import Json
from steadycrew.core.errors import SteadycrewError
from steadycrew.core.secrets import redact
from steadycrew.core.wire.protocol import Step


def stored(error: Exception) -> Json:
    return {"module": type(error).__module__, "name": type(error).__name__, "text": redact(str(error))}


def rebuilt(raised: Json) -> Exception:
    """Of the same class, where that class is loaded, so that the node's handlers still catch it."""
    kind = getattr(sys.modules.get(raised["module"]), raised["name"], None)
    if not (inspect.isclass(kind) and issubclass(kind, Exception)) or issubclass(kind, ValidationError):
        return RuntimeError(f"{raised['name']}: {raised['text']}")
    try:
        return kind(raised["text"])
    except Exception:
        error: Exception = kind.__new__(kind)
        error.args = (raised["text"],)
        return error


def causes(error: BaseException, *, implicit: bool = False) -> list[BaseException]:
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.append(link)
        link = link.__cause__ or (link.__context__ if implicit else None)
    return chain


class Raised:
    def __init__(self, context: StepContext[Step]) -> None:
        self._context = context
        self._given: list[tuple[str, Exception]] = []
        self._unsettled: dict[tuple[str, int], list[tuple[str, Exception]]] = {}

    def giving(self, call: str, error: Exception) -> Exception:
        self._given.append((call, error))
        return error

    def model_failed(self, task: Task, call: str, error: Exception) -> None:
        """A failed model call has no record. Its failure is kept only if its node goes on."""
        self._unsettled.setdefault((task.path, task.attempt), []).append((call, self.giving(call, error)))

    async def went_on(self, task: Task) -> None:
        for call, error in self._unsettled.pop((task.path, task.attempt), []):
            await self._context.journal.remember(f"raised:{call}", json.dumps(stored(error)))

    async def model_failure(self, call: str) -> Exception | None:
        raised, fatal = await self._context.journal.recall(f"raised:{call}", f"fatal:{call}")
        return self.giving(call, rebuilt(json.loads(raised))) if raised and not fatal else None

    async def ended_step(self, error: BaseException, *, from_provider: bool) -> None:
        """A retry is there to make the call whose exception ended the step once more, and no other."""
        chain = causes(error, implicit=not (from_provider or isinstance(error, SteadycrewError)))
        for call, given in self._given:
            if given in chain:
                await self._context.journal.remember(f"fatal:{call}", "1")

    async def was_fatal(self, call: str) -> bool:
        return bool((await self._context.journal.recall(f"fatal:{call}"))[0])
