"""What an agent's model is told: the system prompt, and the actions on offer."""

from __future__ import annotations

from collections.abc import Sequence

from steadycrew.activities.agents.placeholders import turn_placeholders
from steadycrew.activities.context import StepContext
from steadycrew.authoring.slots import Slots
from steadycrew.core.base import Json, as_text
from steadycrew.core.wire.plan import Node, ToolSpec
from steadycrew.core.wire.steps import Step
from steadycrew.crew.compile.nodes import TRANSFER
from steadycrew.crew.templates import fill, placeholders

_SUPERVISE = (
    "You lead a team of agents. Hand each request to the agent that fits it, with a clear task. When an"
    " agent's reply answers the user, {deliver}, which delivers that reply word for word. Answer yourself"
    " only when no agent is needed.\n\nThe agents:\n{allowed_targets}"
)
_MANAGE = (
    "You look after this session's messages, its summary and the user's memories. Use your actions on them."
)
_FORMATS = {
    "tags": "Reply with one thought and one action, and nothing else:\n<thought>your reasoning</thought>\n"
    '<action type="NAME">{"parameter": "value"}</action>',
    "structured": "Reply with one JSON object, and nothing else:\n"
    '{"thought": "your reasoning", "action": "NAME", "action_params": {"parameter": "value"}}',
}


def _object(properties: Json, *required: str) -> Json:
    return {"type": "object", "properties": properties, "required": list(required)}


def _text(description: str) -> Json:
    return {"type": "string", "description": description}


def reachable(context: StepContext[Step]) -> list[str]:
    """The agents that it can hand work to. Its caller isn't one, since its reply goes there anyway."""
    return [target for target in context.node.targets if target != context.assignment.caller]


def offered(context: StepContext[Step]) -> list[ToolSpec]:
    """The agent's tools, and the actions that we add: loading knowledge, handing work on, and ending."""
    node, nodes = context.node, context.plan.nodes
    specs, by_tags = list(node.tools), node.reply_format != "tools"
    if node.knowledge:
        names = {"type": "array", "items": {"type": "string", "enum": list(node.knowledge)}}
        description = "Load knowledge into your instructions." + (
            "" if by_tags else f"\n{_listed_knowledge(node)}"
        )
        specs.append(
            ToolSpec(
                name="request_slot", description=description, parameters=_object({"slots": names}, "slots")
            )
        )
    if node.role == "supervisor" and by_tags:
        fields = {
            "next_agent": _text("Who gets the task. Leave it out to end the turn."),
            "content": _text(
                "The task, or your answer to the user. Leave both out to deliver the last agent's reply."
            ),
        }
        return [
            *specs,
            ToolSpec(
                name="decide",
                description="Hand work to an agent, or end the turn.",
                parameters=_object(fields),
            ),
        ]
    for target in reachable(context):
        description = f"Hand a task to {target}, and get its reply. {nodes[target].description}".strip()
        parameters = _object({"task": _text("What to do, with all that it needs to know.")}, "task")
        specs.append(ToolSpec(name=TRANSFER + target, description=description, parameters=parameters))
    if node.role == "supervisor":
        description = "End the turn, and deliver the last agent's reply to the user word for word."
        specs.append(ToolSpec(name="finish", description=description, parameters=_object({})))
    elif by_tags or node.role == "session_manager":
        fields = {
            "content": _text("Your reply."),
            "next_agent": _text("Who goes on, if not the agent that asked you."),
            "slots_update": {"type": "object", "description": "Values to keep, by key."},
            "slots_tier": {"type": "object", "description": "For each key: turn, session or long_term."},
        }
        specs.append(
            ToolSpec(
                name="complete", description="Give your final reply.", parameters=_object(fields, "content")
            )
        )
    return specs


def as_functions(specs: Sequence[ToolSpec]) -> list[Json]:
    return [
        {"type": "function", "function": spec.model_dump(include={"name", "description", "parameters"})}
        for spec in specs
    ]


def _listed_knowledge(node: Node) -> str:
    return "\n".join(
        f"- {name}: {module.description}"
        + (f" (use for: {', '.join(module.triggers)})" if module.triggers else "")
        for name, module in node.knowledge.items()
    )


def _listed_actions(specs: Sequence[ToolSpec]) -> str:
    return "\n".join(
        f"- {spec.name}: {spec.description} Parameters: {as_text(spec.parameters)}" for spec in specs
    )


def _template(context: StepContext[Step], node: Node, reply_format: str) -> str:
    """The agent's prompt, and after it whatever the model must know that the prompt has no place for."""
    own, parts = placeholders(node.prompt), [node.prompt]
    if node.role == "supervisor" and "allowed_targets" not in own:
        parts.append(
            _SUPERVISE.replace(
                "{deliver}", "call finish" if reply_format == "tools" else "decide with no parameters"
            )
        )
    if node.role == "session_manager" and not node.prompt:
        parts.append(_MANAGE)
    if reply_format != "tools":
        if reply_format == "structured" or "<action" not in node.prompt:
            parts.append(_FORMATS[reply_format])
        if "available_actions" not in own:
            parts.append("Your actions:\n{available_actions}")
        if node.knowledge and "available_slots" not in own:
            parts.append("Knowledge that you can request:\n{available_slots}")
    if context.head.pin and context.head.pin.memories and "_injected_memories" not in own:
        parts.append("What you remember of this user:\n{_injected_memories}")
    return "\n\n".join(filter(None, parts))


async def system_prompt(
    context: StepContext[Step],
    node: Node,
    specs: Sequence[ToolSpec] = (),
    *,
    reply_format: str = "tools",
    loaded: Sequence[str] = (),
    summary: str | None = None,
    slots: Slots | None = None,
) -> tuple[str, Slots | None]:
    """The prompt, and the slots if it had to read them, so that their use can be recorded."""
    template, pin = _template(context, node, reply_format), context.head.pin
    wanted = placeholders(template)
    values = {
        **turn_placeholders(context),
        "agent_name": node.name,
        "request_id": context.ticket.turn_id,
        "session_id": context.ticket.session_id,
        "available_actions": _listed_actions(specs) if "available_actions" in wanted else "",
        "available_slots": _listed_knowledge(node),
        "allowed_targets": "\n".join(
            f"- {name}: {context.plan.nodes[name].description}" for name in node.targets
        ),
        "capabilities": ", ".join(tool.name for tool in node.tools),
        "_injected_memories": pin.memories if pin else "",
    }
    if "message_count" in wanted:
        meta = await context.store.session(context.ticket).meta()
        values["message_count"] = str(meta.messages if meta else 0)
    if keys := [name for name in wanted if name.startswith("slots.") or name == "context_slots"]:
        slots = await context.slots() if slots is None else slots
        values |= {name: as_text(slots.get(name.removeprefix("slots."), "")) for name in keys}
        values["context_slots"] = "\n".join(
            f"- {key}: {as_text(value)}" for key, value in slots.snapshot().items()
        )
    parts = [
        fill(template, values),
        *(f"## Knowledge: {name}\n{node.knowledge[name].text}" for name in loaded),
    ]
    if summary:
        parts.append(f"A summary of the conversation so far:\n{summary}")
    if node.output_schema:
        parts.append(
            f"Your final reply must be JSON alone, and fit this schema:\n{as_text(node.output_schema)}"
        )
    return "\n\n".join(filter(None, parts)), slots
