"""The activities of the steps that are running, and whether each is a local or a regular one.

A regular activity waits in Temporal's queue, shows in the UI while it runs, and costs two round trips. A
local one does none of that. So most steps get a *quick start*: they begin as a local activity, and if they
take longer than half a second, a regular one takes them over.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from temporalio import workflow

from steadycrew.core.base import Json
from steadycrew.core.wire.activities import CALL_MODEL, CALL_TOOL
from steadycrew.core.wire.plan import Outline
from steadycrew.core.wire.results import Unfinished
from steadycrew.core.wire.step_ids import StepId
from steadycrew.core.wire.steps import Step
from steadycrew.workflows import scheduling
from steadycrew.workflows.interpreter.frames import Call

# With `execution.local_steps`, these are local activities to their end.
_LOCAL_STEPS = (CALL_MODEL.name, CALL_TOOL.name)
# While only local activities run, no signal arrives and the UI shows nothing new. A regular one ends that.
_QUICK_STARTS_IN_A_ROW = 8
# A turn that has more steps than this at once spreads them over the workers.
_QUICK_STARTS_AT_ONCE = 4

# A chore is a step that is always local. A local call is one by `execution.local_steps`.
_Way = Literal["chore", "local call", "quick start", "regular"]


@dataclass
class _Running:
    call: Call
    argument: Json
    way: _Way
    handle: workflow.ActivityHandle[Any]
    is_cancelled: bool = False


class Steps:
    def __init__(self, outline: Outline) -> None:
        self._outline = outline
        self._running: dict[StepId, _Running] = {}
        self._returned: list[StepId] = []
        self._in_a_row = 0
        # A real model nearly always outlasts a quick start, which is then only a detour.
        self._has_slow_model = outline.has_slow_model

    def __len__(self) -> int:
        return len(self._running)

    @property
    def has_news(self) -> bool:
        return bool(self._returned)

    def start(self, call: Call, argument: Json) -> None:
        if call.elsewhere:
            self._start_regular(call, argument)
        elif self._outline.local_steps and call.activity in _LOCAL_STEPS:
            self._start_local(call, argument, "local call")
        elif call.local:
            self._start_local(call, argument, "chore")
        elif self._suits_quick_start(call):
            self._in_a_row += 1
            self._start_local(call, argument, "quick start")
        else:
            self._start_regular(call, argument)

    def _suits_quick_start(self, call: Call) -> bool:
        is_slow = self._has_slow_model and call.activity == CALL_MODEL.name
        is_crowded = self._in_a_row >= _QUICK_STARTS_IN_A_ROW or len(self) >= _QUICK_STARTS_AT_ONCE
        return self._outline.quick_starts and not (is_slow or is_crowded)

    def _start_local(self, call: Call, argument: Json, way: _Way) -> None:
        sent = argument | {"is_quick_start": True} if way == "quick start" else argument
        self._watch(_Running(call, argument, way, scheduling.start_local(call.activity, sent, call.summary)))

    def _start_regular(self, call: Call, argument: Json) -> None:
        self._in_a_row = 0
        handle = scheduling.start_regular(
            call.activity,
            argument,
            call.summary,
            rare_heartbeats=self._outline.quick_starts,
            is_under_way="follows" in argument,
        )
        self._watch(_Running(call, argument, "regular", handle))

    def _watch(self, running: _Running) -> None:
        self._running[running.call.id] = running
        running.handle.add_done_callback(lambda _: self._returned.append(running.call.id))

    def ended(self) -> Iterator[tuple[StepId, workflow.ActivityHandle[Any] | None]]:
        """Each step that has ended, with its activity. That is None if the step was cancelled."""
        while self._returned:
            running = self._running.pop(self._returned.pop(0))
            handle = running.handle
            if handle.cancelled():
                yield running.call.id, None
            elif running.way != "quick start" or handle.exception() or "goes_on" not in handle.result():
                yield running.call.id, handle
            elif running.is_cancelled:
                yield running.call.id, None
            else:
                self._take_over(running, Unfinished.model_validate(handle.result()))

    def _take_over(self, quick: _Running, unfinished: Unfinished) -> None:
        argument = dict(quick.argument)
        if unfinished.attempt:
            self._has_slow_model |= quick.call.activity == CALL_MODEL.name
            argument["follows"] = unfinished.attempt
        if unfinished.receipt:
            argument["receipts"] = [*argument.get("receipts", ()), unfinished.receipt]
        self._start_regular(quick.call, argument)

    def cancel(self, step: StepId) -> None:
        running = self._running[step]
        running.is_cancelled = True
        match running.way:
            case "quick start":  # Its activity ends by itself, and soon.
                self._announce_cancel(running)
            case "local call":  # It can't tell a cancel from an eviction of the workflow, so tell it first.
                self._announce_cancel(running).add_done_callback(lambda _: running.handle.cancel())
            case _:
                if running.way == "regular" and self._outline.quick_starts:
                    self._announce_cancel(running)
                # A handle that is cancelled before it has first run never tells Temporal, so let it run.
                asyncio.get_running_loop().call_soon(running.handle.cancel)

    def _announce_cancel(self, running: _Running) -> workflow.ActivityHandle[Any]:
        epoch = running.argument.get("epoch", 0)
        step = Step(turn=workflow.info().workflow_id, id=running.call.id, epoch=epoch)
        return scheduling.start_local("announce_cancel", step.wire(), "stop a step")
