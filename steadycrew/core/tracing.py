"""OpenTelemetry spans, if the process has set OpenTelemetry up. It is never imported otherwise."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any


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
