"""MCP servers as sources of tools. A connection is kept open, and opened again if its server dies."""

from __future__ import annotations

import asyncio
import contextlib
import re
from functools import partial
from typing import Any

from langchain_core.tools import BaseTool, ToolException

from steadycrew.activities.tool_calls import OutcomeUnknown
from steadycrew.core.base import as_text
from steadycrew.core.errors import CrewError, RetryableToolError, SteadycrewError
from steadycrew.core.secrets import describe
from steadycrew.crew.checks import check_policy
from steadycrew.crew.context import tool_context
from steadycrew.crew.crew import MCP, Crew
from steadycrew.crew.direct_tools import AsyncDirectTool
from steadycrew.crew.nodes import ACTIONS, TRANSFER
from steadycrew.crew.problems import nearest
from steadycrew.crew.schema import McpServer

_CONNECT_SECONDS = 60
_PROBE_SECONDS = 5


class McpConnection:
    def __init__(self, crew: Crew, name: str, settings: McpServer) -> None:
        self._crew = crew
        self._name = name
        self._settings = settings
        self._client: Any = None
        self._lock = asyncio.Lock()

    def _new_client(self) -> Any:
        try:
            from fastmcp import Client
            from fastmcp.client.transports import StdioTransport, StreamableHttpTransport
        except ImportError:
            raise CrewError("MCP servers need steadycrew[mcp]. Install it.") from None
        settings, environment = self._settings, self._crew.environment
        if settings.url:
            return Client(
                StreamableHttpTransport(
                    environment.expand(settings.url), environment.expand_secrets(settings.headers)
                )
            )
        arguments, env = environment.expand(settings.args), environment.expand_parameters(settings.env)
        return Client(
            StdioTransport(
                str(settings.command), arguments, env=env, cwd=str(self._crew.folder), keep_alive=False
            )
        )

    async def _live_client(self) -> Any:
        """Probed before each call: a server found dead now is no call with an unknown outcome."""
        async with self._lock:
            if self._client is not None and not await self._answers(self._client):
                await self.close()
            if self._client is None:
                client = self._new_client()
                await asyncio.wait_for(client.__aenter__(), _CONNECT_SECONDS)
                self._client = client
            return self._client

    async def _answers(self, client: Any) -> bool:
        try:
            await asyncio.wait_for(client.list_tools_mcp(), _PROBE_SECONDS)
        except TimeoutError:
            return bool(client.is_connected())  # Busy, perhaps, with another call.
        except Exception:
            return False
        return True

    async def close(self) -> None:
        client, self._client = self._client, None
        if client is not None:
            with contextlib.suppress(Exception):
                await asyncio.wait_for(client.close(), _PROBE_SECONDS)

    async def tools(self) -> list[BaseTool]:
        try:
            offered = {tool.name: tool for tool in await (await self._live_client()).list_tools()}
        except SteadycrewError as error:
            raise CrewError(error.message) from None
        except Exception as error:
            raise CrewError(
                f"the server can't be reached ({describe(error)}). Check its command or url."
            ) from None
        for name in self._settings.tools or ():
            if name not in offered:
                raise CrewError(f'the server has no tool "{name}".' + nearest(name, offered))
        tools: dict[str, BaseTool] = {}
        for tool in (self._as_tool(offered[name]) for name in dict.fromkeys(self._settings.tools or offered)):
            if tools.setdefault(tool.name, tool) is not tool:
                raise CrewError(f'two of its tools would be named "{tool.name}". Pick one with `tools`.')
        return list(tools.values())

    def _as_tool(self, remote: Any) -> BaseTool:
        schema = {"type": "object", "properties": {}, **remote.input_schema}
        name = self._settings.prefix + re.sub(r"[^a-zA-Z0-9-]", "_", remote.name)
        return AsyncDirectTool(
            name=name,
            description=remote.description or name,
            args_schema=schema,
            function=partial(self._call, remote.name),
            handle_tool_error=True,
        )

    async def _call(self, tool: str, arguments: dict[str, Any]) -> str:
        try:
            client = await self._live_client()
        except Exception as error:
            raise RetryableToolError(
                f'the MCP server "{self._name}" can\'t be reached ({describe(error)})'
            ) from None
        try:
            meta = {"idempotency_key": tool_context().idempotency_key}
            result = await client.call_tool(tool, arguments, raise_on_error=False, meta=meta)
        except Exception as error:
            if "closed" not in str(error).lower() and hasattr(error, "error") and await self._answers(client):
                raise ToolException(describe(error)) from None
            raise OutcomeUnknown(
                f'the MCP server "{self._name}" was lost during the call ({describe(error)})'
            ) from None
        text = "\n".join(
            getattr(block, "text", None) or f"[{block.type} left out]" for block in result.content
        )
        if result.is_error:
            raise ToolException(text)
        return text if text or result.structured_content is None else as_text(result.structured_content)


async def connect_servers(crew: Crew, stack: contextlib.AsyncExitStack) -> None:
    """Add the tools of the crew's MCP servers to its plan."""
    used = {name for node in crew.nodes.values() for name in node.mcp_servers}
    if not used:
        return
    sources: dict[str, list[str]] = {name: [] for name in used}
    crew.problems.found.clear()
    for name in sorted(used):
        connection = McpConnection(crew, name, crew.file.mcp_servers[name])
        stack.push_async_callback(connection.close)
        with crew.problems.at("mcp_servers", name):
            for tool in await connection.tools():
                crew.tools[f"{MCP}{name}/{tool.name}"] = tool
                sources[name].append(crew.spec_at(f"{MCP}{name}/{tool.name}").source)
    crew.problems.raise_any()
    for key, node in crew.nodes.items():
        specs = {spec.name: spec for spec in node.tools if not spec.source.startswith(MCP)}
        for spec in (crew.spec_at(source) for name in node.mcp_servers for source in sources[name]):
            if spec.name in specs or spec.name in ACTIONS or spec.name.startswith(TRANSFER):
                crew.problems.add(
                    ("agents", node.name, "mcp_servers"),
                    f'the tool name "{spec.name}" is taken. Give the server a `prefix`.',
                )
            specs[spec.name] = spec
        crew.nodes[key] = node.model_copy(update={"tools": list(specs.values())})
    crew.forget_graphs()
    crew.plan = crew.plan.edited(nodes=dict(crew.nodes))
    check_policy(crew, crew.plan, tools_known=True)
    crew.problems.raise_any()
