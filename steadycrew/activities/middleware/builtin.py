"""The built-in middleware."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from typing import Any, Protocol

from langchain_core.runnables import RunnableConfig

from steadycrew.activities import metrics
from steadycrew.activities.middleware.chain import current_step
from steadycrew.authoring.agents import AgentMiddleware, AgentResponse, OrchestratorState
from steadycrew.core.base import digest
from steadycrew.core.errors import (
    BudgetExceededError,
    CircuitBreakerOpenError,
    CrewError,
    GuardrailError,
    TenantIsolationError,
    TurnCancelledError,
)
from steadycrew.core.wire.steps import LeaveStep

Config = RunnableConfig | None
# These errors don't count as failures of the agent for its circuit breaker.
_NOT_ITS_FAULT = (TurnCancelledError, CircuitBreakerOpenError, GuardrailError, BudgetExceededError)


def _metadata(config: Config) -> Mapping[str, Any]:
    return (config or {}).get("metadata") or {}


def _started_at(config: Config) -> float:
    return float(_metadata(config).get("started_at", time.time()))


class MetricsCollector(Protocol):
    def record(
        self, agent_name: str, seconds: float, token_usage: Mapping[str, int] | None, error: Exception | None
    ) -> None: ...


class MetricsMiddleware(AgentMiddleware):
    """Reports each run of an agent to the worker's metrics, and to your `collector` if you give one."""

    def __init__(self, collector: MetricsCollector | None = None) -> None:
        self._collector = collector

    async def after_invoke(
        self, agent_name: str, state: OrchestratorState, response: AgentResponse, config: Config
    ) -> AgentResponse:
        self._record(agent_name, config, response.token_usage, None)
        return response

    async def on_error(
        self, agent_name: str, state: OrchestratorState, error: Exception, config: Config
    ) -> None:
        self._record(agent_name, config, None, error)

    def _record(
        self, agent: str, config: Config, usage: Mapping[str, int] | None, error: Exception | None
    ) -> None:
        seconds = max(0.0, time.time() - _started_at(config))
        labels = {"crew": current_step.get().ticket.crew, "agent": agent}
        metrics.count("agent_runs", 1, outcome=type(error).__name__ if error else "ok", **labels)
        metrics.observe("agent_duration", seconds * 1000, **labels)
        if self._collector:
            self._collector.record(agent, seconds, usage, error)


class TenantIsolationMiddleware(AgentMiddleware):
    """Fails an agent that tries to set `session_id`, `user_id` or `tenant_id` as a slot."""

    async def after_invoke(
        self, agent_name: str, state: OrchestratorState, response: AgentResponse, config: Config
    ) -> AgentResponse:
        for key in ("session_id", "user_id", "tenant_id"):
            if key in response.slots_update:
                raise TenantIsolationError(
                    f'Agent "{agent_name}" tried to set {key} in slots_update. Use another key.'
                )
        return response


class CircuitBreakerMiddleware(AgentMiddleware):
    """After `failure_threshold` failures in a row, on any workers, refuses the agent for a while."""

    def __init__(
        self, failure_threshold: int = 5, recovery_timeout: float = 60.0, half_open_max_calls: int = 1
    ) -> None:
        if min(failure_threshold, half_open_max_calls) < 1 or recovery_timeout <= 0:
            raise ValueError("the breaker's settings must all be positive")
        self._threshold = failure_threshold
        self._recovery = recovery_timeout
        self._probes = half_open_max_calls

    async def before_invoke(
        self, agent_name: str, state: OrchestratorState, config: Config
    ) -> OrchestratorState:
        step, visit = current_step.get(), _metadata(config)["visit"]
        if step.ticket.fork:  # A fork neither heeds the breaker nor counts for it.
            return state
        if wait := await step.store.breakers.admit(
            step.ticket.crew, agent_name, visit, self._recovery, self._probes
        ):
            raise CircuitBreakerOpenError(
                f'Agent "{agent_name}" has failed {self._threshold} times in a row, so its breaker is open.'
                f" Retry the turn in {math.ceil(wait)} s."
            )
        return state

    async def after_invoke(
        self, agent_name: str, state: OrchestratorState, response: AgentResponse, config: Config
    ) -> AgentResponse:
        step = current_step.get()
        if not step.ticket.fork:
            await step.store.breakers.succeeded(step.ticket.crew, agent_name, self._recovery)
        return response

    async def on_error(
        self, agent_name: str, state: OrchestratorState, error: Exception, config: Config
    ) -> None:
        step, visit = current_step.get(), _metadata(config)["visit"]
        if step.ticket.fork:
            return
        # There is no start time if a later middleware refused the request, so that the agent never ran.
        ran = "started_at" in _metadata(config)
        bystander = isinstance(step.step, LeaveStep) and step.step.bystander
        if isinstance(error, _NOT_ITS_FAULT) or bystander or not ran:
            await step.store.breakers.abandoned(step.ticket.crew, agent_name, visit)
        else:
            # Each retry of a turn fails under a step id of its own, and counts anew.
            failure = digest(step.ticket.turn_id, step.step.id)
            await step.store.breakers.failed(step.ticket.crew, agent_name, visit, failure, self._threshold)


class OpenTelemetryMiddleware(AgentMiddleware):
    """A span for each run of an agent. It is made at the end, since the run may begin on another worker."""

    def __init__(self) -> None:
        try:
            from opentelemetry import trace
        except ImportError:
            raise CrewError("the opentelemetry middleware needs steadycrew[otel]. Install it.") from None
        self._trace = trace

    async def after_invoke(
        self, agent_name: str, state: OrchestratorState, response: AgentResponse, config: Config
    ) -> AgentResponse:
        usage = {f"gen_ai.usage.{name}": count for name, count in (response.token_usage or {}).items()}
        self._span(agent_name, state, config, usage).end()
        return response

    async def on_error(
        self, agent_name: str, state: OrchestratorState, error: Exception, config: Config
    ) -> None:
        span = self._span(agent_name, state, config, {"error.type": type(error).__name__})
        span.set_status(self._trace.StatusCode.ERROR)
        span.end()

    def _span(
        self, agent: str, state: OrchestratorState, config: Config, attributes: Mapping[str, Any]
    ) -> Any:
        fields = {"gen_ai.agent.name": agent, "steadycrew.turn_id": state.get("request_id", ""), **attributes}
        tracer = self._trace.get_tracer("steadycrew")
        return tracer.start_span(
            f"invoke_agent {agent}", attributes=fields, start_time=int(_started_at(config) * 1e9)
        )
