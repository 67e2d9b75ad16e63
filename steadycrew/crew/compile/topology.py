"""Working out which agent starts a turn, and who can hand work to whom."""

from __future__ import annotations

from steadycrew.core.suggestions import nearest
from steadycrew.core.wire.plan import END_OF_TURN
from steadycrew.crew.compile.nodes import TRANSFER
from steadycrew.crew.file.problems import Problems
from steadycrew.crew.file.schema import CrewFile

# Providers refuse a longer name for a tool, and each transfer is offered to the model as a tool.
_TOOL_NAME_CHARS = 64


def supervisors_of(file: CrewFile) -> list[str]:
    return [name for name, agent in file.agents.items() if agent.type == "supervisor"]


def transfer_targets(file: CrewFile, names: list[str], problems: Problems) -> dict[str, list[str]]:
    """For each agent that can hand work on, those of `names` that it can hand it to.

    A crew with no `topology.edges` has one supervisor that reaches every other agent and team.
    """
    targets = _written_targets(file, names, problems)
    supervisors = supervisors_of(file)
    if supervisors and not file.topology.edges:
        lead = file.entry if file.entry in supervisors else supervisors[0]
        targets[lead] = [name for name in names if name != lead]
    back = file.topology.default_return
    if back not in (None, "supervisor", END_OF_TURN, *names):
        problems.add(
            ("topology", "default_return"), f'there is no agent "{back}".' + nearest(str(back), names)
        )
    longest = _TOOL_NAME_CHARS - len(TRANSFER)
    for name in {target for reached in targets.values() for target in reached if len(target) > longest}:
        message = f"the name is too long for the tool {TRANSFER}<name>. Use at most {longest} characters."
        problems.add(("teams" if name in file.teams else "agents", name), message)
    return targets


def _written_targets(file: CrewFile, names: list[str], problems: Problems) -> dict[str, list[str]]:
    targets: dict[str, list[str]] = {}
    for index, edge in enumerate(file.topology.edges):
        place = ("topology", "edges", index)
        source, target = edge.from_agent, edge.to_agent
        if source not in names:
            problems.add((*place, "from_agent"), f'there is no agent "{source}".' + nearest(source, names))
        if target not in names and target != END_OF_TURN:
            problems.add((*place, "to_agent"), f'there is no agent "{target}".' + nearest(target, names))
        if source == target:
            problems.add(place, "an agent can't transfer to itself. Remove the edge.")
        # An edge to the end of the turn is accepted and adds nothing, since any agent may end the turn.
        elif source in names and target in names and target not in (*targets.get(source, ()), END_OF_TURN):
            targets.setdefault(source, []).append(target)
    return targets


def entry_of(
    file: CrewFile,
    names: list[str],
    main_pipeline: str | None,
    targets: dict[str, list[str]],
    problems: Problems,
) -> str:
    """The one of `names` that starts a turn. If nothing says which, that is a problem, and this is ""."""
    if file.entry:
        if file.entry not in names:
            hint = nearest(file.entry, names)
            problems.add(("entry",), f'there is no agent or team "{file.entry}".{hint}')
        return file.entry
    if supervisors := supervisors_of(file):
        return supervisors[0]
    reached = {target for some in targets.values() for target in some}
    if main_pipeline and main_pipeline not in reached:
        return main_pipeline
    if senders := [name for name in names if name in targets]:
        # Prefer an agent that nobody hands work to. In a cycle there is none, so the first one starts.
        return next((name for name in senders if name not in reached), senders[0])
    if len(names) == 1:
        return names[0]
    if names:
        remedy = "Add a supervisor, topology edges or a graph, or name one agent in `entry`."
        problems.add(("agents",), f"nothing says which agent starts. {remedy}")
    else:
        problems.add(("agents",), "the crew has no agents. Add one.")
    return ""
