"""The built-in middleware: metrics, tenant_isolation, circuit_breaker and opentelemetry in a crew file."""

from steadycrew.activities.middleware.builtin import (
    CircuitBreakerMiddleware,
    MetricsCollector,
    MetricsMiddleware,
    OpenTelemetryMiddleware,
    TenantIsolationMiddleware,
)

__all__ = [
    "CircuitBreakerMiddleware",
    "MetricsCollector",
    "MetricsMiddleware",
    "OpenTelemetryMiddleware",
    "TenantIsolationMiddleware",
]
