"""Which key each provider is sent, and where."""

import json
import sys
import tomllib

import pytest
from langchain_core.language_models import FakeListChatModel
from pydantic import Field, SecretStr

from steadycrew import compat
from steadycrew.core.settings.sections import ModelSettings
from steadycrew.crew.code.models import key_variable
from steadycrew.crew.file.environment import Environment
from steadycrew.errors import CrewError, ModelError
from steadycrew.providers.catalog import PROVIDERS, import_provider
from tests.support.lab import ROOT
from tests.support.provider import WIRES, fail

AMBIENT = {
    *(name for provider in PROVIDERS.values() for name in provider.key_variables),
    "ANTHROPIC_AUTH_TOKEN",
    "AWS_SESSION_TOKEN",
    "AZURE_OPENAI_AD_TOKEN",
    "LANGSMITH_API_KEY",
    "OPENAI_ADMIN_KEY",
    "OPENAI_ORG_ID",
    "OPENAI_ORGANIZATION",
    "OPENAI_PROJECT_ID",
}


@pytest.fixture
def credentials_sent(ask, provider, monkeypatch):
    for name in AMBIENT:
        monkeypatch.setenv(name, f"ambient-{name}")
    for name in ("OPENAI_CUSTOM_HEADERS", "ANTHROPIC_CUSTOM_HEADERS"):
        monkeypatch.setenv(name, "Authorization: Bearer ambient\nX-Api-Key: ambient\n X-Team : ambient")
    monkeypatch.setenv("GOOGLE_GENAI_USE_VERTEXAI", "true")
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", provider.root_url + "/elsewhere")
    monkeypatch.setenv("GATEWAY_KEY", "for-the-gateway")
    provider.respond = lambda request: "Hi"

    async def sent(model):
        assert (await ask(model)).message.text == "Hi"
        return f"{provider.requests[-1].path} {list(provider.requests[-1].headers.items())}"

    return sent


@pytest.mark.parametrize("wire", [one for one in WIRES if one != "bedrock"])
async def test_a_base_url_gets_only_the_key_that_the_crew_file_names(credentials_sent, provider, wire):
    assert "ambient" not in await credentials_sent(provider.model(wire))
    for asked in ({"api_key_env": "GATEWAY_KEY"}, {"params": {"api_key": "${GATEWAY_KEY}"}}):
        sent = await credentials_sent(provider.model(wire, **asked))
        assert "for-the-gateway" in sent and "ambient" not in sent


async def test_bedrock_is_sent_an_unsigned_request_and_no_key_without_tls(credentials_sent, provider):
    sent = await credentials_sent(provider.model("bedrock"))
    assert "Authorization" not in sent and "ambient" not in sent
    with pytest.raises(Exception, match="requires an HTTPS endpoint"):
        await credentials_sent(provider.model("bedrock", api_key_env="GATEWAY_KEY"))


@pytest.mark.parametrize(
    ("name", "wire"),
    [
        ("bedrock:us.amazon.nova-pro-v1:0", "bedrock"),
        ("bedrock_mantle_anthropic:anthropic.claude-sonnet-4-5", "anthropic"),
        ("bedrock_mantle_openai:openai.gpt-oss-120b", "openai"),
        ("langsmith:gpt-5-mini", "responses"),
    ],
)
async def test_the_rule_holds_for_providers_that_share_a_package(credentials_sent, provider, name, wire):
    model = json.loads(provider.model(wire)) | {"name": name}
    if name.startswith("bedrock"):
        model["params"] = {"region_name": "us-east-1"}
    assert "ambient" not in await credentials_sent(json.dumps(model))


@pytest.mark.parametrize(
    ("wire", "params"),
    [
        ("anthropic", {"auth_token": "for-the-gateway"}),
        ("azure", {"azure_ad_token": "for-the-gateway"}),
        ("openai", {"organization": "for-the-gateway"}),
        ("openai", {"default_headers": {"X-Team": "for-the-gateway"}}),
        ("anthropic", {"default_headers": {"X-Team": "for-the-gateway"}}),
        ("openai", {"openai_api_key": "for-the-gateway"}),
        ("bedrock", {"aws_access_key_id": "for-the-gateway", "aws_secret_access_key": "its-secret"}),
        ("ollama", {"client_kwargs": {"headers": {"Authorization": "Basic for-the-gateway"}}}),
        ("ollama", {"async_client_kwargs": {"headers": {"X-Team": "for-the-gateway"}}}),
    ],
)
async def test_other_credentials_in_params_are_sent_alone(credentials_sent, provider, wire, params):
    sent = await credentials_sent(provider.model(wire, params=params))
    assert "for-the-gateway" in sent and "ambient" not in sent


async def test_azure_takes_a_deployments_whole_address_too(credentials_sent, provider):
    url = f"{provider.root_url}/azure/openai/deployments/mine"
    sent = await credentials_sent(provider.model("azure", base_url=url))
    assert "/deployments/mine/" in sent and "ambient" not in sent


@pytest.mark.parametrize(
    ("wire", "address", "expected"),
    [
        ("bedrock", "endpoint_url", "Credential=ambient-aws-id"),
        ("azure", "azure_endpoint", "ambient-key"),
    ],
)
async def test_an_address_in_params_is_the_providers_own(ask, provider, monkeypatch, wire, address, expected):
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", "ambient-key")
    model = json.loads(provider.model(wire))
    model["params"][address] = model.pop("base_url")
    provider.queue("Hi")
    await ask(json.dumps(model))
    assert expected in str(dict(provider.requests[0].headers))


@pytest.mark.parametrize(
    ("status", "given", "remedy"),
    [
        (401, {}, "unless api_key_env names .* the address under `params`"),
        (403, {}, "unless api_key_env names"),
        (401, {"api_key_env": "GATEWAY_KEY"}, "Check the API key"),
        (401, {"params": {"api_key": "${GATEWAY_KEY}"}}, "Check the API key"),
    ],
)
async def test_a_base_url_that_wants_a_key_says_how_to_give_one(
    lab, provider, monkeypatch, status, given, remedy
):
    monkeypatch.setenv("GATEWAY_KEY", "for-the-gateway")
    await lab.serve(f"model: {provider.model('openai', **given)}\nagents: {{a: {{}}}}")
    provider.respond = lambda request: fail(status)
    with pytest.raises(ModelError, match=remedy):
        await lab.run()


def test_the_rule_needs_no_row_in_the_table(clients, monkeypatch):
    class Unlisted(FakeListChatModel):
        responses: list[str] = []
        api_base: str | None = None
        cohere_api_key: SecretStr = Field(default_factory=lambda: SecretStr("ambient"))
        password: SecretStr | None = Field(default_factory=lambda: SecretStr("ambient"))

    monkeypatch.setattr(compat, "chat_model_class", lambda provider: Unlisted)
    made = clients.get(ModelSettings(name="cohere:command", base_url="http://127.0.0.1:1"))
    assert (made.api_base, made.cohere_api_key.get_secret_value(), made.password) == (
        "http://127.0.0.1:1",
        "unused",
        None,
    )
    with pytest.raises(ModelError, match="would send this machine's credentials"):
        clients.get(ModelSettings(name="google_vertexai:gemini", base_url="http://127.0.0.1:1"))


@pytest.mark.parametrize(
    ("name", "params", "is_set", "expected"),
    [
        ("openrouter:m", {}, None, "OPENROUTER_API_KEY"),
        ("google_genai:m", {}, None, "GOOGLE_API_KEY"),
        ("google_genai:m", {}, "GEMINI_API_KEY", "GEMINI_API_KEY"),
        ("google_genai:m", {}, "GOOGLE_GENAI_USE_VERTEXAI", None),
        ("google_genai:m", {"vertexai": True}, None, None),
        ("google_genai:m", {"google_api_key": "k"}, None, None),
        ("anthropic:m", {"max_tokens": 5}, None, "ANTHROPIC_API_KEY"),
        ("azure_openai:m", {}, None, None),
        ("azure_openai:m", {}, "AZURE_OPENAI_API_KEY", "AZURE_OPENAI_API_KEY"),
        ("bedrock_converse:m", {}, None, None),
        ("ollama:m", {}, None, None),
    ],
)
def test_a_key_is_demanded_only_where_there_is_no_other_way_to_sign_in(
    clients, tmp_path, monkeypatch, name, params, is_set, expected
):
    if is_set:
        monkeypatch.setenv(is_set, "true")
    assert key_variable(ModelSettings(name=name, params=params), Environment(tmp_path)) == expected


@pytest.mark.parametrize("name", [name for name, provider in PROVIDERS.items() if provider.extra])
def test_a_missing_package_names_the_extra_that_installs_it(name, monkeypatch):
    package, extra = compat.provider_packages()[name], PROVIDERS[name].extra
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert package.replace("_", "-") in str([extras[one] for one in extra.split(",")])
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(CrewError, match=rf"Install steadycrew\[{extra}\]"):
        import_provider(ModelSettings(name=f"{name}:m"))
