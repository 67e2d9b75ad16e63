"""Offering the tools of an MCP server as LangChain tools."""

from __future__ import annotations

import contextlib
import re
from functools import partial
from typing import Any

from langchain_core.tools import BaseTool, ToolException

from steadycrew.activities.calls.tool_request import OutcomeUnknown
from steadycrew.activities.mcp.connection import McpConnection
from steadycrew.activities.mcp.results import read_result
from steadycrew.authoring.context import tool_context
from steadycrew.core.base import Content, Json, as_text, cut
from steadycrew.core.errors import CrewError, RetryableToolError, SteadycrewError
from steadycrew.core.secrets import describe, redact
from steadycrew.core.suggestions import nearest
from steadycrew.crew.code.direct_tools import AsyncDirectTool
from steadycrew.crew.crew import Crew
from steadycrew.crew.file.schema import McpServer

_ERROR_CHARS = 4000


class McpTools:
    """The tools of one server."""

    def __init__(self, crew: Crew, name: str, settings: McpServer) -> None:
        self._crew = crew
        self._name = name
        self._settings = settings
        self._connection = McpConnection(self._new_client)

    def _new_client(self) -> Any:
        try:
            from steadycrew.activities.mcp.wire import http_client, program_client
        except ImportError:
            raise CrewError("MCP servers need steadycrew[mcp]. Install it.") from None
        settings, environment = self._settings, self._crew.environment
        if settings.url:
            return http_client(environment.expand(settings.url), environment.expand_secrets(settings.headers))
        arguments, env = environment.expand(settings.args), environment.expand_parameters(settings.env)
        return program_client(str(settings.command), arguments, env, str(self._crew.folder))

    async def close(self) -> None:
        await self._connection.close()

    async def tools(self) -> list[BaseTool]:
        try:
            async with self._connection.client() as client:
                offered = {tool.name: tool for tool in await client.list_tools()}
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
            response_format="content_and_artifact",
        )

    async def _call(self, tool: str, arguments: dict[str, Any]) -> tuple[Content, Json | None]:
        from steadycrew.activities.mcp.wire import Answered, Lost, NotSent, Refused, send_call

        server = f'the MCP server "{self._name}"'
        meta = {"idempotency_key": tool_context().idempotency_key}
        async with contextlib.AsyncExitStack() as stack:
            try:
                client = await stack.enter_async_context(self._connection.client())
            except Exception as error:
                raise RetryableToolError(f"{server} can't be reached ({describe(error)})") from None
            reply = await send_call(client, tool, arguments, meta)
        match reply:
            case NotSent(cause):
                raise RetryableToolError(f"{server} can't be reached ({cause})")
            case Lost(cause):
                raise OutcomeUnknown(f"the answer of {server} was lost, so the outcome is unknown ({cause})")
            case Refused(problem):
                text = as_text(problem.get("message") or problem if isinstance(problem, dict) else problem)
                raise ToolException(f"MCPError: {cut(redact(text), _ERROR_CHARS)}")
            case Answered(result):
                return read_result(result)


async def connect_servers(crew: Crew, stack: contextlib.AsyncExitStack) -> None:
    """Connect to the crew's MCP servers and give its agents their tools. `stack` closes the connections."""

    async def list_tools(name: str) -> list[BaseTool]:
        server = McpTools(crew, name, crew.file.mcp_servers[name])
        stack.push_async_callback(server.close)
        return await server.tools()

    await crew.add_mcp_tools(list_tools)
