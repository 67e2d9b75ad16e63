"""The settings for models, retries, timeouts, limits, slots and sessions."""

from __future__ import annotations

from datetime import timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    TypeAdapter,
    ValidationError,
)

from steadycrew.core.base import Json
from steadycrew.core.settings.guardrail import Guardrail

_YEAR = 366 * 86400


def _seconds(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("give seconds, or a duration such as PT5M or 00:05:00")
    if not isinstance(value, str):
        return value
    try:
        return float(value)
    except ValueError:
        pass
    try:
        return TypeAdapter(timedelta).validate_python(value).total_seconds()
    except ValidationError:
        raise ValueError(f'"{value}" is no duration. Give seconds, PT5M or 00:05:00') from None


def shorthand(key: str) -> BeforeValidator:
    """Let plain text stand for a mapping with the one key."""
    return BeforeValidator(lambda value: {key: value} if isinstance(value, str) else value)


_DURATION = BeforeValidator(_seconds, json_schema_input_type=float | str)
# Two kinds of duration, in seconds. `Seconds` may be zero, and a `Period` may not.
Seconds = Annotated[float, Field(ge=0, le=10 * _YEAR), _DURATION]
Period = Annotated[float, Field(gt=0, le=10 * _YEAR), _DURATION]
Count = Annotated[int, Field(ge=1)]
# Redis adds up spending in Lua, as billionths of a dollar. Lua's numbers are doubles, which hold those
# exactly only up to nine million dollars.
Usd = Annotated[Decimal, Field(ge=0, le=9_000_000)]


# The base of every section. A plan's version is a hash of its JSON, so adding a field to a section that the
# plan holds changes the version of every crew.
class Setting(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", populate_by_name=True)


class PluginSettings(Setting):
    """An object of your own. `use` is its "module:attr" path, and `with` holds a class's arguments."""

    use: str
    arguments: Json = Field({}, alias="with")


Plugin = Annotated[PluginSettings, shorthand("use")]


class Price(Setting):
    input_per_million_usd: Usd
    output_per_million_usd: Usd


class ModelSettings(Setting):
    """A model, as provider:name, and how to reach it."""

    name: Annotated[str, Field(min_length=1)]
    base_url: str | None = None
    # The name of the environment variable that holds the key.
    api_key_env: str | None = None
    # Passed on to the provider's LangChain client.
    params: Json = {}
    price: Price | None = None
    fallbacks: list[Annotated[ModelSettings, shorthand("name")]] = []

    def with_fallbacks(self) -> list[ModelSettings]:
        return [self, *(model for fallback in self.fallbacks for model in fallback.with_fallbacks())]


Model = Annotated[ModelSettings, shorthand("name")]


class Retry(Setting):
    """How failures of a provider or a tool are retried. Dead workers and outages are not counted."""

    max_attempts: Count = 8
    initial_interval: Seconds = 1.0
    backoff_factor: Annotated[float, Field(ge=1, le=100)] = 2.0
    max_interval: Seconds = 60.0
    jitter: bool = True


class Timeouts(Setting):
    """Time limits, in seconds. Null means no limit."""

    llm_call_seconds: Period | None = 120.0
    tool_call_seconds: Period | None = 60.0
    # For a whole turn, from when it has its session. Waits for approval count.
    total_request_seconds: Period | None = None
    # For reading one knowledge file.
    file_io_seconds: Period | None = 30.0
    # For one call to the user's own session store.
    persistence_seconds: Period | None = 10.0


class Limits(Setting):
    # Model calls, tool calls and graph steps in one turn, or in one item of a map.
    max_steps: Count = 100
    # How much of a tool's result the model is shown.
    max_tool_result_chars: Annotated[int, Field(ge=100)] = 32_000
    # Past this many events in Temporal's history, the workflow continues as new.
    max_history_events: Annotated[int, Field(ge=1, le=10_000)] = 2_000
    # How long Redis keeps a finished turn, and so how long it can be retried.
    retention_seconds: Period = 7 * 86400.0


class Retention(Setting):
    """How long to keep what outlasts a turn, in seconds. Null keeps it."""

    # An audit event, from when it was logged.
    audit_seconds: Period | None = None
    # The report of a day's or a month's spend, from when that ended.
    spend_seconds: Period | None = None
    # A turn's history in Temporal, from when it ended. Temporal's namespace has a retention of its own too.
    history_seconds: Period | None = None
    # A version of the crew that no turn uses, from when it was last served.
    version_seconds: Period | None = None


class Budget(Setting):
    max_tokens: Count = 4096


class TierBudgets(Setting):
    turn: Budget = Budget()
    session: Budget = Budget()
    long_term: Budget = Budget()


class SlotSettings(Setting):
    """Token budgets for slots, and how to choose the slots to evict when a budget is exceeded."""

    shared_slots: Budget = Budget()
    agent_slots: Budget = Budget()
    tiered_slots: TierBudgets = TierBudgets()
    # A plan holds only the name or the path, since a plug-in's arguments may be secrets.
    eviction_strategy: Annotated[
        Annotated[str, Tag("text")] | Annotated[PluginSettings, Tag("mapping")],
        Discriminator(lambda value: "mapping" if isinstance(value, dict | PluginSettings) else "text"),
    ] = "lru"
    token_counter: Plugin | None = None

    @property
    def eviction(self) -> PluginSettings:
        """`eviction_strategy`, in whichever form it was written."""
        written = self.eviction_strategy
        return PluginSettings.model_validate({"use": written}) if isinstance(written, str) else written


class SessionSettings(Setting):
    enabled: bool = True
    # What a turn does while another one runs in its session.
    on_busy: Literal["queue", "reject", "interrupt"] = "queue"
    # How much of the past an agent sees. The next two fields give the size of the window.
    memory: Literal["window", "buffer", "summary"] = "window"
    max_turns: Count = 100
    max_tokens: Count = 64_000
    ttl_seconds: Period | None = None
    # How many of the user's memories go into prompts.
    inject_memories: Annotated[int, Field(ge=0, le=100)] = 10
    embeddings: Plugin | None = None
    store: Plugin | None = None


class Guardrails(Setting):
    input: list[Guardrail] = []
    output: list[Guardrail] = []
