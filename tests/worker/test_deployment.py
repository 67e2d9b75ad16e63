"""The container files, doctor and the health endpoint, as far as they can be run with no Docker engine."""

import asyncio
import json
import os
import re
import shutil
import signal
import socket
import sys
import threading

import aiohttp
import pytest
import redis.asyncio
from ruamel.yaml import YAML

from steadycrew import Client
from steadycrew.errors import UsageError
from steadycrew.providers.catalog import PROVIDERS
from steadycrew.server.auth.oidc import OidcSettings
from steadycrew.worker.local.binaries import find_binaries
from tests.support.forks import start_python
from tests.support.lab import ROOT, clean_environment, eventually, run_command
from tests.support.provider import say

COMPOSE = YAML(typ="safe").load(ROOT / "docker-compose.yml")
DOCKERFILE = (ROOT / "Dockerfile").read_text()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


async def get(port, path, method="GET"):
    async with aiohttp.request(method, f"http://127.0.0.1:{port}{path}") as response:
        return response.status, await response.text()


@pytest.fixture
async def own_redis(lab, tmp_path):
    """A Redis with the Compose file's configuration, which a test may change or stop. The lab uses it."""
    program = shutil.which("redis-server") or (await lab.redis.info("server"))["executable"]
    if not shutil.which(program):
        pytest.skip("needs redis-server")
    port, settings = free_port(), COMPOSE["configs"]["redis"]["content"]
    file = tmp_path / "redis.conf"
    file.write_text(settings.replace("${REDIS_PASSWORD}", "secret").replace("/data", f'"{tmp_path}"'))
    process = await asyncio.create_subprocess_exec(
        program, file, "--bind", "127.0.0.1", "--port", str(port), stdout=asyncio.subprocess.PIPE
    )
    try:
        await process.stdout.readuntil(b"Ready to accept connections")
        lab.env["REDIS_URL"] = lab.addresses["redis"] = f"redis://:secret@127.0.0.1:{port}/0"
        yield process
    finally:
        await lab.stop()
        await lab.kill(process)


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="needs docker-compose")
async def test_compose_accepts_the_file_and_demands_passwords(tmp_path):
    (tmp_path / "empty.env").touch()
    command = ["docker-compose", "--env-file", tmp_path / "empty.env", "config", "--format", "json"]
    refused = await run_command(*command, env=clean_environment(POSTGRES_PASSWORD="p", REDIS_PASSWORD=""))
    assert refused.code and "REDIS_PASSWORD" in refused.err
    done = await run_command(*command, env=clean_environment(POSTGRES_PASSWORD="p", REDIS_PASSWORD="r"))
    assert done.json["services"]["worker"]["environment"]["REDIS_URL"] == "redis://:r@redis:6379/0"


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="needs docker-compose")
async def test_compose_gives_the_worker_its_extras_and_only_the_keys_that_are_set(tmp_path):
    (tmp_path / ".env").write_text("POSTGRES_PASSWORD=of-postgres\nREDIS_PASSWORD=r\nANTHROPIC_API_KEY=a\n")
    command = ["docker-compose", "--env-file", tmp_path / ".env", "config", "--format", "json"]
    shell = {"PATH": os.environ["PATH"], "EXTRAS": "anthropic,mcp", "GROQ_API_KEY": "g"}
    worker = (await run_command(*command, env=shell)).json["services"]["worker"]
    assert worker["build"]["args"] == {"EXTRAS": "anthropic,mcp", "EXTRA_PACKAGES": ""}
    keys = {name: key for name, key in worker["environment"].items() if "KEY" in name and key is not None}
    assert keys == {"ANTHROPIC_API_KEY": "a", "GROQ_API_KEY": "g"}
    assert "of-postgres" not in json.dumps(worker)


def test_compose_passes_on_each_build_argument_and_each_providers_key():
    worker = COMPOSE["services"]["worker"]
    assert set(worker["build"]["args"]) == set(re.findall(r"^ARG (\w+)", DOCKERFILE, re.M))
    passed_on = {name for name, value in worker["environment"].items() if value is None}
    assert passed_on >= {name for provider in PROVIDERS.values() for name in provider.key_variables}
    assert "env_file" not in worker


def test_ports_are_on_loopback_and_lasting_services_have_health_checks():
    for name, service in COMPOSE["services"].items():
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", ())), name
        assert ("restart" in service) == ("healthcheck" in service), name


def test_the_image_copies_what_exists_and_runs_composes_command_without_root():
    let_in = set(re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.M))
    copied = {
        path for paths in re.findall(r"^COPY (?!--)(.+) \S+$", DOCKERFILE, re.M) for path in paths.split()
    }
    assert copied and copied <= let_in and all((ROOT / path).exists() for path in copied)
    assert re.search(r"^USER [1-9]", DOCKERFILE, re.M)
    assert (
        json.loads(re.search(r"^CMD (.+)", DOCKERFILE, re.M)[1]) == COMPOSE["services"]["worker"]["command"]
    )


async def test_composes_namespace_job_can_run_twice(lab):
    job = COMPOSE["services"]["temporal-namespace"]
    script = job["command"][0].replace("$$", "$").replace("default", lab.name)
    path = os.pathsep.join([str((await find_binaries()).temporal.parent), lab.env["PATH"]])
    for _ in range(2):
        done = await run_command(*job["entrypoint"], script, env=lab.env | {"PATH": path})
        assert done.code == 0 and "720h" in done.out


async def test_composes_worker_passes_its_probe_and_doctor_until_redis_goes(lab, own_redis, tmp_path):
    service, port = COMPOSE["services"]["worker"], free_port()
    command = [part.replace("0.0.0.0:8080", str(port)) for part in service["command"]]
    probe = [
        sys.executable,
        *(part.replace("8080", str(port)) for part in service["healthcheck"]["test"][2:]),
    ]
    env = lab.env | {"OPENAI_API_KEY": "unused", "SUPPORT_DB": str(tmp_path / "support.db")}
    # Scripted, so that it could reach no real provider with a turn that another test left in its queue.
    worker = await start_python(
        "-m", *command, "--scripted", "--json", env=env, cwd=ROOT, stdout=asyncio.subprocess.PIPE
    )
    try:
        assert b"support" in await worker.stdout.readline()
        assert (await run_command(*probe, env=env)).code == 0
        report = await lab.cli("doctor", "--json")
        assert (report.code, {check["status"] for check in report.json["checks"]}) == (0, {"ok"})
        await lab.kill(own_redis)
        status, body = await get(port, "/healthz")
        assert (status, json.loads(body)) == (503, {"temporal": True, "redis": False, "polling": True})
        report = await lab.cli("doctor")
        assert report.code == 1 and "Can't use Redis" in report.out and "secret" not in report.out
    finally:
        await lab.kill(worker)


async def test_composes_server_passes_its_probe_and_takes_every_sign_in_setting(lab):
    service, port = COMPOSE["services"]["server"], str(free_port())
    command, probe = (
        [part.replace("8700", port).replace("0.0.0.0", "127.0.0.1") for part in parts]
        for parts in (service["command"], service["healthcheck"]["test"][2:])
    )
    pipes = {"env": lab.env, "stdout": asyncio.subprocess.PIPE}
    server = await start_python("-m", *command, **pipes)
    try:
        assert port.encode() in await server.stdout.readline()
        assert (await run_command(sys.executable, *probe, env=lab.env)).code == 0
        second = await lab.cli(*command[1:])
        assert second.code == 2 and "Choose another --host or --port" in second.err
    finally:
        await lab.kill(server)
    assert {f"STEADYCREW_OIDC_{name.upper()}" for name in vars(OidcSettings())} <= set(service["environment"])


async def test_doctor_finds_unsafe_redis_settings_missing_keys_and_unserved_crews(lab, own_redis):
    async with (
        await Client.connect(lab.temporal, lab.addresses["redis"]) as client,
        redis.asyncio.from_url(lab.addresses["redis"]) as admin,
    ):

        async def faults():
            return {check.name: check.status for check in await client.doctor() if check.status != "ok"}

        assert await faults() == {"workers": "warning"}
        await lab.serve("agents: {a: {}}\nmodel: {name: 'openai:gpt-5-mini', api_key_env: NO_SUCH_KEY}")
        assert await faults() == {f"key of {lab.name}": "failed"}
        await lab.stop()
        unserved = {f"key of {lab.name}": "warning", f"workers of {lab.name}": "warning"}
        await admin.config_set("appendfsync", "everysec", "maxmemory-policy", "allkeys-lru")
        assert await faults() == {**unserved, "redis persistence": "warning", "redis eviction": "failed"}
        await admin.config_set("appendonly", "no")
        assert (await faults())["redis persistence"] == "failed"
        await admin.execute_command("ACL", "SETUSER", "default", "-config", "-info")
        unsaid = dict.fromkeys(("redis", "redis persistence", "redis eviction"), "warning")
        assert await faults() == unserved | unsaid


async def test_a_draining_worker_is_not_ready_and_finishes_its_step(lab, provider):
    port, metrics, hold = free_port(), free_port(), threading.Event()
    lab.write("agents: {a: {}}")
    worker = await lab.spawn("--health", port, "--metrics", metrics)
    assert await get(port, "/healthz?probe=1", "HEAD") == (200, "")
    assert (await get(port, "/"))[0] == 404
    provider.queue(say("First"), say("Second", hold=hold))
    await lab.run()
    assert "steadycrew_model_calls" in (await get(metrics, "/metrics"))[1]
    turn = await lab.send()
    await eventually(lambda: len(provider.requests) == 2)
    worker.send_signal(signal.SIGTERM)

    async def is_unready():
        return (await get(port, "/healthz"))[0] == 503

    await eventually(is_unready)
    hold.set()
    assert await worker.wait() == 0
    await lab.serve()
    assert ((await turn.result()).output, len(provider.requests)) == ("Second", 2)


async def test_a_health_address_that_cannot_be_used_stops_the_worker_from_starting(lab):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for address, message in ((str(taken.getsockname()[1]), "another port"), ("http", "no address")):
            with pytest.raises(UsageError, match=message):
                await lab.serve("agents: {a: {}}", worker={"health": address})
