"""Finding Temporal and Redis, and connecting to them."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.envconfig import ClientConfig
from temporalio.runtime import Runtime
from temporalio.service import RPCError, RPCStatusCode

from steadycrew.core.errors import ServerError, UsageError
from steadycrew.core.secrets import describe
from steadycrew.core.tracing import tracing_is_set_up
from steadycrew.store import Store
from steadycrew.turns.codec import with_encryption
from steadycrew.worker.local.servers import Servers, local_servers

_CONNECT_SECONDS = 10
# For the whole process, since a context variable wouldn't reach a thread that users' code starts.
_stand_ins: list[Servers] = []


@dataclass(frozen=True)
class Backends:
    temporal: Client
    store: Store
    # The address of the Temporal UI, if it is known.
    ui_url: str | None
    # Whether these are the local servers, which stop when their last user leaves.
    local: bool


@contextmanager
def standing_in(servers: Servers) -> Iterator[None]:
    """In this block, a connection that isn't given both addresses goes to `servers`."""
    _stand_ins.append(servers)
    try:
        yield
    finally:
        _stand_ins.remove(servers)


async def connect(
    stack: AsyncExitStack,
    temporal: str | Client | None,
    redis: str | None,
    *,
    outage_timeout: float | None,
    runtime: Runtime | None = None,
) -> Backends:
    """Connect to both servers, until `stack` closes. The client and the worker both start here.

    An address that isn't given comes from the environment. If neither is there, the local servers are used.
    During an outage, a Redis command is retried for `outage_timeout` seconds, or for ever if that is None.
    """
    settings = _temporal_settings()
    if _stand_ins and not (temporal and redis):
        temporal, redis, settings = _stand_ins[-1].temporal_address, _stand_ins[-1].redis_url, {}
    temporal = temporal or settings.pop("target_host", None)
    redis = redis or os.environ.get("REDIS_URL")
    ui_url = os.environ.get("TEMPORAL_UI_URL")
    local = not (temporal or redis)
    if local:
        servers = await stack.enter_async_context(local_servers())
        temporal = servers.temporal_address
        redis = servers.redis_url
        ui_url = servers.ui_url
        settings = {}  # A namespace, an API key or TLS in the environment is meant for another server.
    if not (temporal and redis):
        given, missing = ("TEMPORAL_ADDRESS", "REDIS_URL") if temporal else ("REDIS_URL", "TEMPORAL_ADDRESS")
        raise UsageError(
            f"{given} is set and {missing} is not. Set both, or neither to use the local servers. If a"
            f" .env sets {given} for your own code, give that variable another name."
        )
    store = await Store.connect(redis, outage_timeout=outage_timeout)
    stack.push_async_callback(store.close)
    if isinstance(temporal, str):
        temporal = await _connect_temporal({**settings, "target_host": temporal, "runtime": runtime})
    # A worker's workflows must not wait for Redis. It checks its keys when it starts, and as it reports.
    guard = None if outage_timeout is None else store.key_use.before_writing
    return Backends(with_encryption(temporal, store.connection.keyring, guard), store, ui_url, local)


def _temporal_settings() -> dict[str, Any]:
    """Arguments for `Client.connect`, from the TEMPORAL_* variables and Temporal's own config file."""
    try:
        return dict(ClientConfig.load_client_connect_config())
    except Exception as error:
        raise UsageError(f"Temporal's client settings can't be read: {describe(error)}") from None


async def _connect_temporal(settings: dict[str, Any]) -> Client:
    if tracing_is_set_up():
        from temporalio.contrib.opentelemetry import TracingInterceptor

        settings["interceptors"] = [TracingInterceptor()]
    try:
        async with asyncio.timeout(_CONNECT_SECONDS):
            client = await Client.connect(**settings)
            await _check_namespace(client)
    except (RuntimeError, ValueError, TimeoutError) as error:
        cause = "the connection was refused" if "refused" in str(error).lower() else describe(error)[:300]
        raise ServerError(
            f"Can't reach Temporal at {settings['target_host']} ({cause}). Start it, or correct"
            " TEMPORAL_ADDRESS. `steadycrew up` runs local servers."
        ) from None
    return client


async def _check_namespace(client: Client) -> None:
    """Refuse a namespace that doesn't exist. An account that may not describe it can still use it."""
    try:
        await client.workflow_service.describe_namespace(DescribeNamespaceRequest(namespace=client.namespace))
    except RPCError as error:
        if error.status == RPCStatusCode.NOT_FOUND:
            raise ServerError(
                f'Temporal has no namespace "{client.namespace}". Create it, or correct TEMPORAL_NAMESPACE.'
            ) from None
