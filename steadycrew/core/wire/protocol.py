"""A turn's workflow from outside (its input and signals), and the activities that open and commit it."""

from __future__ import annotations

import json
from typing import Annotated, Any, Literal

from steadycrew.core import limits
from steadycrew.core.base import Content, Frozen, Json, digest, jsonable, stored_as
from steadycrew.core.wire.data import ErrorInfo, Event, Turn
from steadycrew.core.wire.plan import Outline
from steadycrew.core.wire.step_ids import StepId

WORKFLOW = "TurnWorkflow"
DECIDE, DELIVERED, WAKE = "decide", "delivered", "wake"
# Added to the details of a workflow's failure if the turn couldn't be committed.
UNCOMMITTED = "uncommitted"
# Added to the metadata of a payload that goes to a user's parent workflow, and so must not be encrypted.
FOR_PARENT = "steadycrew-for-parent"
_QUEUE_PREFIX = "steadycrew."

# Short, so that another worker takes a dead worker's turns over within seconds.
WORKFLOW_TASK_SECONDS = 5
# The backstop for a dead worker that no other has noticed. See `activities/liveness.py`.
HEARTBEAT_SECONDS = 8


def task_queue(crew: str) -> str:
    return _QUEUE_PREFIX + crew


def crew_of(queue: str) -> str:
    return queue.removeprefix(_QUEUE_PREFIX)


def approval_id(turn_id: str, *place: Any) -> str:
    """The same whenever the same question is asked. It starts with the turn's id, for `turn_of`."""
    return f"{turn_id}.{digest(turn_id, *place, length=8)}"


def event_id(turn_id: str, key: str) -> str:
    """Stands for an outside event in one turn, however many of its calls wait for that."""
    return approval_id(turn_id, "event", key)


def turn_of(approval: str) -> str:
    return approval.rpartition(".")[0]


class Request(Frozen):
    """The workflow's input."""

    message: Content = ""
    session_id: str | None = None
    user_id: str | None = None
    tenant_id: str | None = None
    input: Any = None
    context: Json = {}
    transcript: list[Json] = []
    max_steps: int | None = None
    crew_version: str | None = None
    # Our client has put the request in Redis already. This copy is only for people to read, and may be cut.
    stored: bool = False
    # This is a retry of a failed turn, which had been retried `retries` times before.
    resume: bool = False
    retries: int = 0

    @property
    def epoch(self) -> int:
        """How many retries the turn has had, with this one."""
        return self.retries + 1 if self.resume else 0


class Decision(Frozen):
    """What ends a wait. The `decide` signal holds an `approve` or a `reject`.

    The workflow makes the others itself. For `deliver`, `approval_id` is an `event_id`.
    """

    approval_id: str
    decision: Literal["approve", "reject", "expire", "withdraw", "deliver"]
    by: str | None = None
    reason: str | None = None
    args: Json | None = None
    value: Any = None
    request_id: str | None = None
    # The first release ignores a signal that has these, so they are sent only where rules apply.
    roles: list[str] = []
    revision: int | None = None

    @classmethod
    def parsed(cls, sent: Any) -> Decision | None:
        """The decision in a signal's argument, or None if it holds none."""
        try:
            if len(json.dumps(sent, allow_nan=False)) > limits.DECISION_BYTES:
                return None
            decision = cls.model_validate(jsonable(sent))
        except (ValueError, TypeError, RecursionError):
            return None
        # A misspelt "args" must not approve the call as it stands.
        known = set(sent) <= set(cls.model_fields)
        return decision if known and decision.decision in ("approve", "reject") else None


class Delivered(Frozen):
    """The `delivered` signal, which tells a turn of a delivery. The value is in Redis."""

    key: str


class LookAgain(Frozen):
    """An argument of the `wake` signal: rerun the step that waits for this approval.

    With no approval, check that Redis still has all that the turn has written.
    """

    approval_id: str | None = None


class CarriedEvent(Frozen):
    """An event of the interpreter's own. A workflow can't reach Redis, so its next activity publishes it."""

    # With the event's step, this identifies it, so that a repeated activity doesn't publish it twice.
    key: str
    event: Event


class OpenRequest(Frozen):
    turn: str
    crew: str
    request: Request
    run_id: str


class OpenResult(Frozen):
    # None while the turn is queued behind the turn `behind`.
    outline: Outline | None = None
    crew_version: str = ""
    behind: str | None = None
    # The session's summary is due to be brought up to date.
    summarize: bool = False
    # For a retry: the interpreter's state when the turn failed.
    snapshot: Json | None = None


class CommitRequest(Frozen):
    turn: str
    status: Literal["completed", "failed", "cancelled"]
    output: StepId | None = None
    error: ErrorInfo | None = None
    carried_events: Annotated[list[CarriedEvent], stored_as("notes")] = []
    # The interpreter's state, kept for a retry.
    snapshot: Json | None = None
    receipts: list[str] = []
    # How often the turn has been retried. A commit that arrives after a later retry changes nothing.
    epoch: int | None = None
    # Temporal holds a cancel back while local activities run. If Redis knows of one, commit nothing yet.
    yields_to_cancel: bool = False


class CommitResult(Frozen):
    turn: Turn | None = None
    # The crew's own `session.store` failed, and has yet to receive the commit.
    unexported: bool = False
    has_yielded: bool = False
