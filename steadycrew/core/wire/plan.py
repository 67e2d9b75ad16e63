"""The plan: what every form of crew compiles to, and what a turn is pinned to."""

from __future__ import annotations

from functools import cached_property
from typing import Annotated, Any, Literal, get_args

from pydantic import Field

from steadycrew.core.base import Frozen, Json, digest, stored_as
from steadycrew.core.settings.conditions import Condition, Predicate, leaves
from steadycrew.core.settings.notify import EventType
from steadycrew.core.settings.policy import Policy
from steadycrew.core.settings.schedules import ScheduleSettings
from steadycrew.core.settings.sections import (
    Guardrails,
    Limits,
    ModelSettings,
    Retention,
    Retry,
    SessionSettings,
    SlotSettings,
    Timeouts,
)

# The two ends of every pipeline.
START, END = "start", "end"
# The `next_agent` with which an agent gives its reply to the user, and not to its caller.
END_OF_TURN = "__end__"
# The name of a model, or the path of an agent, that `load_crew` was given as an object.
BOUND = "<bound>"
SCRIPTED = "scripted"

# How the interpreter runs a node: as a model-and-tools loop, a LangGraph graph, or a pipeline ("flow").
NodeKind = Literal["loop", "graph", "flow"]
Role = Literal["llm", "supervisor", "session_manager", "custom", "graph", "team"]
# Two fields of `limits`, and one of `session`.
LlmLimit = Literal["max_steps", "max_tool_result_chars", "max_tokens"]


class ToolSpec(Frozen):
    name: str
    description: str = ""
    parameters: Json = {}
    # Where a worker finds it: a built-in's name, `module:attr`, or `mcp:server/tool`.
    source: str = ""
    required: list[str] = []


class KnowledgeModule(Frozen):
    description: str = ""
    text: str
    dependencies: list[str] = []
    triggers: list[str] = []


class Node(Frozen):
    """An agent or a team."""

    name: str
    role: Role
    description: str = ""
    prompt: str = ""
    model: ModelSettings | None = None
    tools: list[ToolSpec] = []
    mcp_servers: list[str] = []
    # The agents that it may hand work to.
    targets: list[str] = []
    return_direct: bool = False
    reply_format: Literal["tools", "tags", "structured"] = "tools"
    max_passes: int | None = None
    max_consecutive_errors: int = 3
    max_history_tokens: int | None = None
    knowledge: dict[str, KnowledgeModule] = {}
    output_schema: Json | None = None
    output_class: str | None = None
    # The import path of a custom agent's handler, or of a graph.
    code: str | None = None
    map_input: str | None = None
    map_output: str | None = None
    # Labels a graph's first step in the Temporal UI.
    first_nodes: str = ""
    guardrails: Guardrails = Guardrails()
    has_middleware: bool = False

    @property
    def kind(self) -> NodeKind:
        return "flow" if self.role == "team" else "graph" if self.role in ("custom", "graph") else "loop"

    @property
    def has_entry_and_exit_steps(self) -> bool:
        """Middleware and guardrails run in steps of their own, before and after the agent."""
        return self.has_middleware or bool(self.guardrails.input or self.guardrails.output)


class Sink(Frozen):
    """Where a file or callable connection delivers."""

    path: str | None = None
    template: str | None = None
    encoding: str = "utf-8"
    callable: str | None = None
    arguments: Json = {}


class Edge(Frozen):
    source: str
    target: str
    label: str | None = None
    # The value starts the target, is added to the target's next prompt, or skips on to the target's edges.
    mode: Literal["run", "context", "forward"] = "run"
    # Checked in this order: whether to end the pipeline, whether to close this edge for good, and, once the
    # value is transformed, whether it may cross.
    exit_condition: Condition | None = None
    stop_condition: Condition | None = None
    transform: str | None = None
    condition: Condition | None = None
    delay: float = 0.0
    priority: int = 0
    # It starts a side branch, whose value is not the pipeline's result.
    aside: bool = False
    sink: Sink | None = None

    @property
    def conditions(self) -> list[Condition]:
        return leaves(self.exit_condition) + leaves(self.stop_condition) + leaves(self.condition)

    @property
    def runs_code(self) -> bool:
        return bool(self.transform or self.sink) or any(isinstance(c, Predicate) for c in self.conditions)

    @property
    def plain(self) -> bool:
        """Whether the workflow can follow the edge by itself, with no activity."""
        return not (self.conditions or self.runs_code)


class Stage(Frozen):
    """A step of a pipeline. It runs the node `target`, maps the pipeline `target`, or joins `inputs`."""

    id: str
    kind: Literal["agent", "map", "join"] = "agent"
    target: str = ""
    label: str | None = None
    shared_prompt: str | None = None
    template: str | None = None
    timeout: float | None = None
    retries: int = 0
    retry_delay: float = 0.0
    concurrency: int = 10
    collect_errors: bool = False
    inputs: list[str] = []
    reducer: str | None = None
    initial: Any = None


class Pipeline(Frozen):
    """A crew's own pipeline, a team, or the inside of a map."""

    stages: list[Stage]
    edges: list[Edge]
    # It is the part of a pipeline that a map runs for each item.
    per_item: bool = False

    @cached_property
    def positions(self) -> dict[str, int]:
        return {stage.id: position for position, stage in enumerate(self.stages)}

    def stage(self, stage_id: str) -> Stage:
        return self.stages[self.positions[stage_id]]

    @cached_property
    def _edges_by_source(self) -> dict[str, list[tuple[int, Edge]]]:
        ways: dict[str, list[tuple[int, Edge]]] = {}
        for index, edge in sorted(enumerate(self.edges), key=lambda pair: pair[1].priority):
            ways.setdefault(edge.source, []).append((index, edge))
        return ways

    def edges_from(self, stage_id: str) -> list[tuple[int, Edge]]:
        """In order of priority, each with its index in `edges`."""
        return self._edges_by_source.get(stage_id, [])

    def reachable(self, origins: list[str], avoiding: str | None = None) -> set[str]:
        """`origins`, and every stage that a value can reach from them without passing `avoiding`."""
        found, frontier = set(), list(origins)
        while frontier:
            stage_id = frontier.pop()
            if stage_id not in found and stage_id != avoiding:
                found.add(stage_id)
                frontier += [edge.target for _, edge in self.edges_from(stage_id) if edge.mode != "context"]
        return found


class NodeOutline(Frozen):
    """What the interpreter needs of one node."""

    kind: NodeKind = "loop"
    has_entry_and_exit_steps: Annotated[bool, stored_as("hooked")] = False
    guards_output: Annotated[bool, stored_as("muted")] = False
    return_direct: bool = False
    first_nodes: str = ""
    # It is a graph that only its own recursion limit holds, and a whole run of it is one of the turn's steps.
    runs_as_one_step: bool = False


class Outline(Frozen):
    """What the interpreter needs of a plan: its shape, with no prompts, tools or knowledge."""

    entry: str
    nodes: dict[str, NodeOutline]
    pipelines: Annotated[dict[str, Pipeline], stored_as("flows")] = {}
    has_guardrails: Annotated[bool, stored_as("guarded")] = False
    guards_output: Annotated[bool, stored_as("muted")] = False
    max_steps: int
    max_history_events: int
    total_seconds: float | None = None
    local_steps: bool = False
    # The worker that opens a turn sets these two. An earlier release sets neither, so its histories replay.
    quick_starts: bool = False
    has_slow_model: bool = False


class Plan(Frozen):
    """All that a turn needs of its crew, other than Python objects."""

    name: str
    description: str = ""
    entry: str
    # By name, or by `name@stage` for an agent to which one stage of a pipeline gives more tools.
    nodes: dict[str, Node]
    pipelines: Annotated[dict[str, Pipeline], stored_as("flows")] = {}
    # Who goes on after a custom agent that names no `next_agent`.
    default_return: str | None = None
    policy: Policy = Policy()
    limits: Limits = Limits()
    retry: Retry = Retry()
    timeout: Timeouts = Timeouts()
    slots: SlotSettings = SlotSettings()
    session: SessionSettings = SessionSettings()
    guardrails: Guardrails = Guardrails()
    knowledge_tokens: int = 8192
    model: ModelSettings | None = None
    script: Json | None = None
    # A verified task's settings, under the key `pse`. Other crews have none.
    options: Json = {}
    local_steps: bool = False
    # True for a crew that `steadycrew run` loaded with another model or the script. Only that command's own
    # turns use such a plan. It never becomes the default for other clients.
    trial: bool = False
    # The limits for which the crew file gives the very value that is their default. See `holds_in_graphs`.
    stated_defaults: list[LlmLimit] = Field([], exclude_if=lambda names: not names)
    schedules: dict[str, ScheduleSettings] = Field({}, exclude_if=lambda named: not named)
    # The events that each webhook is told of, by its `Webhook.id`.
    notify: dict[str, list[EventType]] = Field({}, exclude_if=lambda webhooks: not webhooks)
    retention: Retention = Field(Retention(), exclude_if=lambda kept: kept == Retention())

    @cached_property
    def version(self) -> str:
        return digest(self.model_dump_json(), length=12)

    def edited(self, **changes: Any) -> Plan:
        """A changed copy. `model_copy` would carry the cached version along."""
        return Plan(**{**{name: getattr(self, name) for name in Plan.model_fields}, **changes})

    @property
    def is_verified_task(self) -> bool:
        return "pse" in self.options

    def holds_in_graphs(self, limit: LlmLimit) -> bool:
        """The defaults of these limits are for `llm` agents. A graph is held only to a stated one."""
        section = self.session if limit == "max_tokens" else self.limits
        return limit in self.stated_defaults or not is_default(section, limit)

    @property
    def guards_input(self) -> bool:
        return bool(self.guardrails.input or self.nodes[self.entry].guardrails.input)

    @cached_property
    def outline(self) -> Outline:
        nodes = {
            key: NodeOutline(
                kind=node.kind,
                has_entry_and_exit_steps=node.has_entry_and_exit_steps,
                guards_output=bool(node.guardrails.output),
                return_direct=node.return_direct,
                first_nodes=node.first_nodes,
                runs_as_one_step=node.role == "graph" and not self.holds_in_graphs("max_steps"),
            )
            for key, node in self.nodes.items()
        }
        return Outline(
            entry=self.entry,
            nodes=nodes,
            pipelines=self.pipelines,
            has_guardrails=bool(self.guardrails.input or self.guardrails.output),
            guards_output=bool(self.guardrails.output),
            max_steps=self.limits.max_steps,
            max_history_events=self.limits.max_history_events,
            total_seconds=self.timeout.total_request_seconds,
            local_steps=self.local_steps,
        )


def is_default(section: Limits | SessionSettings, limit: LlmLimit) -> bool:
    return bool(getattr(section, limit) == type(section).model_fields[limit].default)


def stated_defaults(limits: Limits, session: SessionSettings) -> list[LlmLimit]:
    """For `Plan.stated_defaults`, from the sections as they were read from the crew file."""
    return [
        limit
        for section in (limits, session)
        for limit in get_args(LlmLimit)
        if limit in section.model_fields_set and is_default(section, limit)
    ]


def agent_of(node_key: str) -> str:
    return node_key.partition("@")[0]
