"""Warnings about an `llm` agent's tools that were written for a graph."""

from __future__ import annotations

import contextlib

from steadycrew.crew.code.graph_needs import doubts_about, why_not_callable
from steadycrew.crew.compile.tool_uses import ToolUse
from steadycrew.crew.file.problems import Problems


def warn_about_tools(uses: list[ToolUse], problems: Problems) -> None:
    for use in uses:
        if use.tool is None or use.called_by_code or use.rule.allow is False:
            continue
        # Looking into a user's code must never stop a valid crew from loading.
        with contextlib.suppress(Exception):
            for message in filter(None, [why_not_callable(use.tool), *doubts_about(use.tool)]):
                problems.warn(("agents", use.agent, "tools"), message)
