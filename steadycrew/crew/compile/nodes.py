"""Compiling one agent of the crew file to a node of the plan."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jsonschema
from pydantic import BaseModel

from steadycrew.authoring.agents import AgentMiddleware, BaseAgent
from steadycrew.authoring.builtin_tools.session import SESSION_TOOLS
from steadycrew.core import limits
from steadycrew.core.base import Json, strict_json
from steadycrew.core.errors import CrewError
from steadycrew.core.settings.sections import Guardrails, ModelSettings, PluginSettings
from steadycrew.core.suggestions import nearest
from steadycrew.core.text_files import read_text
from steadycrew.core.wire.plan import BOUND, Node, ToolSpec
from steadycrew.crew.compile.knowledge import Knowledge, Library
from steadycrew.crew.crew import Crew
from steadycrew.crew.file.problems import Place
from steadycrew.crew.file.schema import AgentFile, PromptPart

TRANSFER = "transfer_to_"
# What the loop itself offers a model.
ACTIONS = ("finish", "request_slot", "decide", "complete")

# A graphcrew session manager's actions that need no tool: turns save themselves, and get_messages pages.
_DONE_FOR_IT = ("save_messages", "get_messages_paginated", "get_capabilities")

_MIDDLEWARE = {
    "metrics": "MetricsMiddleware",
    "tenant_isolation": "TenantIsolationMiddleware",
    "circuit_breaker": "CircuitBreakerMiddleware",
    "opentelemetry": "OpenTelemetryMiddleware",
}
_ONLY_FOR = {
    "handler": ("custom",),
    "graph": ("graph",),
    "map_input": ("graph",),
    "map_output": ("graph",),
    **dict.fromkeys(
        (
            "system_prompt",
            "prompt_file",
            "reply_format",
            "max_passes",
            "max_consecutive_errors",
            "max_history_tokens",
        ),
        ("llm", "supervisor", "session_manager"),
    ),
}


def middleware_from(crew: Crew, entries: Sequence[PluginSettings], place: Place) -> list[AgentMiddleware]:
    made = []
    for index, entry in enumerate(entries):
        with crew.problems.at(*place, index):
            if entry.use in _MIDDLEWARE:
                entry = entry.model_copy(update={"use": f"steadycrew.middleware:{_MIDDLEWARE[entry.use]}"})
            elif ":" not in entry.use and "." not in entry.use:
                raise CrewError(
                    f'there is no built-in middleware "{entry.use}".' + nearest(entry.use, _MIDDLEWARE)
                )
            made.append(crew.code.plugin(entry, "before_invoke", "after_invoke", "on_error"))
    return made


def check_guardrails(crew: Crew, guardrails: Guardrails, place: Place) -> None:
    for side in ("input", "output"):
        for index, rule in enumerate(getattr(guardrails, side)):
            with crew.problems.at(*place, "guardrails", side, index, "check"):
                if rule.check:
                    crew.code.function(rule.check)


@dataclass
class NodeCompiler:
    crew: Crew
    libraries: list[Library]
    middleware: list[AgentMiddleware]

    def compile(self, name: str, agent: AgentFile, model: ModelSettings | None, targets: list[str]) -> Node:
        crew, place = self.crew, ("agents", name)
        for key in agent.model_fields_set & set(_ONLY_FOR):
            if agent.type not in _ONLY_FOR[key]:
                crew.problems.add(
                    (*place, key), f"this is for an agent of type {_ONLY_FOR[key][0]}. Set its type."
                )
        for key in ("map_input", "map_output"):
            with crew.problems.at(*place, key):
                if path := getattr(agent, key):
                    crew.code.function(path)
        check_guardrails(crew, agent.guardrails, place)
        knowledge = self._knowledge(name, agent)
        prompt = "\n\n".join(
            part for part in (self._prompt(name, agent), knowledge and knowledge.core) if part
        )
        by_tags = knowledge and (
            agent.type != "llm" or "<action" in prompt or "{available_actions}" in prompt
        )
        reply_format = agent.reply_format or ("tags" if by_tags else "tools")
        passes = knowledge and (reply_format != "tools" or "max_passes" in knowledge.config.model_fields_set)
        node = Node.model_validate(
            {
                **agent.model_dump(
                    include={"description", "return_direct", "map_input", "map_output", "mcp_servers"}
                ),
                **agent.model_dump(include={"max_consecutive_errors", "max_history_tokens"}),
                **self._output(name, agent),
                "name": name,
                "role": agent.type,
                "prompt": prompt,
                "model": model,
                "tools": self._tools(name, agent, knowledge),
                "targets": targets,
                "reply_format": reply_format,
                "max_passes": agent.max_passes
                or (knowledge.config.max_passes if knowledge and passes else None),
                "knowledge": knowledge.slots if knowledge else {},
                "code": BOUND if name in crew.objects else agent.handler or agent.graph,
                "guardrails": agent.guardrails,
                "first_nodes": "run" if agent.type == "custom" else "",
            }
        )
        chain = [*self.middleware, *middleware_from(crew, agent.middleware, (*place, "middleware"))]
        with crew.problems.at(*place, "handler"):
            if node.role == "custom" and node.code and isinstance(handler := crew.handler(node), BaseAgent):
                chain += handler.middleware
        crew.plugins.middleware[name] = chain
        return node.model_copy(update={"has_middleware": bool(chain)})

    def _knowledge(self, name: str, agent: AgentFile) -> Knowledge | None:
        settings = self.crew.file.knowledge
        if agent.knowledge_enabled is False or settings.enabled is False:
            return None
        with self.crew.problems.at("agents", name, "knowledge_enabled"):
            for library in self.libraries:
                if knowledge := library.load(name, self.crew.problems.found):
                    return knowledge
            if agent.knowledge_enabled:
                raise CrewError(
                    f"there is no {name}/react_config.yaml in {settings.base_dir}/ or knowledge/."
                )
        return None

    def _prompt(self, name: str, agent: AgentFile) -> str:
        parts = [(("system_prompt", index), part) for index, part in enumerate(agent.system_prompt)]
        places: list[tuple[Place, PromptPart]] = [*parts]
        if agent.prompt_file:
            places.append((("prompt_file",), PromptPart(type="file", path=agent.prompt_file)))
        texts = []
        for place, part in places:
            with self.crew.problems.at("agents", name, *place):
                texts.append(self._prompt_part(part).strip())
        return "\n\n".join(texts)

    def _prompt_part(self, part: PromptPart) -> str:
        if part.type == "file":
            return read_text(self.crew.folder / part.path, limits.PROMPT_BYTES)
        library = self.crew.file.prompts.system_prompts
        if part.type == "library" and part.reference not in library:
            raise CrewError(
                f'prompts.system_prompts has no "{part.reference}".' + nearest(part.reference, library)
            )
        return library[part.reference].content if part.type == "library" else part.content

    def _tools(self, name: str, agent: AgentFile, knowledge: Knowledge | None) -> list[ToolSpec]:
        specs: dict[str, ToolSpec] = {}
        built_in = (
            [tool for tool in SESSION_TOOLS if tool not in agent.tools]
            if agent.type == "session_manager"
            else []
        )
        for index, source in enumerate([*agent.tools, *built_in]):
            with self.crew.problems.at("agents", name, "tools", index):
                spec = self.crew.spec_at(source)
                if spec.name in specs or spec.name in ACTIONS or spec.name.startswith(TRANSFER):
                    raise CrewError(f'the tool name "{spec.name}" is taken. Rename the tool.')
                specs[spec.name] = spec
        for action, written in (
            knowledge.config.actions.items() if knowledge and agent.type != "custom" else ()
        ):
            if action in specs:
                specs[action] = _as_described(
                    specs[action], written.description, written.parameters, written.required
                )
            elif action not in (*ACTIONS, *_DONE_FOR_IT) and knowledge and not agent.mcp_servers:
                message = (
                    f'the action has no handler. Add a function "{action}" to the tools of agent "{name}".'
                )
                knowledge.problems.add(
                    ("actions", action), message + (nearest(action, specs) if specs else "")
                )
        return list(specs.values())

    def _output(self, name: str, agent: AgentFile) -> Json:
        with self.crew.problems.at("agents", name, "output_type"):
            written = agent.output_type
            if isinstance(written, str) and written.endswith(".json"):
                text = read_text(self.crew.folder / written, limits.CREW_FILE_BYTES)
                return {"output_schema": _checked_schema(text)}
            if not isinstance(written, str):
                return {} if written is None else {"output_schema": _checked_schema(written)}
            found = self.crew.code.resolve(written)
            if isinstance(found, type) and issubclass(found, BaseModel):
                return {"output_schema": found.model_json_schema(), "output_class": written}
            return {"output_schema": _checked_schema(found)}
        return {}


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


def _as_described(
    spec: ToolSpec, description: str, parameters: dict[str, str], required: list[str]
) -> ToolSpec:
    """The tool, worded as its action is in the knowledge. Its function still decides what it takes."""
    properties = {
        name: {**rule, "description": parameters[name]} if name in parameters else rule
        for name, rule in spec.parameters.get("properties", {}).items()
    }
    needed = list(dict.fromkeys([*spec.parameters.get("required", []), *required]))
    return spec.model_copy(
        update={
            "description": description or spec.description,
            "parameters": {**spec.parameters, "properties": properties},
            "required": needed,
        }
    )
