"""What a graph gets of its turn's `context`: its `runtime.context`, and its `config["configurable"]`."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Collection
from typing import Any

from langgraph.pregel import Pregel

from steadycrew.core.base import Json

# With these, a turn's sender could point the graph at other checkpoints, or at LangGraph's own objects.
_RESERVED_PREFIXES = ("checkpoint_", "__")


def runtime_context(graph: Pregel[Any], context: Json) -> Any:
    """Of the turn's context, the keys that the graph's `context_schema` names."""
    given = _copies(context, _declared_names(graph))
    if given or graph.context_schema is None:
        return given or None
    try:
        return graph.context_schema()
    except (TypeError, ValueError):  # Not all of its fields have defaults.
        return None


def declared_settings(graph: Pregel[Any], context: Json) -> Json:
    """The keys that the graph or a subgraph declares. Older graphs read them from `configurable`."""
    graphs = [graph, *(inner for _, inner in graph.get_subgraphs(recurse=True))] if context else []
    return settable(_copies(context, {name for one in graphs for name in _declared_names(one)}))


def settable(context: Json) -> Json:
    return {key: value for key, value in context.items() if not key.startswith(_RESERVED_PREFIXES)}


def _declared_names(graph: object) -> set[str]:
    kinds = getattr(getattr(graph, "context_schema", None), "__mro__", ())
    return {name for kind in kinds for name in inspect.get_annotations(kind)}


def _copies(context: Json, names: Collection[str]) -> Json:
    return {key: copy.deepcopy(value) for key, value in context.items() if key in names}
