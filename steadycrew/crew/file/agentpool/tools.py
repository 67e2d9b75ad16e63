"""AgentPool's tools, toolsets and workers."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from steadycrew.core.base import Json
from steadycrew.core.settings.sections import Setting, shorthand
from steadycrew.crew.file.agentpool.translation import Member, Translation, items
from steadycrew.crew.file.problems import Place

# The single tools that are one of our built-in tools.
_BUILT_IN = {"bash": "run_bash", "read": "read_file"}
_FILE_TOOLS = ("read_file", "write_file")
_OWN_TOOL = "Write a tool of your own, or use an MCP server."
# The kinds that we lack and can say more of than their name: what each is for, and what to do instead.
_LACKING = {
    "agent_cli": (
        "agent_cli, with which an agent makes and manages others during a turn",
        "To hand work to the agents in this file, write `type: subagent`.",
    ),
    "skills": ("skills", "Put their text in knowledge/<agent>/, which the agent loads on request."),
    "process_management": ("background processes", "To run one command at a time, write `type: bash`."),
    "question": ("a tool that asks the user", "Use a custom agent that calls interrupt()."),
}


class _Tool(Setting):
    import_path: str | None = None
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
                self._add(tool, place)
            else:
                self._tools.append((place, tool))
        # Earlier versions of AgentPool keep toolsets in a list of their own.
        for place, toolset in file.take_list(agent, "toolsets"):
            self._add(toolset, place)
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

    def _add(self, written: Any, place: Place) -> None:
        """Add a tool or a toolset."""
        file = self._file
        if not isinstance(written, dict):
            file.problems.add(place, "this must be a mapping with the key `type`.")
            return
        kind = str(file.take(written, "type") or "import")
        if kind == "import" or kind in _BUILT_IN:
            self._add_tool(kind, written, place)
            return
        written.pop("namespace", None)  # It names a toolset, and leaves its tools' names as they are.
        if kind == "import_tools":
            for origin, tool in file.take_list(Member(kind, place, written), "tools"):
                self._add(tool, origin)
        elif kind == "workers":
            self._add_workers({"workers": written.pop("workers", [])}, place)
        elif kind == "subagent":
            self._add_delegation(place)
        elif kind == "file_access":
            self._add_file_access(place)
        else:
            file.lacks((*place, "type"), *_LACKING.get(kind, (f'tools of type "{kind}"', _OWN_TOOL)))
            return
        for key in written:
            file.lacks((*place, key), f'the setting "{key}" of the toolset "{kind}"', "Remove it.")

    def _add_tool(self, kind: str, written: Json, place: Place) -> None:
        file = self._file
        tool = file.read(_Tool, written, place)
        if tool is None or not tool.enabled:
            return
        if (path := _BUILT_IN.get(kind, tool.import_path)) is None:
            file.problems.add(place, 'the key "import_path" is missing.')
        elif path.startswith(("__main__.", "__main__:")):
            remedy = "A worker never runs that script. Name the function's module in place of __main__."
            file.lacks((*place, "import_path"), "tools in the script that starts the pool", remedy)
        else:
            self._tools.append((place, {"use": path, "name": tool.name, "description": tool.description}))
            if tool.requires_confirmation and self._confirms == "per_tool":
                # A tool's own name is known only once it is imported. The compiler then swaps it in.
                file.add_rule(self._agent.name, tool.name or path, {"approval": "always"}, place)

    def _add_file_access(self, place: Place) -> None:
        listed = [tool.get("use") if isinstance(tool, dict) else tool for _, tool in self._tools]
        self._tools += [(place, name) for name in _FILE_TOOLS if name not in listed]
        self._file.problems.warn(
            place,
            "this gives the agent read_file and write_file, in the folder `builtin_tools.root`, and no tool"
            " to list, search, delete or download files. To accept that, list those two in its place.",
        )

    def _add_delegation(self, place: Place) -> None:
        others = _others(self._file, self._agent)
        self._targets += [(place, name) for name in others]
        if not others:
            self._file.problems.warn(
                place, "there is no other agent to hand work to. Add one, or remove this."
            )

    def _add_workers(self, written: Json, place: Place) -> None:
        read = self._file.read(_Workers, written, place)
        for index, worker in enumerate(read.workers if read else ()):
            origin = (*place, "workers", index)
            self._targets.append((origin, worker.name))
            if worker.pass_message_history or not worker.reset_history_on_run:
                self._file.lacks(origin, "a choice of the history that a worker sees", "Give only its name.")
