"""The keys of AgentPool's features that we don't have. Each is refused by name, and none is ignored."""

from __future__ import annotations

from typing import Any

from steadycrew.crew.file.agentpool.translation import Translation, items
from steadycrew.crew.file.problems import Place

# For each key, what it is for and what to do instead.
_Features = dict[str, tuple[str, str]]

_OF_THE_FILE: _Features = {
    "INHERIT": ("inheriting from another file", "Copy what you need into this one."),
    "include_packages": ("including a package's file", "Copy what you need into this one."),
    "skills": ("skills", "Put their text in knowledge/<agent>/, which the agent loads on request."),
    "team_mode": ("teams that agents form during a turn", "Define them under `teams`."),
    "session_pool": ("AgentPool's session pool", "Remove it, and see `session`."),
    "acp": ("serving a crew over ACP", "Remove it, and send turns with the client."),
    "opencode": ("serving a crew to OpenCode", "Remove it, and send turns with the client."),
    "storage": ("AgentPool's storage", "Sessions live in Redis. For a copy of your own, see session.store."),
    "jobs": ("AgentPool's jobs", "Start turns from a Temporal schedule or the client."),
    "acp_agents": ("ACP agents", "Use an llm, custom or graph agent."),
    "file_agents": ("agents in Markdown files", "Define each under `agents`, with a `prompt_file`."),
    "resources": ("AgentPool's resources", "Give the agent `read_file`, or knowledge."),
    "observability": ("AgentPool's observability providers", "Use the `opentelemetry` middleware."),
    "conversion": ("document conversion", "Convert documents in a tool of your own."),
    "pool_server": ("serving a crew over MCP", "Remove it, and send turns with the client."),
    "commands": ("slash commands", "Remove them."),
    "compaction": ("AgentPool's compaction", "Set `session.memory` to window or summary."),
}
_OF_AGENTS_AND_TEAMS: _Features = {
    "triggers": ("triggers", "Start turns from a Temporal schedule or the client."),
    "event_handlers": ("event handlers, such as text to speech", "Read `turn.events()` in your program."),
    "input_provider": ("input providers", "People answer through approvals."),
}
_OF_AGENTS: _Features = {
    "inherits": ("inheriting from another agent", "Share keys with a YAML anchor and <<."),
    "capabilities": ("AgentPool's capabilities", "Use `middleware`, `policy` or `guardrails`."),
    "lifecycle": ("AgentPool's lifecycle settings", "Remove them. Every turn is durable."),
    "team_mode": _OF_THE_FILE["team_mode"],
    "resources": _OF_THE_FILE["resources"],
    "elicitation_timeout": ("a time limit on one agent's questions", "Set policy.approval_timeout_seconds."),
    "hooks": ("AgentPool's hooks", "Use `middleware`, or `policy.tools`."),
    "environment": ("execution environments", "Tools run on the worker, in `builtin_tools.root`."),
    "usage_limits": ("usage limits on one agent", "Use `limits.max_steps`, or `policy.budget`."),
    "model_providers": ("model discovery", "Remove it."),
    "tool_mode": ("code mode", "Remove it, and the model will call each tool by itself."),
    "knowledge": (
        "AgentPool's knowledge sources",
        "Put the files in knowledge/<agent>/, or use `prompt_file`.",
    ),
}
_OF_TEAMS: _Features = {"mcp_servers": ("MCP servers on a team", "List them under its agents.")}
_OF_CONNECTIONS: _Features = {"queued": ("queued connections", "Use `connection_type: context`.")}
_OF_THE_PROMPT_LIBRARY: _Features = {
    "providers": ("prompt hubs", "Put the prompts under `prompts.system_prompts`."),
    "template": ("a template that combines prompts", "List the parts in order under `system_prompt`."),
}
_OF_PROMPTS: _Features = {
    "function": ("prompts that a function makes", "Use a placeholder such as {slots.KEY}, or middleware."),
    "package": ("prompts in a package", "Use `type: file`."),
    "variables": ("variables in a prompt's file", "Write the values into the file."),
}
_EXTERNAL_AGENTS = {"acp": "ACP", "agui": "AG-UI", "claude_code": "Claude Code", "codex": "Codex"}


def refuse(file: Translation) -> None:
    _refuse_keys(file, file.data, (), _OF_THE_FILE)
    _refuse_keys(file, file.data.get("prompts"), ("prompts",), _OF_THE_PROMPT_LIBRARY)
    for agent in file.agents:
        if kind := _EXTERNAL_AGENTS.get(str(agent.data.get("type"))):
            file.lacks((*agent.place, "type"), f"{kind} agents", "Use an llm, custom or graph agent.")
            # Its other keys belong to that type, and would each be reported as unknown.
            agent.data.clear()
            agent.data["name"] = agent.name
        _refuse_keys(file, agent.data, agent.place, _OF_AGENTS)
        for place, part in items(agent.data.get("system_prompt"), (*agent.place, "system_prompt")):
            if _refuse_keys(file, part, place, _OF_PROMPTS):
                part.clear()
    for team in file.teams:
        _refuse_keys(file, team.data, team.place, _OF_TEAMS)
    for member in (*file.agents, *file.teams):
        _refuse_keys(file, member.data, member.place, _OF_AGENTS_AND_TEAMS)
        for place, connection in items(member.data.get("connections"), (*member.place, "connections")):
            _refuse_keys(file, connection, place, _OF_CONNECTIONS)
            if isinstance(connection, dict):
                file.take(connection, "queue_strategy")


def _refuse_keys(file: Translation, mapping: Any, place: Place, features: _Features) -> bool:
    """Take the features' keys out, and say whether any was refused. An empty one asks for nothing."""
    used = [key for key in features if isinstance(mapping, dict) and file.take(mapping, key)]
    for key in used:
        file.lacks((*place, key), *features[key])
    return bool(used)
