"""Catching every LangChain tool and model call that is made for a turn, and handing it to a `Recorder`.

Code can make a tool anywhere and at any time, so wrapping only those that can be found at load would leave a
way round the policy. Instead LangChain's base classes are wrapped, once for the whole process, and so are the
ways of starting a thread. For code that doesn't come from a turn, the wrappers do nothing.
"""

from __future__ import annotations

import functools

from steadycrew.activities.langgraph.interception.models import wrap_models_and_graphs
from steadycrew.activities.langgraph.interception.threads import wrap_threads
from steadycrew.activities.langgraph.interception.tools import wrap_tool_classes


@functools.cache
def install() -> None:
    wrap_models_and_graphs()
    wrap_tool_classes()
    wrap_threads()
