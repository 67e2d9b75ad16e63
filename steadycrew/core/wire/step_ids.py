"""The ids of steps. They are stored data, as are the names that callers pass to `child` and `beside`."""

from __future__ import annotations

import re
from typing import Any

from pydantic_core import CoreSchema, core_schema


class StepId(str):
    """Names a step, its record in the journal, or a frame of the interpreter that steps belong to.

    An id is a path. `1-supervisor/1.0-billing/2.0` reads: in the visit to `supervisor`, the first pass's
    first call handed work to `billing`, and this is the first call of that agent's second pass.
    """

    __slots__ = ()

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> CoreSchema:
        return core_schema.no_info_after_validator_function(cls, core_schema.str_schema())

    def _plus(self, suffix: str) -> StepId:
        return StepId(self + suffix)

    @classmethod
    def of_decision(cls, decision: str, approval_id: str, *, unmatched: bool) -> StepId:
        return cls(f"{decision}{'?' if unmatched else ':'}{approval_id}")

    # A visit is one run of an agent.

    @classmethod
    def first_visit(cls, agent: str) -> StepId:
        return cls(f"1-{agent}")

    def visit_to(self, agent: str) -> StepId:
        """The visit that this transfer call starts."""
        return self._plus(f"-{agent}")

    def handed_on(self, hops: int, agent: str) -> StepId:
        """The visit that replaces this one when its agent names a `next_agent`, after `hops` others.

        It replaces the last hop in the path, so ids stay short however long agents pass the work around.
        """
        origin = self.rpartition("~")[0] if hops else self
        return StepId(f"{origin}~{hops + 1}-{agent}")

    def stage(self, depth: int, position: int, run: int, name: str) -> StepId:
        """One run of a stage in this pipeline. The numbers make ids sort as the stages were declared."""
        return self._plus(f"{depth}.{position}.{run}-{name}")

    @property
    def body(self) -> StepId:
        """The frame inside this visit or stage. The ids of such frames end in a slash."""
        return self._plus("/")

    @property
    def entry_step(self) -> StepId:
        return self._plus("/0")

    @property
    def exit_step(self) -> StepId:
        return self._plus("/leave")

    def error_step(self, epoch: int) -> StepId:
        return self._plus(f"/error.{epoch}")

    @property
    def visit(self) -> StepId:
        """The visit that this step belongs to."""
        return StepId(self.rpartition("/")[0])

    # Steps and records within a frame.

    def child(self, name: int | str) -> StepId:
        """A step of this frame: a loop's pass, a graph's step or a call in a graph, say."""
        return self._plus(str(name))

    @property
    def number(self) -> int:
        """Which pass of its loop this model step is."""
        return int(self.rpartition("/")[2])

    def call(self, index: int) -> StepId:
        """A call in the reply that this model step recorded."""
        return self._plus(f".{index}")

    def item(self, index: int | str) -> StepId:
        """The frame that works on one item of this map."""
        return self._plus(f"{index}/")

    @property
    def item_value(self) -> StepId:
        """The record that holds the item that this frame works on."""
        return self.child("item")

    def beside(self, name: str) -> StepId:
        """A helper step or record that belongs to this one, such as a stage's `prompt`."""
        return self._plus(f"={name}")

    @property
    def task(self) -> StepId:
        """The record that holds what this transfer call asks of the other agent."""
        return self.beside("task")

    @property
    def made(self) -> StepId:
        """The record that this call was made, and returned a `Wait`. Its own record follows the wait."""
        return self.beside("made")

    @property
    def own_call(self) -> StepId:
        """The call that this record is beside, if it says that the call was made or holds a late result."""
        return StepId(re.sub(r"=(made|late\d+)$", "", self))

    @property
    def own_wait(self) -> StepId:
        """The wait that the custom agent in this frame has returned."""
        return self.child("wait")

    @property
    def is_own_wait(self) -> bool:
        return self == self.visit.body.own_wait

    @property
    def is_from_code(self) -> bool:
        """Whether users' code made this call. Its `visit` is then the graph's, or the outer step."""
        return bool(re.search(r"/(model|tool)-[^/]*$", self))

    @property
    def is_item_or_error_step(self) -> bool:
        return bool(re.search(r"/(item|error\.\d+)$", self))

    @property
    def item_error(self) -> StepId:
        """The record of why the item that this frame works on has failed."""
        return self.child("error")

    @property
    def frames(self) -> list[StepId]:
        """The frames that this step is inside."""
        return [StepId(self[: slash.end()]) for slash in re.finditer("/", self)]

    def unusable_reply(self, attempt: int) -> StepId:
        """The record of a reply to this model call that was paid for and couldn't be used."""
        return self._plus(f"!{attempt}")

    @property
    def after_exception(self) -> StepId:
        """The next try of a call in a graph whose record holds an exception."""
        return self._plus("+")

    @property
    def after_stale_result(self) -> StepId:
        """The next try of a nested call whose recorded result its tool couldn't use."""
        return self._plus("~")

    @property
    def sort_key(self) -> str:
        """Sorts steps as they follow from one another, and parallel ones as they were declared."""
        return re.sub(r"\d+", lambda number: number[0].zfill(6), self)

    @property
    def stamp(self) -> str:
        """`sort_key` as hex, which compares the same in every locale that Lua may run under."""
        return self.sort_key.encode().hex()


NO_STEP = StepId("")
# The record that holds the user's message. Every other record has the id of its step.
INPUT = StepId("input")
SUMMARY = StepId("0-summary")
