"""Metrics, through Temporal's own meter, and spans, where the process has set OpenTelemetry up."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from temporalio import activity

from steadycrew.core.wire.money import Spend


def tracing_is_set_up() -> bool:
    trace = sys.modules.get("opentelemetry.trace")
    if trace is None:
        return False
    return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider)


def span(name: str, attributes: dict[str, str]) -> AbstractContextManager[Any]:
    if not tracing_is_set_up():
        return nullcontext()
    from opentelemetry import trace

    # An exception's text may hold a secret.
    tracer = trace.get_tracer("steadycrew")
    return tracer.start_as_current_span(
        name, attributes=attributes, record_exception=False, set_status_on_exception=False
    )


def count(metric: str, amount: int = 1, **labels: str) -> None:
    if activity.in_activity():
        activity.metric_meter().create_counter(f"steadycrew_{metric}").add(amount, labels)


def observe(metric: str, milliseconds: float, **labels: str) -> None:
    if activity.in_activity():
        activity.metric_meter().create_histogram(f"steadycrew_{metric}", unit="ms").record(
            int(milliseconds), labels
        )


def count_model_call(crew: str, agent: str, model: str, spend: Spend) -> None:
    labels = {"crew": crew, "agent": agent, "model": model}
    count("model_calls", 1, **labels)
    count("tokens", spend.input, direction="input", **labels)
    count("tokens", spend.output, direction="output", **labels)
    count("model_cost_nanousd", spend.cost, **labels)
