"""Metrics, through Temporal's own meter."""

from __future__ import annotations

from temporalio import activity

from steadycrew.core.wire.money import Spend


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
