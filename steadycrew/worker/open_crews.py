"""What a worker holds open for each of its crews: plug-ins, and connections to MCP servers."""

from __future__ import annotations

import asyncio
from contextlib import AsyncExitStack
from typing import Any

import structlog

from steadycrew.activities.mcp.tools import connect_servers
from steadycrew.core.secrets import describe
from steadycrew.crew.code.calling import call_user_code
from steadycrew.crew.crew import Crew
from steadycrew.crew.startup import warm_up

log = structlog.get_logger("steadycrew")


class OpenCrews:
    def __init__(self) -> None:
        self._connections: dict[Crew, AsyncExitStack] = {}
        # The plug-ins that are still to be closed, by their identity, in the order of opening.
        self._plugins: dict[int, Any] = {}

    async def open(self, crew: Crew) -> None:
        """Make the crew ready to serve. It has to be closed even if this raises."""
        connections = self._connections[crew] = AsyncExitStack()
        self._plugins |= {id(plugin): plugin for plugin in crew.plugins.closable()}
        await asyncio.to_thread(warm_up, crew)
        await connect_servers(crew, connections)
        for warning in crew.warnings:
            log.warning("check the crew", crew=crew.name, warning=warning)

    async def close(self, crew: Crew) -> None:
        """Close one crew while the worker goes on. A plug-in that another crew may share is left open."""
        await self._connections[crew].aclose()
        del self._connections[crew]
        shared = {id(plugin) for other in self._connections for plugin in other.plugins.closable()}
        for plugin in reversed(crew.plugins.closable()):
            if id(plugin) not in shared and not crew.code.has_resolved(plugin):
                await self._close_plugin(plugin)

    async def close_all(self) -> None:
        async with AsyncExitStack() as stack:
            for plugin in self._plugins.values():
                stack.push_async_callback(self._close_plugin, plugin)
            for connections in self._connections.values():
                stack.push_async_callback(connections.aclose)

    async def _close_plugin(self, plugin: Any) -> None:
        if self._plugins.pop(id(plugin), None) is None:
            return
        try:
            await call_user_code(getattr(plugin, "aclose", None) or plugin.close)
        except Exception as error:
            log.warning("a plug-in failed to close", plugin=type(plugin).__name__, error=describe(error))
