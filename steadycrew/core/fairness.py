"""Sharing busy workers between tenants."""

from __future__ import annotations

from temporalio.common import Priority

from steadycrew.core.base import digest


def fair_share(tenant_id: str | None) -> Priority:
    """Temporal serves a backlog evenly between fairness keys. An id can be too long to be one itself."""
    return Priority(fairness_key=digest(tenant_id)) if tenant_id else Priority()
