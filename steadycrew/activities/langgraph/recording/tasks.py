"""Where in a graph a call is made.

LangGraph calls one run of a node a task. A task's namespace has a part for each graph that it is inside, as
in `outer:<task id>|inner:<task id>`. A part that is only digits numbers a subgraph or a tool call.
"""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass, field

from langchain_core.runnables import RunnableConfig, ensure_config
from langgraph.constants import TAG_NOSTREAM

from steadycrew import compat

# A key of our graph's config. LangGraph drops it for a graph that a node runs on its own thread id.
OURS = "__steadycrew"
# Starts the path of a task in such a graph, since nothing says which of our nodes is running it.
_UNKNOWN_NODE = "?"

# The path of the tool call that the running code is part of.
enclosing_tool: ContextVar[str | None] = ContextVar("steadycrew_enclosing_tool", default=None)


@dataclass
class Namespaces:
    """The graphs and subgraphs that one step has run, by namespace."""

    # The latest checkpoint id of each that uses our checkpointer.
    saved: dict[str, str] = field(default_factory=dict)
    # Those that have no checkpointer.
    unsaved: set[str] = field(default_factory=set)

    def stable_parts(self, parts: list[str]) -> int:
        """How many parts of a namespace are the same on every run: those above any unsaved graph."""
        below_unsaved = False
        for count, part in enumerate(parts):
            outer = "|".join(parts[:count])
            below_unsaved |= outer in self.unsaved
            if below_unsaved and outer not in self.saved and not part.isdigit():
                return count
        return len(parts)


class Task:
    """The run of a node, or of a tool, that a call is made in. Its `path` is the same on every run."""

    def __init__(self, namespaces: Namespaces, config: RunnableConfig | None = None) -> None:
        outer, own = ensure_config(), ensure_config(config)
        settings = outer["configurable"] if "checkpoint_ns" in outer["configurable"] else own["configurable"]
        parts: list[str] = settings.get("checkpoint_ns", "").split("|")
        names = [part.partition(":")[0] for part in parts]
        # A graph that we don't checkpoint gives its tasks new ids on every run, so those are left out.
        if OURS in settings:
            stable_parts = namespaces.stable_parts(parts)
            self.path = "|".join([*parts[:stable_parts], *names[stable_parts:]])
        else:
            self.path = "|".join([enclosing_tool.get() or f"{_UNKNOWN_NODE}{namespaces.saved['']}", *names])
        self.node = next((name for name in reversed(names) if not name.isdigit()), "")
        self.in_tool = enclosing_tool.get() is not None
        self.attempt = compat.node_attempt(settings) or 1
        # Its model calls' text is not to be shown to the user.
        self.quiet = TAG_NOSTREAM in own["tags"]

    def is_within(self, path: str) -> bool:
        return f"{self.path}|".startswith(f"{path}|")

    def may_be_within(self, path: str) -> bool:
        return self.is_within(path) or self.path.startswith(_UNKNOWN_NODE)

    def may_belong_to(self, task_id: str) -> bool:
        return f":{task_id}" in self.path or self.path.startswith(_UNKNOWN_NODE)
