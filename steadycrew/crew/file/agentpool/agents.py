"""What is left of AgentPool's agents once their models, tools and servers are translated."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import Field

from steadycrew.core.base import Json
from steadycrew.core.settings.sections import Count, Setting
from steadycrew.crew.file.agentpool.translation import Member, Translation, items

# AgentPool's `end_strategy` is about a tool that gives the final result, which our agents don't have.
_WITHOUT_EFFECT = ("avatar", "config_file_path", "end_strategy", "metadata")
_STARTING_KEYS = ("entry", "graph", "teams", "topology", "pse")


class _Retries(Setting):
    retries: Annotated[int, Field(ge=0)] = 0
    output_retries: Annotated[int, Field(ge=0)] | None = None


class _Memory(Setting):
    enable: bool = True
    max_tokens: Count | None = None
    max_messages: Count | None = None


def translate(file: Translation) -> None:
    """This comes last, since some of it depends on whether anything has shown the file to be AgentPool's."""
    _prompts(file)
    _memory(file)
    default_agent = file.take(file.data, "default_agent")
    for agent in file.agents:
        file.is_agentpool |= agent.data.get("type") == "native"
        _retries(file, agent)
    for member in (*file.agents, *file.teams):
        for key in _WITHOUT_EFFECT:
            file.take(member.data, key)
        _describe(member, file.take(member.data, "display_name"))
    if file.is_agentpool:
        # There, the key above an agent is its name, and a `name` that differs is only for show.
        for member in (*file.agents, *file.teams):
            if member.place[-1] == member.name and (name := member.data.pop("name", None)) != member.name:
                _describe(member, name)
        _choose_entry(file, default_agent)


def _describe(member: Member, title: Any) -> None:
    if title and not member.data.get("description"):
        member.data["description"] = str(title)


def _retries(file: Translation, agent: Member) -> None:
    written = {key: file.take(agent.data, key) for key in _Retries.model_fields if key in agent.data}
    if written and (counts := file.read(_Retries, written, agent.place)):
        agent.data.setdefault("max_consecutive_errors", 1 + max(counts.retries, counts.output_retries or 0))


def _prompts(file: Translation) -> None:
    """There, a prompt of the library may have a `type`, and an agent's own may have a `category`."""
    library = file.data.get("prompts")
    named = library.get("system_prompts") if isinstance(library, dict) else None
    for prompt in named.values() if isinstance(named, dict) else ():
        if isinstance(prompt, dict) and prompt.get("type") == "static":
            file.take(prompt, "type")
    for agent in file.agents:
        for _, part in items(agent.data.get("system_prompt"), ()):
            if isinstance(part, dict):
                file.take(part, "category")


def _memory(file: Translation) -> None:
    """An agent's `session` becomes the crew's, since a crew's agents share one conversation."""
    settings: dict[str, Json] = {}
    for agent in file.agents:
        written, place = file.take(agent.data, "session"), (*agent.place, "session")
        if not written:
            continue
        if isinstance(written, dict) and written.pop("provider", None):
            file.lacks((*place, "provider"), "a choice of storage", "Sessions live in Redis. Remove it.")
        if not isinstance(written, dict) or written.keys() - _Memory.model_fields.keys():
            remedy = "Keep only enable, max_tokens and max_messages. Send a `session_id` to go on with one."
            file.lacks(place, "loading past messages by a name or a query", remedy)
        elif memory := file.read(_Memory, written, place):
            # A turn has two messages at least: the user's, and the reply.
            turns = memory.max_messages and max(1, memory.max_messages // 2)
            ours = {"enabled": memory.enable, "max_tokens": memory.max_tokens, "max_turns": turns}
            settings[agent.name] = {key: value for key, value in ours.items() if value is not None}
    for agent in file.agents:
        if (own := settings.get(agent.name)) is None:
            continue
        if all(settings.get(other.name) == own for other in file.agents):
            session = file.section("session")
            session |= own | session
        else:
            remedy = "Put `session` at the top of the file, where it is for every agent."
            file.lacks((*agent.place, "session"), "memory settings that differ between agents", remedy)


def _choose_entry(file: Translation, default_agent: Any) -> None:
    """AgentPool can be told on each run which agent to start, so its files needn't say."""
    agents = file.agents
    connected = [agent.name for agent in agents if agent.data.get("connections")]
    has_supervisor = any(agent.data.get("type") == "supervisor" for agent in agents)
    has_start = connected or has_supervisor or any(file.data.get(key) for key in _STARTING_KEYS)
    if default_agent in connected:
        # As the `entry` it would run alone, and its connections would not be followed.
        message = "this is not used. A turn starts at the connected agents that no connection leads to."
        file.problems.warn(("default_agent",), message)
    elif default_agent:
        file.data.setdefault("entry", default_agent)
        file.copy_lines(("default_agent",), ("entry",))
    elif len(agents) > 1 and not has_start:
        file.data["entry"] = agents[0].name
        file.problems.warn(
            ("agents",),
            f'nothing says which agent starts, so every turn goes to the first, "{agents[0].name}", and the'
            " others never run. Name one in `entry`, or add a supervisor to choose among them.",
        )
