"""Checking that the servers, the workers and the keys are fit to run turns."""

from __future__ import annotations

import re
from collections.abc import Iterator
from datetime import timedelta
from typing import Literal

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.service import RPCError, RPCStatusCode

from steadycrew.client.admin.keys import findings_on_keys
from steadycrew.client.connections import Connections
from steadycrew.core.base import Frozen, Json
from steadycrew.core.errors import UsageError
from steadycrew.core.wire.stored import CrewInfo, WorkerReport
from steadycrew.store.connection import Connection
from steadycrew.store.crew.workers import PRESENT_SECONDS

Status = Literal["ok", "warning", "failed"]
_REQUEST_TIMEOUT = timedelta(seconds=10)
_OLDEST_REDIS = (6, 2)


class Check(Frozen):
    """One finding. Unless its status is `ok`, `detail` also says what to do."""

    name: str
    status: Status
    detail: str


def _check(name: str, status: Status, detail: str) -> Check:
    return Check(name=name, status=status, detail=detail)


async def examine(connections: Connections) -> list[Check]:
    checks = [await _check_temporal(connections), *await _check_redis(connections.store.connection)]
    checks += [_check("encryption keys", *found) async for found in findings_on_keys(connections)]
    crews = await connections.store.crews.all()
    if not crews:
        checks.append(_check("workers", "warning", "No crew has been served. Run `steadycrew worker CREW`."))
    for info in crews.values():
        checks += _check_crew(info, await connections.store.crews.workers(info.name))
        for report, age in await connections.store.workers(info.name).reports():
            name = f"worker {report.process} of {info.name}"
            checks += [_check(name, status, detail) for status, detail in _worker_faults(report, age)]
        try:
            await connections.namespaces.check_crew(info.name)
        except UsageError as error:
            checks.append(_check(f"namespace of {info.name}", "failed", error.message))
    return checks


def _worker_faults(report: WorkerReport, age: float) -> Iterator[tuple[Status, str]]:
    if age >= PRESENT_SECONDS:
        yield (
            "warning",
            f"It has been silent for {age:.0f} s: it is cut off from Redis, frozen or dead. Other workers"
            " take its turns over. See its log.",
        )
        return
    if not report.reaches_temporal:
        yield "failed", "It is cut off from Temporal, and gets no work. Check its network and credentials."
    if report.starved or report.hung:
        sentences = ["It is starved of threads."] if report.starved else []
        if report.hung:
            hung = ", ".join(f"{count} of {tool}" for tool, count in report.hung.items())
            sentences.append(f"Calls that passed their time limit still hold threads: {hung}.")
        sentences.append("Give the tools' own requests a timeout, and restart the worker.")
        yield "failed" if report.starved else "warning", " ".join(sentences)


def _check_crew(info: CrewInfo, workers: int) -> Iterator[Check]:
    name = f"workers of {info.name}"
    if workers:
        yield _check(name, "ok", f"{workers} live. The newest is on version {info.version}.")
    else:
        yield _check(name, "warning", "None is live, so its turns wait. Run `steadycrew worker CREW`.")
    name = f"key of {info.name}"
    for variable, is_set in info.key_variables.items():
        if is_set:
            yield _check(name, "ok", f"{variable} is set on its newest worker.")
        else:
            detail = f"{variable} is not set on its newest worker. Set it there, and restart the worker."
            yield _check(name, "failed" if workers else "warning", detail)


async def _check_temporal(connections: Connections) -> Check:
    client = connections.temporal
    where = f"{client.service_client.config.target_host}, namespace {client.namespace}"
    request = DescribeNamespaceRequest(namespace=client.namespace)
    try:
        described = await client.workflow_service.describe_namespace(request, timeout=_REQUEST_TIMEOUT)
    except RPCError as error:
        # An account may be allowed to run workflows and not to describe their namespace.
        status: Status = "warning" if error.status == RPCStatusCode.PERMISSION_DENIED else "failed"
        return _check("temporal", status, f"{where} won't describe itself: {error.message}")
    days = described.config.workflow_execution_retention_ttl.seconds / 86400
    unit = "day" if days == 1 else "days"
    return _check("temporal", "ok", f"{where}. It keeps closed turns for {days:g} {unit}.")


async def _check_redis(redis: Connection) -> list[Check]:
    info: Json = {}
    for part in ("server", "persistence", "memory"):
        info |= await redis.report("INFO", part)
    sync = (await redis.report("CONFIG GET", "appendfsync")).get("appendfsync")
    return [
        _check("redis", *_version(redis.address, info)),
        _check("redis persistence", *_persistence(info.get("aof_enabled"), sync)),
        _check("redis eviction", *_eviction(info.get("maxmemory_policy"))),
    ]


def _version(address: str, info: Json) -> tuple[Status, str]:
    # Valkey gives its own version, and as `redis_version` that of the Redis which it is compatible with.
    name = "Valkey" if "valkey_version" in info else "Redis"
    version = str(info.get(f"{name.lower()}_version", ""))
    needed = "Redis {}.{} or later, or Valkey".format(*_OLDEST_REDIS)
    if not (numbers := re.match(r"(\d+)\.(\d+)", version)):
        return "warning", f"{address} doesn't say its version. Check in its console that it is {needed}."
    if (int(numbers[1]), int(numbers[2])) < _OLDEST_REDIS:
        return "failed", f"{address} is {name} {version}, which is too old. Upgrade to {needed}."
    return "ok", f"{address}, {name} {version}."


def _persistence(aof_enabled: int | None, sync: str | None) -> tuple[Status, str]:
    if aof_enabled == 0:
        return "failed", "The append-only file is off, so a restart loses recorded calls. Set appendonly yes."
    if sync == "always":
        return "ok", "The append-only file is synced on every write."
    if sync:
        risk = "a power cut can lose the last records, and repeat their calls"
        return "warning", f"appendfsync is {sync}, so {risk}. Set it to always."
    return "warning", "The host doesn't say how often it syncs. Check there that every write is kept."


def _eviction(policy: str | None) -> tuple[Status, str]:
    if policy == "noeviction":
        return "ok", "noeviction."
    if policy:
        return "failed", f"The policy {policy} can drop a turn's data. Set maxmemory-policy noeviction."
    return "warning", "The host doesn't say. Check in its console that the policy is noeviction."
