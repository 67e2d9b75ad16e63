"""The crew file, as it is written. docs/crew-file.md describes each key.

These classes make the public JSON Schema, so their names must stay, and editors show their docstrings.
"""

from __future__ import annotations

import re
import unicodedata
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from steadycrew.core.base import Json
from steadycrew.core.settings.builtin_tools import BuiltinSettings
from steadycrew.core.settings.conditions import Condition
from steadycrew.core.settings.notify import Webhook
from steadycrew.core.settings.policy import Policy
from steadycrew.core.settings.schedules import ScheduleSettings
from steadycrew.core.settings.sections import (
    Count,
    Guardrails,
    Limits,
    Model,
    Period,
    Plugin,
    Retention,
    Retry,
    Seconds,
    SessionSettings,
    Setting,
    SlotSettings,
    Timeouts,
    shorthand,
)

_NAME = re.compile(r"[a-zA-Z][a-zA-Z0-9_-]{0,63}")
# The names that every provider accepts.
TOOL_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")


def name_fault(name: str, *, of_tool: bool = False) -> str | None:
    """The rule that `name` breaks, or None. Providers have these rules, and names reach them in tools."""
    if (TOOL_NAME if of_tool else _NAME).fullmatch(name):
        return None
    if odd := re.search(r"[^a-zA-Z0-9_-]", unicodedata.normalize("NFC", name)):
        plain = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", "_".join(name.split())))
        hint = f'. Write "{plain}"' if _NAME.fullmatch(plain) else ""
        rule = f"have only the letters a-z and A-Z, digits, _ and -, so not {odd[0]!r}{hint}"
    elif len(name) > 64:
        rule = f"have at most 64 characters, and it has {len(name)}"
    else:
        rule = "not be empty" if of_tool else "start with a letter"
    return f'"{name:.80}" can\'t be used: a name must {rule}.'


def _name(value: str, *, of_tool: bool = False) -> str:
    if fault := name_fault(value, of_tool=of_tool):
        raise ValueError(fault)
    return value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _agent_type(value: Any) -> Any:
    return "llm" if value == "native" else value


Name = Annotated[str, AfterValidator(_name)]
Names = Annotated[
    list[str], Field(min_length=1), BeforeValidator(_listed, json_schema_input_type=str | list[str])
]


class McpServer(Setting):
    """An MCP server. Give either a `command` that starts it, or the `url` at which it is running.

    `tools` picks which of its tools to offer. By default that is all of them.
    """

    command: str | None = None
    args: list[str] = []
    env: dict[str, str] = {}
    url: str | None = None
    headers: dict[str, str] = {}
    tools: list[str] | None = None
    # Put before the name of each of its tools, to keep those of two servers apart.
    prefix: str = ""

    @model_validator(mode="after")
    def _one_transport(self) -> McpServer:
        if bool(self.command) == bool(self.url):
            raise ValueError("give either a command or a url")
        return self


class PromptPart(Setting):
    # Says which of the next three fields gives the text. `reference` is a key of `prompts.system_prompts`.
    type: Literal["static", "library", "file"] = "static"
    content: str = ""
    reference: str = ""
    path: str = ""


class LibraryPrompt(Setting):
    content: str
    category: str | None = None


class PromptLibrary(Setting):
    system_prompts: dict[str, Annotated[LibraryPrompt, shorthand("content")]] = {}


class Connection(Setting):
    type: Literal["node", "file", "callable"] = "node"
    name: str | None = None
    path: str | None = None
    template: str | None = None
    encoding: str = "utf-8"
    callable: str | None = None
    kw_args: Json = {}
    connection_type: Literal["run", "context", "forward"] = "run"
    filter_condition: Condition | None = None
    stop_condition: Condition | None = None
    exit_condition: Condition | None = None
    transform: str | None = None
    delay: Seconds | None = None
    priority: int = 0
    wait_for_completion: bool = True


class ToolEntry(Setting):
    """A tool. `name` and `description` replace those that its function gives it."""

    use: str
    name: Annotated[str, AfterValidator(partial(_name, of_tool=True))] | None = None
    description: str | None = None


class AgentFile(Setting):
    name: str | None = None
    type: Annotated[
        Literal["llm", "supervisor", "session_manager", "custom", "graph", "native"],
        BeforeValidator(_agent_type),
    ] = "llm"
    description: str = ""
    model: Model | None = None
    system_prompt: Annotated[
        list[Annotated[PromptPart, shorthand("content")]],
        BeforeValidator(_listed, json_schema_input_type=str | list[str | PromptPart]),
    ] = []
    prompt_file: str | None = None
    tools: list[Annotated[ToolEntry, shorthand("use")]] = []
    mcp_servers: list[str] = []
    return_direct: bool = False
    output_type: Any = Field(None, description='A "module:Class" path to a Pydantic class, or a JSON Schema.')
    reply_format: Literal["tools", "tags", "structured"] | None = None
    knowledge_enabled: bool | None = None
    max_passes: Count | None = None
    max_consecutive_errors: Count = 3
    max_history_tokens: Count | None = None
    handler: str | None = None
    graph: str | None = None
    map_input: str | None = None
    map_output: str | None = None
    middleware: list[Plugin] = []
    guardrails: Guardrails = Guardrails()
    connections: list[Connection] = []


class TopologyEdge(Setting):
    from_agent: str
    to_agent: str


class Topology(Setting):
    edges: list[TopologyEdge] = []
    default_return: str | None = None


class KnowledgeSettings(Setting):
    enabled: bool | None = None
    base_dir: str = "llm_resources"
    max_total_tokens: Count = 8192
    loader: Plugin | None = None


class MemberSettings(Setting):
    shared_prompt: str | None = None
    member_timeout: Period | None = None
    member_retry_attempts: Annotated[int, Field(ge=0)] = 0
    member_retry_delay: Seconds = 0.0


class StepFile(MemberSettings):
    """One step of the pipeline. It runs an agent or a team.

    `concurrency` and `on_error` are only for a step that a `map` edge leads to.
    """

    id: Name
    # The agent or team to run. By default it is the one that has the step's id as its name.
    agent: str | None = None
    label: str | None = None
    prompt_template: str | None = None
    mcp_servers: list[str] = []
    concurrency: Annotated[int, Field(ge=1, le=200)] = 10
    on_error: Literal["fail", "collect"] = "fail"


class EdgeFile(Setting):
    sources: Names = Field(alias="from")
    to: Names
    label: str | None = None
    condition: Condition | None = None
    stop_condition: Condition | None = None
    exit_condition: Condition | None = None
    transform: str | None = None
    map: bool = False
    join: bool = False
    mode: Literal["run", "context", "forward"] = "run"
    # The branch runs, but its result is left out of the pipeline's.
    aside: bool = Field(False, alias="async")
    priority: int = 0
    delay: Seconds | None = None


class JoinFile(Setting):
    id: Name
    inputs: Names
    reducer: str | None = None
    initial: Any = None


# The key `graph` holds a pipeline. It has nothing to do with an agent's `graph`, which is LangGraph's.
class GraphFile(Setting):
    name: Name | None = None
    description: str = ""
    steps: Annotated[list[StepFile], Field(min_length=1)]
    edges: list[EdgeFile] = []
    joins: list[JoinFile] = []


class Member(Setting):
    name: str
    prompt_template: str | None = None


class TeamFile(MemberSettings):
    mode: Literal["sequential", "parallel"] = "sequential"
    members: Annotated[list[Annotated[Member, shorthand("name")]], Field(min_length=1)]
    description: str = ""
    return_direct: bool = False
    connections: list[Connection] = []


class VerifiedTask(Setting):
    """A Planner-Specialist-Evaluator task, in which a model's artifact is checked by your own code.

    `prompts` is the folder that holds specialist.md, and optionally planner.md and evaluator.md.
    """

    # These four are import paths of functions. docs/verified-tasks.md says what each takes and returns.
    data: str
    verify: str
    normalize: str | None = None
    render: str | None = None
    max_retries: Annotated[int, Field(ge=0, le=20)] = 3
    prompts: str = "prompts"
    use_planner: bool = True
    # The planner's tools.
    tools: list[str] = []


class Execution(Setting):
    local_steps: bool = False


class CrewFile(Setting):
    name: str | None = None
    description: str = ""
    model: Model | None = None
    entry: str | None = None
    timezone: str | None = None
    agents: dict[str, AgentFile] = {}
    topology: Topology = Topology()
    graph: GraphFile | None = None
    teams: dict[str, TeamFile] = {}
    pse: VerifiedTask | None = None
    prompts: PromptLibrary = PromptLibrary()
    policy: Policy = Policy()
    limits: Limits = Limits()
    retention: Retention = Retention()
    retry: Retry = Retry()
    timeout: Timeouts = Timeouts()
    context: SlotSettings = SlotSettings()
    session: SessionSettings = SessionSettings()
    knowledge: KnowledgeSettings = KnowledgeSettings()
    guardrails: Guardrails = Guardrails()
    middleware: list[Plugin] = []
    mcp_servers: dict[str, McpServer] = {}
    builtin_tools: BuiltinSettings = BuiltinSettings()
    python_path: list[str] = []
    execution: Execution = Execution()
    schedules: dict[str, ScheduleSettings] = {}
    notify: list[Webhook] = []


def json_schema() -> Json:
    """The JSON Schema of a crew file, for editors."""
    schema = CrewFile.model_json_schema()
    # Add the forms that Pydantic can't know of: agents as a list, and plain text in place of some mappings.
    agent = {"$ref": "#/$defs/AgentFile"}
    listed = {"type": "array", "items": {"allOf": [agent], "required": ["name"]}}
    schema["properties"]["agents"] = {"anyOf": [schema["properties"]["agents"], listed]}
    # Text fits both forms of this key, so it can't be asked to fit exactly one.
    eviction = schema["$defs"]["SlotSettings"]["properties"]["eviction_strategy"]
    eviction["anyOf"] = eviction.pop("oneOf")
    for name in ("ModelSettings", "PluginSettings", "LibraryPrompt", "Member", "ToolEntry"):
        schema["$defs"][name] = {"anyOf": [{"type": "string"}, schema["$defs"][name]]}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **schema,
        "title": "steadycrew crew file",
    }
