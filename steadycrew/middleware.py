"""The built-in middleware. A crew file names these as metrics, tenant_isolation, circuit_breaker and opentelemetry."""

from steadycrew.activities.middleware import (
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
