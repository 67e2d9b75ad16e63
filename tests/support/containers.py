"""Real servers for the tests: containers where a Docker engine answers, else processes on this machine.

Most tests share these, so Temporal is set up to cost little. A test of what the local servers keep, or of how
they start and stop, runs its own.
"""

from __future__ import annotations

import asyncio
import os
import secrets
import subprocess
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager
from pathlib import Path
from unittest.mock import patch

from steadycrew.worker.local.binaries import Binaries, find_binaries
from steadycrew.worker.local.processes import (
    HOST,
    REDIS_SETTINGS,
    START_SECONDS,
    RedisServer,
    TemporalServer,
    free_ports,
    temporal_tuning,
)
from steadycrew.worker.local.servers import Servers

TEMPORAL_IMAGE = "temporalio/temporal:1.7.0"
REDIS_IMAGE = "redis:8"

# Each test has task queues of its own. Temporal would give each four partitions, a second backlog to migrate
# from, and its own set of metrics.
_CHEAP_QUEUES = [
    f"--dynamic-config-value={setting}"
    for setting in (
        "matching.numTaskqueueReadPartitions=1",
        "matching.numTaskqueueWritePartitions=1",
        "matching.enableMigration=false",
        "metrics.breakdownByTaskQueue=false",
        "metrics.breakdownByPartition=false",
        "metrics.breakdownByBuildID=false",
    )
]
# Several of these servers share a few cores. This spares them Go's spinning threads and some collecting.
_GO_SETTINGS = {"GOMAXPROCS": "1", "GOGC": "200", "GODEBUG": "gcshrinkstackoff=1"}


@asynccontextmanager
async def real_servers(tmp_dir: str | Path) -> AsyncIterator[Servers]:
    with ExitStack() as started:
        if await asyncio.to_thread(_docker_answers):
            yield await asyncio.to_thread(_start_containers, started)
        else:
            yield await asyncio.to_thread(_start_processes, started, await find_binaries(), Path(tmp_dir))


class _ThrowawayTemporal(TemporalServer):
    """It is never restarted, so its database needn't outlast a crash."""

    def _prepare(self) -> list[str]:
        arguments = [one for one in super()._prepare() if not one.startswith("--sqlite-pragma")]
        pragmas = ("journal_mode=MEMORY", "synchronous=OFF", "locking_mode=EXCLUSIVE")
        return [*arguments, *(f"--sqlite-pragma={pragma}" for pragma in pragmas), *_CHEAP_QUEUES]

    def launch(self) -> None:
        with patch.dict(os.environ, _GO_SETTINGS):
            super().launch()


def _start_processes(started: ExitStack, binaries: Binaries, folder: Path) -> Servers:
    port, ui_port, http_port, redis_port = free_ports(4)
    temporal = _ThrowawayTemporal(
        binaries.temporal, folder / "temporal", port=port, ui_port=ui_port, http_port=http_port
    )
    redis = RedisServer(binaries.redis, folder / "redis", port=redis_port)
    for server in (temporal, redis):
        started.callback(server.kill)
        server.start()
        started.enter_context(_killed_if_we_die(server.pid))
    return Servers(temporal.address, temporal.ui_url, redis.url)


@contextmanager
def _killed_if_we_die(group: int | None) -> Iterator[None]:
    """The shell's input ends when this process does, even by `kill -9`."""
    command = ["/bin/sh", "-c", f"read -r _; kill -s KILL -- -{group}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as shell:
        try:
            yield
        finally:
            shell.kill()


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
        ["server", "start-dev", "--ip=0.0.0.0", *temporal_tuning(), *_CHEAP_QUEUES],
        [7233, 8233],
        ExecWaitStrategy(["temporal", "operator", "namespace", "describe", "--namespace=default"]),
    )
    return Servers(f"{HOST}:{port}", f"http://{HOST}:{ui_port}", f"redis://:{password}@{HOST}:{redis_port}/0")
