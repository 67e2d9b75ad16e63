"""An activity's exceptions, as Temporal's failures."""

from __future__ import annotations

import asyncio
import contextlib
import traceback
from collections.abc import AsyncIterator, Callable, Iterator
from datetime import timedelta

import structlog
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from steadycrew.activities.postponing import RetryLater
from steadycrew.core.base import cut, jsonable
from steadycrew.core.errors import InternalError, SteadycrewError, WrongKeyError
from steadycrew.core.secrets import describe, redact
from steadycrew.core.wire.data import ErrorInfo
from steadycrew.store.turn.leases import LeaseLost

log = structlog.get_logger("steadycrew")

# Longer than a local activity waits in place to be retried, so the next attempt can go to another worker.
HAND_OVER_SECONDS = 1.5


def _no_receipt() -> str:
    return ""


@contextlib.contextmanager
def typed_failures(receipt: Callable[[], str] = _no_receipt) -> Iterator[None]:
    """Turn any exception into a Temporal failure: one to retry, or a final one that holds an `ErrorInfo`.

    `receipt` gives the attempt's receipt so far, which goes along with a final failure.
    No cause is chained on, since Temporal would copy its text, secrets and all, into the history.
    """
    try:
        yield
    except RetryLater as again:
        raise retry_failure(again.reason, again.seconds) from None
    except LeaseLost:
        raise retry_failure("another attempt took the step over", 0.2) from None
    except WrongKeyError as error:  # The fault is this worker's, and another may have the key.
        raise retry_failure(error.message, HAND_OVER_SECONDS) from None
    except Exception as error:
        info = error_info(error)
        raise ApplicationError(
            info.message,
            *filter(None, [info.wire(), receipt()]),
            type=info.type,
            non_retryable=True,
            category=ApplicationErrorCategory.BENIGN,
        ) from None


@contextlib.asynccontextmanager
async def giving_up_after(seconds: float) -> AsyncIterator[None]:
    """For a write to Redis that an ending step can do without, and mustn't wait for during an outage."""
    with contextlib.suppress(TimeoutError, SteadycrewError):
        async with asyncio.timeout(seconds):
            yield


def retry_failure(reason: str, seconds: float) -> ApplicationError:
    return ApplicationError(
        reason,
        type="Retrying",
        next_retry_delay=timedelta(seconds=max(seconds, 0.001)),
        category=ApplicationErrorCategory.BENIGN,
    )


def error_info(error: Exception) -> ErrorInfo:
    if not isinstance(error, SteadycrewError):
        log.error("internal error", trace=redact("".join(traceback.format_exception(error))))
        error = InternalError(
            f"steadycrew itself failed with {describe(error)}. Please report this, with the worker's log."
        )
    try:
        details = jsonable(error.details)
    except ValueError:
        details = {}
    return ErrorInfo.of(error).model_copy(
        update={"message": cut(redact(str(error)), 30_000), "details": details}
    )
