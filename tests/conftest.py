import pytest

from tests.support.containers import real_servers
from tests.support.lab import Lab
from tests.support.provider import Provider


@pytest.fixture(scope="session")
async def servers(tmp_path_factory):
    async with real_servers(tmp_path_factory.mktemp("servers")) as started:
        yield started


@pytest.fixture
def provider():
    with Provider() as started:
        yield started


@pytest.fixture
async def lab(servers, provider, tmp_path):
    async with Lab(servers.temporal_address, servers.redis_url, provider, tmp_path) as made:
        yield made
    assert not provider.violations
