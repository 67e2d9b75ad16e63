import asyncio
import os
import shutil
import signal
import socket
import stat
import subprocess
import sys
import time
from contextlib import contextmanager
from datetime import timedelta

import psutil
import pytest
import redis
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client, WorkflowExecutionStatus

from steadycrew.core.errors import ServerError
from steadycrew.worker.local.binaries import find_binaries
from steadycrew.worker.local.processes import RedisServer, TemporalServer, free_ports
from steadycrew.worker.local.servers import local_servers, running_servers

USER = """
import asyncio, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job inherits "ignore".
from steadycrew.worker.local.servers import local_servers

async def main():
    async with local_servers(sys.argv[1]) as servers:
        print(servers.temporal_address, flush=True)
        await asyncio.sleep(120)

asyncio.run(main())
"""


@contextmanager
def another_command(home):
    with subprocess.Popen(
        [sys.executable, "-c", USER, home],
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def processes(home):
    """The keeper, which names the folder, and the servers, which work in it."""
    return {
        process.pid
        for process in psutil.process_iter(["cwd", "cmdline"])
        if (process.info["cwd"] or "").startswith(f"{home}/")
        or {"steadycrew.worker.local.keeper", str(home)} <= set(process.info["cmdline"] or ())
    }


async def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        await asyncio.sleep(0.02)


def ask_redis(url, *command):
    with redis.Redis.from_url(url, decode_responses=True) as client:
        return client.execute_command(*command)


async def start_workflow(address):
    client = await Client.connect(address)
    await client.start_workflow("Waits", id="kept", task_queue="nobody")


async def workflow_is_kept(address):
    client = await Client.connect(address)
    handle = client.get_workflow_handle("kept")
    await handle.signal("hello")
    return (await handle.describe()).status == WorkflowExecutionStatus.RUNNING


async def test_two_commands_share_the_servers_and_ctrl_c_in_one_spares_them(tmp_path):
    assert running_servers(tmp_path) is None
    with another_command(tmp_path) as first:
        await eventually(lambda: processes(tmp_path))
        async with local_servers(tmp_path) as servers:
            assert first.stdout.readline().strip() == servers.temporal_address
            shared = processes(tmp_path)
            assert len(shared) == 3

            os.killpg(first.pid, signal.SIGINT)
            first.wait(30)

            assert processes(tmp_path) == shared
            assert running_servers(tmp_path) == servers
            assert ask_redis(servers.redis_url, "PING")
    assert running_servers(tmp_path) is None
    await eventually(lambda: not processes(tmp_path))


@pytest.mark.parametrize("moment", ["starting", "ready"])
async def test_nothing_is_left_after_the_last_user_is_killed(tmp_path, moment):
    with another_command(tmp_path) as user:
        await eventually(lambda: running_servers(tmp_path) if moment == "ready" else processes(tmp_path))
        user.kill()
    await eventually(lambda: not processes(tmp_path))


async def test_data_is_kept_between_runs_even_when_a_port_has_been_taken(tmp_path, monkeypatch):
    monkeypatch.setenv("STEADYCREW_HOME", str(tmp_path))
    async with local_servers() as before:
        ask_redis(before.redis_url, "SET", "key", "kept")
        await start_workflow(before.temporal_address)

    host, port = before.temporal_address.split(":")
    with socket.create_server((host, int(port))):
        async with local_servers() as after:
            assert after.temporal_address != before.temporal_address
            assert (after.ui_url, after.redis_url) == (before.ui_url, before.redis_url)
            assert ask_redis(after.redis_url, "GET", "key") == "kept"
            assert await workflow_is_kept(after.temporal_address)


async def test_the_servers_are_private_and_durable(tmp_path):
    async with local_servers(tmp_path) as servers:
        password = redis.connection.parse_url(servers.redis_url)["password"]
        files = [path for path in tmp_path.rglob("*") if path.is_file()]
        holders = [path for path in files if password.encode() in path.read_bytes()]
        assert [stat.S_IMODE(path.stat().st_mode) for path in holders] == [0o600]
        assert password not in repr(servers)
        for process in map(psutil.Process, processes(tmp_path)):
            assert password not in " ".join(process.cmdline())
            listening = [link for link in process.net_connections() if link.status == psutil.CONN_LISTEN]
            assert {link.laddr.ip for link in listening} <= {"127.0.0.1"}
        with pytest.raises(redis.AuthenticationError):
            ask_redis(servers.redis_url.replace(f":{password}@", ""), "PING")

        with redis.Redis.from_url(servers.redis_url, decode_responses=True) as store:
            durable = {"appendonly": "yes", "appendfsync": "always", "maxmemory-policy": "noeviction"}
            assert durable.items() <= store.config_get().items()
        client = await Client.connect(servers.temporal_address)
        found = await client.workflow_service.describe_namespace(
            DescribeNamespaceRequest(namespace="default")
        )
        assert found.config.workflow_execution_retention_ttl.ToTimedelta() == timedelta(days=30)


async def test_a_crashed_server_comes_back_and_a_killed_keepers_servers_are_adopted(tmp_path):
    async def kill(pid_file):
        pid = int((tmp_path / pid_file).read_text())
        os.kill(pid, signal.SIGKILL)
        await eventually(lambda: pid not in processes(tmp_path))

    async with local_servers(tmp_path) as servers:
        ask_redis(servers.redis_url, "SET", "key", "kept")
        await kill("redis/redis.pid")
        await eventually(lambda: running_servers(tmp_path))
        async with local_servers(tmp_path):
            assert ask_redis(servers.redis_url, "GET", "key") == "kept"

        await kill("keeper.lock")
        orphans = processes(tmp_path)
        async with local_servers(tmp_path) as adopted:
            assert adopted == servers
            assert orphans < processes(tmp_path)

        await kill("keeper.lock")
    await eventually(lambda: not processes(tmp_path))


async def test_servers_killed_at_any_moment_start_again_on_the_same_ports(tmp_path):
    binaries = await find_binaries()
    port, ui_port, http_port, redis_port = free_ports(4)
    temporal = TemporalServer(binaries.temporal, tmp_path, port=port, ui_port=ui_port, http_port=http_port)
    temporal.launch()
    try:
        await eventually((tmp_path / "temporal.db").exists)
    finally:
        temporal.kill()

    with temporal, RedisServer(binaries.redis, tmp_path, port=redis_port) as store:
        ask_redis(store.url, "SET", "key", "kept")
        await start_workflow(temporal.address)
        for server in (temporal, store):
            server.kill()
            assert not server.running
            server.start()
        assert ask_redis(store.url, "GET", "key") == "kept"
        assert await workflow_is_kept(temporal.address)


async def test_a_home_that_is_no_folder_is_named_with_the_remedy(tmp_path):
    (home := tmp_path / "file").touch()
    assert running_servers(home) is None
    with pytest.raises(ServerError, match=f"{home}.*Set STEADYCREW_HOME"):
        async with local_servers(home):
            pass


async def test_a_server_that_cannot_start_is_quoted_and_the_other_is_stopped(tmp_path):
    (tmp_path / "temporal").mkdir()
    (tmp_path / "temporal" / "temporal.db").write_text("This is not a database." * 100)
    with pytest.raises(ServerError, match=r"(?s)temporal .* exited as it started.*not a database"):
        async with local_servers(tmp_path):
            pass
    await eventually(lambda: not processes(tmp_path))


async def test_programs_on_path_are_used_and_a_failed_install_gives_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    (cache := tmp_path / "file").touch()
    shutil.copy("/bin/sh", tmp_path / "temporal")
    with pytest.raises(ServerError, match=r"(?s)Could not install redis-server from.*on PATH"):
        await find_binaries(cache)

    shutil.copy("/bin/sh", tmp_path / "redis-server")
    assert (await find_binaries(cache)).redis == tmp_path / "redis-server"
