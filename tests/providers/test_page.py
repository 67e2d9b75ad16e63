"""docs/providers.md says what the catalogue and the mock servers hold."""

import re

from steadycrew.providers.catalog import PROVIDERS
from tests.support.docs import example
from tests.support.lab import ROOT
from tests.support.provider import WIRES

TESTED = [wire.example.partition(":")[0] for wire in WIRES.values()]


def table(heading):
    """The rows of the table under `heading`. Each cell is the list of the names that it has in backticks."""
    section = (ROOT / "docs" / "providers.md").read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    _, _, *rows = re.findall(r"^\|(.*)\|$", section, re.M)
    return [[re.findall(r"`(.*?)`", cell) for cell in row.split("|")] for row in rows]


def test_each_tested_provider_is_listed_with_its_extra_and_its_keys():
    listed = {name: ("".join(extra) or None, tuple(keys)) for (name,), extra, keys, _ in table("Providers")}
    assert listed == {name: (PROVIDERS[name].extra, PROVIDERS[name].key_variables) for name in TESTED}


def test_each_mock_server_has_a_row_in_the_table_of_what_is_tested():
    assert [name for _, (name,), *_ in table("What is tested")] == TESTED


async def test_the_gateway_gets_its_own_key(lab, provider, no_cloud_credentials, monkeypatch):
    monkeypatch.setenv("GATEWAY_URL", provider.anthropic_url)
    monkeypatch.setenv("GATEWAY_KEY", "for-the-gateway")
    await lab.serve(example("providers.md", "gateway"))
    provider.queue("Hi")
    assert (await lab.run()).output == "Hi"
    assert provider.requests[0].headers["authorization"] == "Bearer for-the-gateway"
