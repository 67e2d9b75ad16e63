"""Waits for outside events, sleeps and questions, as they are stored."""

from __future__ import annotations

from typing import Any, Literal

from steadycrew.core.base import Frozen
from steadycrew.core.wire.data import OpenWait
from steadycrew.core.wire.step_ids import StepId


class StoredWait(Frozen):
    """The `Wait` that users' code returned, with its deadline fixed."""

    key: str | None = None
    note: str = ""
    began_at: float
    expires_at: float
    # Set if it waits for the turn's user to answer, and not for an event.
    question: str | None = None
    choices: list[str] = []
    # Goes before the result, to tell the model of an approver's edit.
    preface: str = ""


class PostedWait(Frozen):
    """A wait that the workflow holds. It shows in `Turn.waits` until it has a `WaitEnd`."""

    id: str
    wait: OpenWait
    step: StepId
    agent: str | None = None


class WaitEnd(Frozen):
    """How a wait ended. A sleep that is over has expired."""

    how: Literal["deliver", "expire", "withdraw"]
    value: Any = None


class Delivery(Frozen):
    """What `Client.deliver` did. `turns` are those that were waiting for the key."""

    key: str
    # The key had this same value already.
    repeated: bool = False
    turns: list[str] = []
    # Those whose wait for the key had run out, or been cancelled.
    too_late_for: list[str] = []
