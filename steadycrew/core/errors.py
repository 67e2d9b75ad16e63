"""Typed errors. A class's name is stored data: it travels through Temporal as `error.type`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from steadycrew.core.wire.data import Turn


class SteadycrewError(Exception):
    """Base of every error here. `retryable` says whether trying again, with no change, may succeed."""

    retryable = False

    def __init__(self, message: str = "", **details: Any) -> None:
        super().__init__(message)
        self.message = message
        self.details = details
        self.turn: Turn | None = None


class UsageError(SteadycrewError):
    """A request or a setting is malformed."""


class CrewError(SteadycrewError):
    """A crew can't be loaded or served. The message lists every problem."""


class OldWorkerError(CrewError):
    """The crew uses something that one of its live workers, of an earlier steadycrew, would get wrong."""


class LimitError(UsageError):
    """A message, a slot or a map is larger than its stated limit."""


class MissingKeyError(UsageError):
    """The environment variable that holds a model's key is not set."""


class ServerError(SteadycrewError):
    """Temporal or Redis can't be reached, or the local servers can't start."""

    retryable = True


class NotFoundError(SteadycrewError):
    """There is no such turn, session, approval or schedule."""


class UnknownCrewError(NotFoundError):
    """No worker has ever served a crew of that name."""


class AccessError(SteadycrewError):
    """The session or turn belongs to another user or tenant."""


class TurnConflictError(SteadycrewError):
    """An id or a key is taken by another request, or the turn can't be retried."""


class SessionBusyError(SteadycrewError):
    """The session is running a turn, and its crew has `on_busy: reject`."""

    retryable = True


class DecisionError(SteadycrewError):
    """A decision was invalid, or another one came first."""


class TurnCancelledError(SteadycrewError):
    """The turn was cancelled or terminated."""


class TurnTimeoutError(SteadycrewError):
    """The turn, or one of its steps, ran out of time."""

    retryable = True


class StepLimitError(SteadycrewError):
    """The turn used all of its steps."""


class StateLostError(SteadycrewError):
    """Redis no longer holds data that the turn needs."""


class EncryptionError(SteadycrewError):
    """Stored data can't be decrypted: it was changed, or its key is not in STEADYCREW_KEYS."""


class WrongKeyError(SteadycrewError):
    """This process's keys don't fit those of the data or of the live workers, so it writes nothing."""


class WorkerLostError(SteadycrewError):
    """One step lost its worker again and again, so its code probably kills or blocks the process."""


class ModelError(SteadycrewError):
    """The provider refused a request, and would refuse it again."""


class ModelUnavailableError(ModelError):
    """The provider failed on every attempt."""

    retryable = True


class ModelOutputError(ModelError):
    """The model declined to answer, or kept giving replies that can't be used."""

    retryable = True


class ReactMaxPassesError(ModelOutputError):
    """A ReAct agent used all of its passes without a final action."""


class ScriptError(ModelError):
    """The scripted model has no reply for a request."""


class RetryableToolError(SteadycrewError):
    """Raise this from a tool to have the call made again, with the same idempotency key."""

    retryable = True


class ToolChangedError(SteadycrewError):
    """A tool is gone, or takes other arguments than when the turn began."""


class AgentError(SteadycrewError):
    """A custom agent, a graph, a middleware or a pipeline function raised."""


class RoutingError(SteadycrewError):
    """An agent named a next agent that the topology doesn't allow."""


class KnowledgeError(SteadycrewError):
    """Knowledge doesn't fit its token budget."""


class GuardrailError(SteadycrewError):
    """A guardrail blocked an input or an output."""


class BudgetExceededError(SteadycrewError):
    """A model call would pass a budget."""


class CircuitBreakerOpenError(SteadycrewError):
    """The agent has failed too often, and its breaker is open."""

    retryable = True


class TenantIsolationError(SteadycrewError):
    """An agent tried to change whose turn this is."""


class VerificationError(SteadycrewError):
    """A verified task's artifact never passed. `details["issues"]` lists what is still open."""


class InternalError(SteadycrewError):
    """A fault in steadycrew itself."""


BY_NAME: dict[str, type[SteadycrewError]] = {
    name: value
    for name, value in list(globals().items())
    if isinstance(value, type) and issubclass(value, SteadycrewError)
}
