import asyncio
import functools
import gc
import multiprocessing.forkserver
import os
import socket
import ssl

import pytest

from steadycrew.activities.langgraph.self_check import check_interception
from steadycrew.worker.garbage import close_dropped_connections_once
from tests.support.containers import real_servers
from tests.support.lab import Lab
from tests.support.provider import Provider

# The tests start many Python processes, and each would compile LangChain anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# A developer's own key would encrypt the data of tests that look into Redis.
os.environ.pop("STEADYCREW_KEYS", None)
# Google's client then asks no metadata service for credentials. It reads this when it is imported.
os.environ["NO_GCE_CHECK"] = "true"
# The garbage collector runs less often, which saves CPU.
gc.set_threshold(20_000)
# Tests drop many model clients, some of them before any worker has started.
close_dropped_connections_once()


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config):
    """The whole suite runs in four processes, each with its own servers. Named tests run in one."""
    option = config.option
    whole = not (option.file_or_dir or option.keyword or hasattr(config, "workerinput"))
    if whole and getattr(option, "numprocesses", 0) is None and option.markexpr == "not long":
        option.numprocesses, option.dist = 4, "worksteal"
    return (yield)


def pytest_collection_modifyitems(items):
    # The chaos tests share one run that takes minutes. An idle process steals tests from the end of another's
    # queue, and would repeat the run if it got some of these.
    items.sort(key=lambda item: not item.nodeid.startswith("tests/chaos/"))


def pytest_collection_finish(session):
    # All that is imported by now stays, so the garbage collector needn't go through it again and again.
    gc.freeze()
    if hasattr(session.config, "workerinput"):
        # Forked commands start from this. Started later, it could inherit what some test has patched.
        multiprocessing.forkserver.ensure_running()


@pytest.fixture(scope="session", autouse=True)
def _done_once():
    """Work that each test's worker would repeat in this process, with the same outcome."""
    has_passed = False

    async def check_once():
        nonlocal has_passed
        if not has_passed:
            await check_interception()
            has_passed = True

    with pytest.MonkeyPatch.context() as patch:
        # LangChain is wrapped for the whole process. `test_self_check.py` breaks that in another.
        patch.setattr("steadycrew.worker.worker.check_interception", check_once)
        # Each HTTP client would read all of the machine's certificates.
        patch.setattr(ssl, "create_default_context", functools.cache(ssl.create_default_context))
        yield


@pytest.fixture(scope="session")
async def servers(tmp_path_factory):
    async with real_servers(tmp_path_factory.mktemp("servers")) as started:
        yield started


@pytest.fixture
def provider():
    with Provider() as started:
        yield started


@pytest.fixture
def no_cloud_credentials(monkeypatch):
    """Providers' clients find none of this machine's settings, and can look up no host but loopback."""
    prefixes = ("AWS_", "AZURE_", "GOOGLE_", "GEMINI_", "OLLAMA_", "OPENAI_", "OPENROUTER_", "ANTHROPIC_")
    for name in [name for name in os.environ if name.startswith((*prefixes, "DEEPSEEK_", "LANGSMITH_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "ambient-aws-id")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "ambient-aws-secret")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, os.devnull)
    look_up = socket.getaddrinfo

    def only_loopback(host, *args, **options):
        assert host in ("127.0.0.1", b"127.0.0.1", "localhost"), f"a client tried to reach {host}"
        return look_up(host, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)


@pytest.fixture
async def lab(servers, provider, tmp_path):
    async with Lab(servers.temporal_address, servers.redis_url, provider, tmp_path) as made:
        # Deleting a user and listing an inbox go through every crew, so earlier tests' crews must be gone.
        await made.redis.flushall()
        yield made
    assert not provider.violations


@pytest.fixture
def side_by_side(servers, tmp_path):
    """Runs scenarios that mostly wait at the same time. Each is called with a lab of its own."""

    async def run_one(scenario):
        with Provider() as provider:
            async with Lab(servers.temporal_address, servers.redis_url, provider, tmp_path) as lab:
                await scenario(lab)
        assert not provider.violations

    async def run(*scenarios):
        async with asyncio.TaskGroup() as tasks:
            for scenario in scenarios:
                tasks.create_task(run_one(scenario))

    return run
