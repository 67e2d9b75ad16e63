"""AgentPool's MCP servers, which are written out in lists: at the top for all agents, or under one."""

from __future__ import annotations

import re
import shlex
from itertools import count
from pathlib import PurePath
from typing import Any, Literal

from steadycrew.core.base import Json
from steadycrew.core.settings.sections import Period, Setting
from steadycrew.crew.file.agentpool.translation import Member, Translation, items
from steadycrew.crew.file.problems import Place

_URL = re.compile(r"https?://(?:[^/]*@)?([^/:?#]*)")


class _Server(Setting):
    type: Literal["stdio", "streamable-http", "sse"] | None = None
    name: str | None = None
    enabled: bool = True
    # It only says when AgentPool connects.
    lazy: bool = False
    command: str | None = None
    args: list[str] | None = None
    env: dict[str, str] | None = None
    url: str | None = None
    headers: dict[str, str] | None = None
    auth: Json = {}
    timeout: Period | None = None
    enabled_tools: list[str] | None = None
    disabled_tools: list[str] | None = None


def translate(file: Translation) -> None:
    servers = _Servers(file)
    shared: list[tuple[Place, Any]] = []
    if isinstance(file.data.get("mcp_servers"), list):
        listed = items(file.take(file.data, "mcp_servers"), ("mcp_servers",))
        shared = [(place, name) for place, written in listed if (name := servers.add(written, place))]
    for agent in file.agents:
        servers.give(agent, shared)
    graph = file.data.get("graph")
    for place, step in items(graph.get("steps") if isinstance(graph, dict) else None, ("graph", "steps")):
        if isinstance(step, dict):
            servers.give(Member(str(step.get("agent") or step.get("id")), place, step), [])


class _Servers:
    """Moves servers to the crew's `mcp_servers`, under names by which agents can refer to them."""

    def __init__(self, file: Translation) -> None:
        self._file = file
        self._disabled_tools: dict[str, list[str]] = {}

    def give(self, user: Member, shared: list[tuple[Place, Any]]) -> None:
        """Make the `mcp_servers` of an agent or a step a list of names, which begins with `shared`."""
        own, names = user.data.get("mcp_servers", []), list(shared)
        for place, written in items(own, (*user.place, "mcp_servers")):
            if name := self.add(written, place) if self._is_written_out(written) else written:
                names.append((place, name))
        if isinstance(own, list) and (own or names):
            self._file.set_list(user, "mcp_servers", names)
        for place, name in names:
            for tool in self._disabled_tools.get(str(name), ()):
                self._file.add_rule(user.name, tool, {"allow": False}, place)

    def _is_written_out(self, entry: Any) -> bool:
        """One word is taken for a name, so that a misspelt name is reported and isn't run as a command."""
        if not isinstance(entry, str):
            return isinstance(entry, dict)
        named = self._file.data.get("mcp_servers")
        return not (isinstance(named, dict) and entry in named) and bool(re.search("[ /]", entry))

    def add(self, written: Any, place: Place) -> str | None:
        """The server's name, or None if it is turned off, may offer no tools, or is refused."""
        file = self._file
        server = file.read(_Server, self._from_text(written, place), place)
        if (
            server is None
            or not server.enabled
            or server.enabled_tools == []
            or self._is_refused(server, place)
        ):
            return None
        if server.timeout:
            message = "this is not used. Set timeout.tool_call_seconds to limit the server's calls."
            file.problems.warn((*place, "timeout"), message)
        settings = server.model_dump(include={"command", "args", "env", "url", "headers"}, exclude_none=True)
        if server.enabled_tools:
            settings["tools"] = server.enabled_tools
        # The name is stored in the plan, so it must hold nothing of the arguments, which may be secrets.
        host = _URL.match(server.url or "")
        stem = server.name or (host[1] if host else PurePath(server.command or "server").stem)
        defined, disabled = file.section("mcp_servers"), server.disabled_tools or []
        name = next(
            name
            for name in (stem if number == 1 else f"{stem}-{number}" for number in count(1))
            if defined.get(name, settings) == settings
            and self._disabled_tools.get(name, disabled) == disabled
        )
        if name not in defined:
            defined[name], self._disabled_tools[name] = settings, disabled
            file.copy_lines(place, ("mcp_servers", name))
        return name

    def _from_text(self, written: Any, place: Place) -> Any:
        """A server may be written as its URL or its command line."""
        if not isinstance(written, str):
            return written
        if _URL.match(url := written.strip()):
            return {"url": url, "type": "sse" if url.endswith("/sse") else None}
        try:
            # A backslash belongs to a path on Windows, and escapes nothing.
            command, *args = shlex.split(written.replace("\\", "\\\\"))
        except ValueError:
            self._file.problems.add(place, "this command is empty, or has a quote that isn't closed.")
            return {"enabled": False}
        return {"command": command, "args": args}

    def _is_refused(self, server: _Server, place: Place) -> bool:
        if server.type == "sse":
            self._file.lacks(place, "MCP's older SSE transport", "Give the server's streamable HTTP URL.")
        elif server.auth.get("oauth"):
            self._file.lacks((*place, "auth"), "OAuth for MCP servers", "Send a token in `headers`.")
        else:
            return False
        return True
