"""Calls that are made for a turn where no step can record them: in a bare thread, or after the step.

Such a thread or task may serve many turns, so its calls can't be charged to the one that started it. They go
through as they are, unless the policy has a rule on them. Then they are refused.
"""

from __future__ import annotations

from steadycrew.activities.calls.tool_run import admitted
from steadycrew.activities.langgraph.interception.recorder import Recorder, origin
from steadycrew.activities.postponing import Abandoned
from steadycrew.core.errors import AgentError
from steadycrew.crew.code.crew_model import gateway


def is_under_policy(tool: str) -> bool:
    """Whether the running code comes from a turn whose policy bans the tool, prices it, or may ask."""
    recorder = origin()
    return recorder is not None and recorder.governs_tool(tool)


def refuse_governed_tool(name: str) -> None:
    _stop_if_given_up()
    if is_under_policy(name):
        raise _refusal(f"{name} is under the policy")


def refuse_governed_model() -> None:
    _stop_if_given_up()
    if (recorder := origin()) and recorder.governs_models():
        raise _refusal("The model is under a budget or a rate limit")


def _stop_if_given_up() -> None:
    """A tool that still runs after its step has ended has timed out. Another attempt makes its calls."""
    recorder, call = gateway.get(), admitted.get()
    if isinstance(recorder, Recorder) and recorder.is_over and call and not call.is_over:
        call.was_cut_short = True
        raise Abandoned


def _refusal(subject: str) -> AgentError:
    return AgentError(
        f"{subject}, and was called from a thread or process that doesn't know its turn, or after its step"
        " had ended. Use a ThreadPoolExecutor or asyncio.to_thread in place of threading.Thread, and wait"
        " for it."
    )
