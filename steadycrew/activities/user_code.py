"""Running users' code inside a step: the config that it gets, and the error that names it when it raises."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator
from typing import Any

import structlog
from langchain_core.runnables import RunnableConfig

from steadycrew.activities.context import StepContext
from steadycrew.activities.postponing import Postponement
from steadycrew.authoring.waits import WaitTimeoutError
from steadycrew.core.base import cut
from steadycrew.core.errors import AgentError, SteadycrewError
from steadycrew.core.secrets import redact
from steadycrew.core.wire.steps import Step

log = structlog.get_logger("steadycrew")


def runnable_config(context: StepContext[Step], **metadata: Any) -> RunnableConfig:
    fields = {key: value for key, value in context.correlation().items() if not key.startswith("langgraph")}
    return RunnableConfig(callbacks=context.runtime.callbacks, metadata=fields | metadata, configurable={})


def blamed(context: StepContext[Step], who: str, error: BaseException) -> AgentError:
    trace = redact("".join(traceback.format_exception(error)))
    log.warning("user code raised", who=who, trace=cut(trace, 20_000))
    remedy = (
        "That wait is over, and a later value won't reach it. Have the code catch WaitTimeoutError"
        if isinstance(error, WaitTimeoutError)
        else "Mend the code"
    )
    return AgentError(f"{who} raised {context.crew.code.blame(error)}. {remedy}, then retry the turn.")


@contextlib.contextmanager
def user_code(context: StepContext[Step], who: str) -> Iterator[None]:
    """Turn an exception into an `AgentError` that names `who`. Users may raise our own errors as they are."""
    try:
        yield
    except (SteadycrewError, Postponement):
        raise
    except (Exception, SystemExit) as error:
        raise blamed(context, who, error) from None
