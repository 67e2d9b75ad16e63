"""AgentPool's imported tools, toolsets and workers."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal

from steadycrew.core.base import Json
from steadycrew.core.settings.sections import Setting, shorthand
from steadycrew.crew.file.agentpool.translation import Member, Translation, items
from steadycrew.crew.file.problems import Place

# The toolsets that we have in part: our tools for each, and what AgentPool's can do besides.
_BUILT_IN = {
    "file_access": (["read_file", "write_file"], "list, search, delete or download files"),
    "execution": (["run_bash"], "manage background processes"),
}
_DELEGATING = ("subagent", "agent_management")
_OWN_TOOL = "Write a tool of your own, or use an MCP server."


class _Tool(Setting):
    type: Literal["import"] = "import"
    import_path: str
    name: str | None = None
    description: str | None = None
    enabled: bool = True
    requires_confirmation: bool = False
    # These two only describe the tool to AgentPool's user interfaces.
    metadata: Json = {}
    hints: Json | None = None


class _Confirmation(Setting):
    requires_tool_confirmation: Literal["always", "never", "per_tool"] = "per_tool"


class _Worker(Setting):
    type: Literal["agent", "team"] = "agent"
    name: str
    reset_history_on_run: bool = True
    pass_message_history: bool = False


class _Workers(Setting):
    workers: list[Annotated[_Worker, shorthand("name")]] = []


def translate(file: Translation) -> None:
    transfers = [
        (agent.name, *transfer) for agent in file.agents for transfer in _Tools(file, agent).translate()
    ]
    if not transfers:
        return
    edges = file.section("topology").setdefault("edges", [])
    if not isinstance(edges, list):
        return
    # A supervisor reaches everyone only in a crew with no edges, and this one is about to have some.
    lead = next((agent for agent in file.agents if agent.data.get("type") == "supervisor"), None)
    if lead and not edges:
        transfers += [(lead.name, lead.place, target) for target in _others(file, lead)]
    for source, origin, target in transfers:
        file.problems.lines["topology", "edges", len(edges)] = file.problems.line_of(origin)
        edges.append({"from_agent": source, "to_agent": target})


def _others(file: Translation, agent: Member) -> list[str]:
    return [member.name for member in (*file.agents, *file.teams) if member.name != agent.name]


class _Tools:
    """Gathers one agent's tools, and those that it may hand work to, each with the place that gave it."""

    def __init__(self, file: Translation, agent: Member) -> None:
        self._file = file
        self._agent = agent
        self._tools: list[tuple[Place, Any]] = []
        self._targets: list[tuple[Place, str]] = []
        self._confirms = "per_tool"

    def translate(self) -> list[tuple[Place, str]]:
        """Rewrite the agent's `tools`, and return its targets."""
        file, agent = self._file, self._agent
        self._read_confirmation()
        written = agent.data.get("tools", [])
        for place, tool in items(written, (*agent.place, "tools")):
            if isinstance(tool, dict) and tool.keys() & {"import_path", "type"}:
                self._add_tool(tool, place)
            else:
                self._tools.append((place, tool))
        for place, toolset in file.take_list(agent, "toolsets"):
            self._add_toolset(toolset, place)
        if workers := file.take(agent.data, "workers"):
            self._add_workers({"workers": workers}, agent.place)
        if isinstance(written, list) and (written or self._tools):
            file.set_list(agent, "tools", self._tools)
        return self._targets

    def _read_confirmation(self) -> None:
        file, agent, key = self._file, self._agent, "requires_tool_confirmation"
        if key in agent.data and (read := file.read(_Confirmation, {key: agent.data.pop(key)}, agent.place)):
            self._confirms = read.requires_tool_confirmation
        if self._confirms == "always":
            file.add_rule(agent.name, "*", {"approval": "always"}, (*agent.place, key))

    def _add_tool(self, written: Any, place: Place) -> None:
        if isinstance(written, dict) and (kind := written.get("type", "import")) != "import":
            self._file.lacks((*place, "type"), f'tools of type "{kind}"', _OWN_TOOL)
            return
        tool = self._file.read(_Tool, written, place)
        if tool is None or not tool.enabled:
            return
        if tool.import_path.startswith(("__main__.", "__main__:")):
            remedy = "A worker never runs that script. Name the function's module in place of __main__."
            self._file.lacks((*place, "import_path"), "tools in the script that starts the pool", remedy)
            return
        name = tool.name or re.split("[.:]", tool.import_path)[-1]
        self._tools.append((place, {"use": tool.import_path, "name": name, "description": tool.description}))
        if tool.requires_confirmation and self._confirms == "per_tool":
            self._file.add_rule(self._agent.name, name, {"approval": "always"}, place)

    def _add_toolset(self, toolset: Any, place: Place) -> None:
        file = self._file
        if not isinstance(toolset, dict) or "type" not in toolset:
            file.problems.add(place, "a toolset is a mapping with the key `type`.")
            return
        kind = str(toolset.pop("type"))
        toolset.pop("namespace", None)  # It names the toolset, and leaves its tools' names as they are.
        if kind == "import_tools":
            for origin, tool in file.take_list(Member(kind, place, toolset), "tools"):
                self._add_tool(tool, origin)
        elif kind == "workers":
            self._add_workers({"workers": toolset.pop("workers", [])}, place)
        elif kind in _DELEGATING:
            self._add_delegation(kind, place)
        elif kind in _BUILT_IN:
            self._add_built_in(kind, place)
        else:
            file.lacks((*place, "type"), f'the toolset "{kind}"', _OWN_TOOL)
            return
        for key in toolset:
            file.lacks((*place, key), f'the setting "{key}" of the toolset "{kind}"', "Remove it.")

    def _add_built_in(self, kind: str, place: Place) -> None:
        names, lacking = _BUILT_IN[kind]
        self._tools += [(place, name) for name in names if name not in [tool for _, tool in self._tools]]
        self._file.problems.warn(
            place,
            f"this gives the agent {' and '.join(names)}, in the folder `builtin_tools.root`, and no tool to"
            f" {lacking}. To accept that, list {' and '.join(names)} under `tools` instead.",
        )

    def _add_delegation(self, kind: str, place: Place) -> None:
        others = _others(self._file, self._agent)
        self._targets += [(place, name) for name in others]
        if not others:
            remedy = "Define under `agents` those that it should hand work to."
            self._file.lacks(place, "making agents during a turn", remedy)
        elif kind == "agent_management":
            self._file.problems.warn(
                place,
                "the agent can hand work to the others, but can't make or connect agents. To accept that,"
                " write `type: subagent`.",
            )

    def _add_workers(self, written: Json, place: Place) -> None:
        read = self._file.read(_Workers, written, place)
        for index, worker in enumerate(read.workers if read else ()):
            origin = (*place, "workers", index)
            self._targets.append((origin, worker.name))
            if worker.pass_message_history or not worker.reset_history_on_run:
                self._file.lacks(origin, "a choice of the history that a worker sees", "Give only its name.")
