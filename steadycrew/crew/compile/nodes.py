"""Compiling one agent of the crew file to a node of the plan."""

from __future__ import annotations

from typing import Any, Literal

import jsonschema
from pydantic import BaseModel

from steadycrew.authoring.agents import AgentMiddleware, BaseAgent
from steadycrew.authoring.builtin_tools.session import SESSION_TOOLS
from steadycrew.core import limits
from steadycrew.core.base import Json, strict_json
from steadycrew.core.errors import CrewError
from steadycrew.core.settings.sections import ModelSettings
from steadycrew.core.suggestions import nearest
from steadycrew.core.text_files import read_text
from steadycrew.core.wire.plan import BOUND, Node, ToolSpec
from steadycrew.crew.code.live import LiveObjects
from steadycrew.crew.code.named_tools import spec_of_entry
from steadycrew.crew.compile.knowledge import Action, Knowledge, Library
from steadycrew.crew.compile.plugins import PluginLoader
from steadycrew.crew.file.problems import Place
from steadycrew.crew.file.schema import AgentFile, PromptPart, ToolEntry
from steadycrew.crew.file.source import CrewSource
from steadycrew.crew.templates import placeholder_faults

ReplyFormat = Literal["tools", "tags", "structured"]

# A model hands work to another agent by calling a tool with this prefix and that agent's name.
TRANSFER = "transfer_to_"
# The actions that the worker itself offers to a model and carries out.
_BUILT_IN_ACTIONS = ("finish", "request_slot", "decide", "complete")
# A session manager that was written for graphcrew lists these actions. They need no tool here: every turn
# saves its own messages, `get_messages` can page, and the model is shown its actions anyway.
_OBSOLETE_ACTIONS = ("save_messages", "get_messages_paginated", "get_capabilities")

_LLM_TYPES = ("llm", "supervisor", "session_manager")
# The keys that only some types of agent may have.
_TYPES_FOR_KEY: dict[str, tuple[str, ...]] = {
    "handler": ("custom",),
    "graph": ("graph",),
    "map_input": ("graph",),
    "map_output": ("graph",),
    "system_prompt": _LLM_TYPES,
    "prompt_file": _LLM_TYPES,
    "reply_format": _LLM_TYPES,
    "max_passes": _LLM_TYPES,
    "max_consecutive_errors": _LLM_TYPES,
    "max_history_tokens": _LLM_TYPES,
}


def is_reserved_tool_name(name: str) -> bool:
    return name in _BUILT_IN_ACTIONS or name.startswith(TRANSFER)


class NodeCompiler:
    def __init__(
        self,
        source: CrewSource,
        live: LiveObjects,
        libraries: list[Library],
        crew_middleware: list[AgentMiddleware],
    ) -> None:
        self._file = source.file
        self._folder = source.folder
        self._problems = source.problems
        self._live = live
        self._plugin_loader = PluginLoader(live.importer, source.problems)
        self._libraries = libraries
        self._crew_middleware = crew_middleware

    def compile(
        self, name: str, model: ModelSettings | None, targets: list[str]
    ) -> tuple[Node, list[AgentMiddleware]]:
        """Return the agent's node, and its middleware with the outermost first."""
        agent = self._file.agents[name]
        self._check_keys(name, agent)
        knowledge = self._knowledge(name, agent)
        prompt = self._prompt(name, agent, knowledge)
        for message in placeholder_faults(prompt):
            self._problems.warn(("agents", name), message)
        reply_format = agent.reply_format or _default_reply_format(agent, prompt, knowledge)
        output_schema, output_class = self._output_type(name, agent)
        assert agent.type != "native"  # The schema has turned this other name for "llm" into "llm".
        node = Node(
            name=name,
            role=agent.type,
            description=agent.description,
            prompt=prompt,
            model=model,
            tools=self._tools(name, agent, knowledge),
            mcp_servers=agent.mcp_servers,
            targets=targets,
            return_direct=agent.return_direct,
            reply_format=reply_format,
            max_passes=agent.max_passes or _default_max_passes(reply_format, knowledge),
            max_consecutive_errors=agent.max_consecutive_errors,
            max_history_tokens=agent.max_history_tokens,
            knowledge=knowledge.modules if knowledge else {},
            output_schema=output_schema,
            output_class=output_class,
            code=BOUND if name in self._live.given_agents else agent.handler or agent.graph,
            map_input=agent.map_input,
            map_output=agent.map_output,
            # A custom agent is run as a graph whose only node is "run".
            first_nodes="run" if agent.type == "custom" else "",
            guardrails=agent.guardrails,
        )
        middleware = self._middleware(node, agent)
        return node.model_copy(update={"has_middleware": bool(middleware)}), middleware

    def _check_keys(self, name: str, agent: AgentFile) -> None:
        place = ("agents", name)
        for key in agent.model_fields_set & set(_TYPES_FOR_KEY):
            types = _TYPES_FOR_KEY[key]
            if agent.type not in types:
                self._problems.add((*place, key), f"this is for an agent of type {types[0]}. Set its type.")
        self._plugin_loader.check_function(agent.map_input, (*place, "map_input"))
        self._plugin_loader.check_function(agent.map_output, (*place, "map_output"))
        self._plugin_loader.check_guardrails(agent.guardrails, place)

    def _middleware(self, node: Node, agent: AgentFile) -> list[AgentMiddleware]:
        """The crew's middleware, then the agent's in the file, then that which its `BaseAgent` carries."""
        place = ("agents", node.name)
        own = self._plugin_loader.middleware(agent.middleware, (*place, "middleware"))
        middleware = [*self._crew_middleware, *own]
        if node.role == "custom" and node.code:
            with self._problems.at(*place, "handler"):
                if isinstance(handler := self._live.handler(node), BaseAgent):
                    middleware += handler.middleware
        return middleware

    def _knowledge(self, name: str, agent: AgentFile) -> Knowledge | None:
        settings = self._file.knowledge
        if agent.knowledge_enabled is False or settings.enabled is False:
            return None
        with self._problems.at("agents", name, "knowledge_enabled"):
            for library in self._libraries:
                if knowledge := library.load(name, self._problems):
                    return knowledge
            if agent.knowledge_enabled:
                raise CrewError(
                    f"there is no {name}/react_config.yaml in {settings.base_dir}/ or knowledge/."
                )
        return None

    def _prompt(self, name: str, agent: AgentFile, knowledge: Knowledge | None) -> str:
        """The parts of `system_prompt`, then `prompt_file`, then the knowledge's react_core.md."""
        parts: dict[Place, PromptPart] = {
            ("system_prompt", index): part for index, part in enumerate(agent.system_prompt)
        }
        if agent.prompt_file:
            parts[("prompt_file",)] = PromptPart(type="file", path=agent.prompt_file)
        texts = []
        for place, part in parts.items():
            with self._problems.at("agents", name, *place):
                texts.append(self._prompt_part(part).strip())
                if part.type == "file" and not texts[-1]:
                    self._problems.warn(
                        ("agents", name, *place), f"{part.path} is empty. Write the prompt in it."
                    )
        sections = ["\n\n".join(texts), knowledge.core_prompt if knowledge else ""]
        return "\n\n".join(section for section in sections if section)

    def _prompt_part(self, part: PromptPart) -> str:
        if part.type == "static":
            return part.content
        if part.type == "file":
            return read_text(self._folder / part.path, limits.PROMPT_BYTES)
        library = self._file.prompts.system_prompts
        if part.reference not in library:
            raise CrewError(
                f'prompts.system_prompts has no "{part.reference}".' + nearest(part.reference, library)
            )
        return library[part.reference].content

    def _tools(self, name: str, agent: AgentFile, knowledge: Knowledge | None) -> list[ToolSpec]:
        entries = list(agent.tools)
        if agent.type == "session_manager":
            listed = [entry.use for entry in entries]
            entries += [ToolEntry(use=tool) for tool in SESSION_TOOLS if tool not in listed]
        specs: dict[str, ToolSpec] = {}
        for index, entry in enumerate(entries):
            with self._problems.at("agents", name, "tools", index):
                spec = spec_of_entry(entry, self._live)
                if spec.name in specs or is_reserved_tool_name(spec.name):
                    raise CrewError(f'the tool name "{spec.name}" is taken. Rename the tool.')
                specs[spec.name] = spec
        if knowledge is None or agent.type == "custom":
            return list(specs.values())
        for action, wording in knowledge.config.actions.items():
            if action in specs:
                specs[action] = _reworded(specs[action], wording)
            # An MCP server may offer the action's tool, and its tools aren't known yet.
            elif action not in (*_BUILT_IN_ACTIONS, *_OBSOLETE_ACTIONS) and not agent.mcp_servers:
                message = (
                    f'the action has no handler. Add a function "{action}" to the tools of agent "{name}".'
                )
                knowledge.problems.add(("actions", action), message + nearest(action, specs))
        return list(specs.values())

    def _output_type(self, name: str, agent: AgentFile) -> tuple[Json | None, str | None]:
        """The JSON Schema of the agent's output, and the path of its Pydantic class if it has one."""
        written = agent.output_type
        if written is not None:
            with self._problems.at("agents", name, "output_type"):
                if not isinstance(written, str):
                    return _checked_schema(written), None
                if written.endswith(".json"):
                    return _checked_schema(read_text(self._folder / written, limits.CREW_FILE_BYTES)), None
                found = self._live.importer.resolve(written)
                if isinstance(found, type) and issubclass(found, BaseModel):
                    return found.model_json_schema(), written
                return _checked_schema(found), None
        return None, None


def _default_reply_format(agent: AgentFile, prompt: str, knowledge: Knowledge | None) -> ReplyFormat:
    """An agent with knowledge replies in ReAct tags. An `llm` agent does so only if its prompt asks to."""
    mentions_actions = "<action" in prompt or "{available_actions}" in prompt
    return "tags" if knowledge and (agent.type != "llm" or mentions_actions) else "tools"


def _default_max_passes(reply_format: ReplyFormat, knowledge: Knowledge | None) -> int | None:
    """The knowledge's `max_passes`. It limits an agent with native tool calls only if it is written out."""
    if knowledge and (reply_format != "tools" or "max_passes" in knowledge.config.model_fields_set):
        return knowledge.config.max_passes
    return None


def _checked_schema(schema: Any) -> Json:
    try:
        schema = strict_json(schema) if isinstance(schema, str) else schema
        if not isinstance(schema, dict):
            raise ValueError("it is no mapping")
        jsonschema.validators.validator_for(schema).check_schema(schema)
    except (ValueError, jsonschema.SchemaError) as error:
        raise CrewError(
            f"this is neither a Pydantic class nor a JSON Schema: {getattr(error, 'message', error)}."
        ) from None
    return dict(schema)


def _reworded(spec: ToolSpec, action: Action) -> ToolSpec:
    """The tool in the words that the knowledge has for it. Its function still decides what it takes."""
    properties = {
        name: {**rule, "description": action.parameters[name]} if name in action.parameters else rule
        for name, rule in spec.parameters.get("properties", {}).items()
    }
    needed = list(dict.fromkeys([*spec.parameters.get("required", []), *action.required]))
    return spec.model_copy(
        update={
            "description": action.description or spec.description,
            "parameters": {**spec.parameters, "properties": properties},
            "required": needed,
        }
    )
