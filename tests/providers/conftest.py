import json
from dataclasses import dataclass

import pytest
from langchain_core.messages import AIMessage

from steadycrew.core.settings.sections import ModelSettings
from steadycrew.crew.code.crew_model import with_options
from steadycrew.crew.code.models import ProviderClients
from steadycrew.crew.file.environment import Environment
from steadycrew.providers.streams import ChunkReader, in_one_piece
from steadycrew.providers.usage import TokenCounts


@dataclass
class Answer:
    settings: ModelSettings
    message: AIMessage
    counts: TokenCounts


@pytest.fixture
def clients(no_cloud_credentials, tmp_path, monkeypatch):
    """The clients that a worker would make."""
    monkeypatch.chdir(tmp_path)
    return ProviderClients(Environment(tmp_path))


@pytest.fixture
def ask(clients, provider):
    """Make one request with no worker, which is much quicker. `model` is from `provider.model`."""

    async def ask(model, messages="Hello", *, stream=True, **options):
        settings, reader = ModelSettings(**json.loads(model)), ChunkReader(lambda text: None)
        client = with_options(clients.get(settings), options)
        pieces = client.astream(messages) if stream else in_one_piece(client.ainvoke(messages))
        message = await reader.read(pieces)
        return Answer(settings, message, reader.finish(message))

    yield ask
    assert not provider.violations
