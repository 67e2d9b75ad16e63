"""Finding the tools that a user's graph can call, so that the policy can be checked against them.

A graph doesn't list its tools. They sit in `ToolNode`s, closures and global variables, so this module
searches the objects that can be reached from the graph's nodes. It misses a tool that is made at run time.
"""

from __future__ import annotations

import inspect
from types import CellType, CodeType
from typing import Any

from langchain_core.runnables import Runnable
from langchain_core.tools import BaseTool
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel

# How many references are followed from a graph or a tool. The count starts again at each one that is found.
_SEARCH_DEPTH = 8
# A collection may be a user's data, of any size, so only this many of its items are searched.
_MOST_ITEMS = 1000
# The global variables of these libraries hold no tools of the user's, and would be slow to search.
_LIBRARIES = ("langchain", "langgraph", "asyncio", "typing")
# The attributes in which runnables, tools, partials and bound methods keep the code that they wrap.
_CODE_FIELDS = (
    "func",
    "afunc",
    "coroutine",
    "bound",
    "steps",
    "args",
    "keywords",
    "tools",
    "__self__",
    "__func__",
)


def tools_within(graph: Pregel[Any]) -> dict[str, BaseTool]:
    """The tools that the graph's nodes hold, or that their code refers to."""
    tools: dict[str, BaseTool] = {}
    # The objects are kept too, so that the id of a temporary one can't be reused during the search.
    seen: dict[int, Any] = {}

    def search(item: Any, depth: int) -> None:
        if id(item) in seen or depth > _SEARCH_DEPTH or isinstance(item, str | int | float | type | None):
            return
        seen[id(item)] = item
        if isinstance(item, BaseTool):
            tools.setdefault(item.name, item)
        for part in _parts(item):
            search(part, 0 if isinstance(part, Pregel | BaseTool) else depth + 1)

    search(graph, 0)
    return tools


def _parts(item: Any) -> list[Any]:
    """The objects that `item` refers to and that might be, or lead to, a tool."""
    if isinstance(item, dict):
        return list(item.values())[:_MOST_ITEMS]
    if isinstance(item, list | tuple | set):
        return list(item)[:_MOST_ITEMS]
    if isinstance(item, Pregel):
        return [node.bound for node in item.nodes.values()]
    if isinstance(item, ToolNode):
        return list(item.tools_by_name.values())
    if inspect.isfunction(item):
        captured = [cell.cell_contents for cell in item.__closure__ or () if _is_assigned(cell)]
        if (item.__module__ or "").startswith(_LIBRARIES):
            return captured
        return [*captured, *(item.__globals__.get(name) for name in _global_names(item.__code__))]
    if inspect.ismodule(item):
        return [value for value in vars(item).values() if isinstance(value, BaseTool)]
    if callable(item) or isinstance(item, Runnable):
        return [getattr(item, field, None) for field in _CODE_FIELDS]
    return []


def _is_assigned(cell: CellType) -> bool:
    """A closure's variable may have no value yet, and reading it then raises."""
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True


def _global_names(code: CodeType) -> list[str]:
    """The names that `code` uses, including those in the functions that are defined inside it."""
    return [
        *code.co_names,
        *(name for inner in code.co_consts if inspect.iscode(inner) for name in _global_names(inner)),
    ]
