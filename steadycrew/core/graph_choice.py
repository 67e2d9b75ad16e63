"""Which of a LangGraph project's graphs a turn runs. The turn's `context` may name one."""

from __future__ import annotations

from steadycrew.core.base import Json
from steadycrew.core.errors import UsageError
from steadycrew.core.suggestions import nearest
from steadycrew.core.wire.plan import Plan

# The key in a turn's context. It is LangGraph's own word for a graph's name.
GRAPH_ID = "graph_id"
# The key in a plan's options. It maps the name of each graph that a turn may choose to that graph's agent.
_GRAPHS = "graphs"


def with_choices(plan: Plan, agents: dict[str, str]) -> Plan:
    return plan.edited(options={**plan.options, _GRAPHS: agents})


def choices(plan: Plan) -> dict[str, str]:
    """The agent of each graph that a turn may start with, by the graph's name. Other crews have none."""
    return dict(plan.options.get(_GRAPHS, {}))


def starting_agent(plan: Plan, context: Json) -> str:
    """Raises `UsageError` if the context names a graph that the project lacks."""
    agents, wanted = choices(plan), context.get(GRAPH_ID)
    if not agents or wanted is None:
        return plan.entry
    name = str(wanted)
    if name not in agents and name not in agents.values():
        raise UsageError(f'The crew "{plan.name}" has no graph "{name:.80}".' + nearest(name, agents))
    return agents.get(name, name)
