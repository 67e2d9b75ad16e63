import json
import socket
from dataclasses import dataclass

import pytest
from langchain_core.messages import AIMessage

from steadycrew.core.settings.sections import ModelSettings
from steadycrew.crew.code.models import ProviderClients
from steadycrew.crew.file.environment import Environment
from steadycrew.providers.streams import ChunkReader
from steadycrew.providers.usage import TokenCounts


@dataclass
class Answer:
    settings: ModelSettings
    message: AIMessage
    counts: TokenCounts


@pytest.fixture
def clients(no_cloud_credentials, tmp_path, monkeypatch):
    """The clients that a worker would make. None of them can look up any host but loopback."""
    look_up = socket.getaddrinfo

    def only_loopback(host, *args, **options):
        assert host in ("127.0.0.1", b"127.0.0.1"), f"a client tried to reach {host}"
        return look_up(host, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    monkeypatch.chdir(tmp_path)
    return ProviderClients(Environment(tmp_path))


@pytest.fixture
def ask(clients, provider):
    """Make one request with no worker, which is much quicker. `model` is from `provider.model`."""

    async def ask(model, messages="Hello", *, stream=True):
        settings, reader = ModelSettings(**json.loads(model)), ChunkReader(lambda text: None)
        client = clients.get(settings)
        message = await (reader.read(client.astream(messages)) if stream else client.ainvoke(messages))
        return Answer(settings, message, reader.finish(message))

    yield ask
    assert not provider.violations
