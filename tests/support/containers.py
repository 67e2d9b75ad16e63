"""Real servers for the tests: containers where a Docker engine answers, else the local servers."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, closing
from pathlib import Path

from steadycrew.worker.local.processes import HOST, REDIS_SETTINGS, START_SECONDS, temporal_tuning
from steadycrew.worker.local.servers import Servers, local_servers

TEMPORAL_IMAGE = "temporalio/temporal:1.7.0"
REDIS_IMAGE = "redis:8"


@asynccontextmanager
async def real_servers(tmp_dir: str | Path) -> AsyncIterator[Servers]:
    if await asyncio.to_thread(_docker_answers):
        with ExitStack() as containers:
            yield await asyncio.to_thread(_start_containers, containers)
    else:
        async with local_servers(tmp_dir) as servers:
            yield servers


def _docker_answers() -> bool:
    from testcontainers.core.docker_client import DockerClient

    try:
        with closing(DockerClient(timeout=5).client) as engine:
            # The ports are published on the engine's loopback, which is out of reach unless it is ours.
            return engine.ping() and engine.api.base_url == "http+docker://localhost"
    except Exception:
        return False


def _start_containers(containers: ExitStack) -> Servers:
    from testcontainers.core.container import DockerContainer
    from testcontainers.core.wait_strategies import ExecWaitStrategy, LogMessageWaitStrategy

    def start(image, command, ports, ready) -> list[int]:
        container = DockerContainer(image).with_command(command)
        # `with_exposed_ports` would publish them on every interface.
        container.ports = dict.fromkeys(map(str, ports), (HOST, None))
        containers.enter_context(container.waiting_for(ready.with_startup_timeout(START_SECONDS)))
        return [container.get_exposed_port(port) for port in ports]

    password = secrets.token_hex(24)
    (redis_port,) = start(
        REDIS_IMAGE,
        ["redis-server", "--requirepass", password, *REDIS_SETTINGS],
        [6379],
        LogMessageWaitStrategy("Ready to accept connections"),
    )
    port, ui_port = start(
        TEMPORAL_IMAGE,
        ["server", "start-dev", "--ip=0.0.0.0", *temporal_tuning()],
        [7233, 8233],
        ExecWaitStrategy(["temporal", "operator", "namespace", "describe", "--namespace=default"]),
    )
    return Servers(f"{HOST}:{port}", f"http://{HOST}:{ui_port}", f"redis://:{password}@{HOST}:{redis_port}/0")
