"""Exceptions that calls gave to a node. One that the node dealt with is raised again when the node reruns.

If the call were made anew it might succeed. The node would then take another path, and repeat later work.
"""

from __future__ import annotations

import inspect
import sys

from pydantic import ValidationError

from steadycrew.activities.context import StepContext
from steadycrew.activities.langgraph.recording.tasks import Task
from steadycrew.core.errors import SteadycrewError
from steadycrew.core.secrets import redact
from steadycrew.core.wire import facts
from steadycrew.core.wire.records import StoredException
from steadycrew.core.wire.step_ids import StepId
from steadycrew.core.wire.steps import Step
from steadycrew.moved_modules import MOVED


def stored(error: Exception, attempt: int = 0) -> StoredException:
    kind = type(error)
    # A `KeyError` adds quotes to its text, and would add them again once it is rebuilt.
    text = error.args[0] if kind is KeyError and len(error.args) == 1 else error
    return StoredException(
        module=kind.__module__, name=kind.__name__, text=redact(str(text)), attempt=attempt
    )


def rebuilt(raised: StoredException) -> Exception:
    """An exception of the same class, if that class is loaded, so that the node's handlers still catch it."""
    kind = getattr(sys.modules.get(MOVED.get(raised.module, raised.module)), raised.name, None)
    if not (inspect.isclass(kind) and issubclass(kind, Exception)) or issubclass(kind, ValidationError):
        return RuntimeError(f"{raised.name}: {raised.text}")
    try:
        return kind(raised.text)
    except Exception:  # Its constructor wants other arguments.
        error: Exception = kind.__new__(kind)
        error.args = (raised.text,)
        return error


def causes(error: BaseException, *, implicit: bool = False) -> list[BaseException]:
    """`error` and what it was raised from. With `implicit`, also what was being handled at the time."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.append(link)
        link = link.__cause__ or (link.__context__ if implicit else None)
    return chain


class CallExceptions:
    """The exceptions that calls have raised into one step's nodes."""

    def __init__(self, context: StepContext[Step]) -> None:
        self._context = context
        self._given: list[tuple[StepId, Exception]] = []
        self._refusals: list[tuple[str, Exception]] = []
        # Failed model calls whose node has made no call since, by the task's path and try.
        self._not_yet_kept: dict[tuple[str, int], list[tuple[StepId, Exception]]] = {}

    def given(self, call: StepId, error: Exception) -> Exception:
        """Note that `error` is about to be raised from `call`, and return it."""
        self._given.append((call, error))
        return error

    def refused(self, tool: str, error: Exception) -> Exception:
        """Note that `error` stands for a call to which the policy or a person said no, and return it."""
        self._refusals.append((tool, error))
        return error

    def refusal_behind(self, error: BaseException) -> str | None:
        """The agent's reply, if `error` is such a refusal. A node that doesn't catch one has no fault."""
        chain = causes(error)
        return next(
            (f"The work was stopped before {tool}. {one}" for tool, one in self._refusals if one in chain),
            None,
        )

    def model_failed(self, task: Task, call: StepId, error: Exception) -> None:
        """A failed model call has no record. Its exception is kept only if its node makes another call."""
        self._not_yet_kept.setdefault((task.path, task.attempt), []).append((call, self.given(call, error)))

    async def node_went_on(self, task: Task) -> None:
        for call, error in self._not_yet_kept.pop((task.path, task.attempt), []):
            await self._context.journal.remember(facts.model_exception(call), stored(error))

    async def raise_kept_failure(self, call: StepId) -> None:
        """If this model call failed on an earlier run, and its node went on, fail in the same way again."""
        journal = self._context.journal
        kept, ended_step = await journal.recall_both(facts.model_exception(call), facts.ended_the_step(call))
        if kept and not ended_step and not await journal.find([call]):
            raise self.given(call, rebuilt(kept))

    async def step_ended_by(self, error: BaseException, *, from_provider: bool) -> None:
        """Mark the calls whose exceptions led to `error`. A retry makes those anew, and no others."""
        chain = causes(error, implicit=not (from_provider or isinstance(error, SteadycrewError)))
        for call, given in self._given:
            if given in chain:
                await self._context.journal.set_flag(facts.ended_the_step(call))

    async def ended_the_step(self, call: StepId) -> bool:
        return await self._context.journal.is_set(facts.ended_the_step(call))
