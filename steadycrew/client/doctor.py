"""Checking that the servers, the workers and the keys are fit to run turns."""

from __future__ import annotations

from typing import Literal

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.service import RPCError

from steadycrew.client.links import Links
from steadycrew.core.base import Frozen
from steadycrew.store.connection import Connection


class Check(Frozen):
    name: str
    status: Literal["ok", "warning", "failed"]
    detail: str


async def examine(links: Links) -> list[Check]:
    checks = [await _temporal(links), *await _redis(links.store.connection)]
    crews = await links.store.crews.all()
    if not crews:
        checks.append(
            Check(
                name="workers",
                status="warning",
                detail="No crew has been served yet. Run `steadycrew worker CREW`.",
            )
        )
    for name, info in crews.items():
        count = await links.store.crews.workers(name)
        detail = (
            f"{count} live, on version {info.version}."
            if count
            else "None is live, so its turns wait. Run `steadycrew worker`."
        )
        checks.append(Check(name=f"workers of {name}", status="ok" if count else "warning", detail=detail))
        for variable, is_set in info.key_variables.items():
            detail = (
                f"{variable} is set on its newest worker."
                if is_set
                else f"{variable} is not set on its newest worker. Set it there."
            )
            checks.append(
                Check(
                    name=f"key of {name}",
                    status="ok" if is_set else "failed" if count else "warning",
                    detail=detail,
                )
            )
    return checks


async def _temporal(links: Links) -> Check:
    client = links.temporal
    where = f"{client.service_client.config.target_host}, namespace {client.namespace}"
    try:
        described = await client.workflow_service.describe_namespace(
            DescribeNamespaceRequest(namespace=client.namespace)
        )
    except RPCError as error:
        return Check(
            name="temporal", status="warning", detail=f"{where} won't describe itself: {error.message}"
        )
    days = described.config.workflow_execution_retention_ttl.seconds / 86400
    return Check(name="temporal", status="ok", detail=f"{where}. It keeps closed turns for {days:g} days.")


async def _redis(redis: Connection) -> list[Check]:
    server, persistence, memory = [
        await redis.report("INFO", part) for part in ("server", "persistence", "memory")
    ]
    checks = [
        Check(
            name="redis",
            status="ok",
            detail=f"{redis.address}, version {server.get('redis_version', 'unknown')}.",
        )
    ]
    sync = (await redis.report("CONFIG GET", "appendfsync")).get("appendfsync")
    if "aof_enabled" in persistence and not persistence["aof_enabled"]:
        saved = (
            "failed",
            "The append-only file is off, so a restart loses recorded calls. Set appendonly yes.",
        )
    elif sync == "always":
        saved = ("ok", "The append-only file is synced on every write.")
    elif sync:
        saved = (
            "warning",
            f"appendfsync is {sync}, so a power cut can lose the last records, and repeat their calls. Set it to always.",
        )
    else:
        saved = (
            "warning",
            "The host doesn't say how often it syncs. Check in its console that every write is kept.",
        )
    policy = memory.get("maxmemory_policy")
    if policy == "noeviction":
        evicts = ("ok", "noeviction.")
    elif policy:
        evicts = ("failed", f"The policy {policy} can drop a turn's data. Set maxmemory-policy noeviction.")
    else:
        evicts = ("warning", "The host doesn't say. Check in its console that the policy is noeviction.")
    named = {"redis persistence": saved, "redis eviction": evicts}
    return checks + [
        Check.model_validate({"name": name, "status": status, "detail": detail})
        for name, (status, detail) in named.items()
    ]
