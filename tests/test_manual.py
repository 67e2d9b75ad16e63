"""The manual's first pages: their examples run, their links lead somewhere, and they leave no key out."""

import re
import secrets

import pytest
from ruamel.yaml import YAML

from steadycrew import errors, load_crew
from steadycrew.core.settings.sections import Limits, Retry, Timeouts
from steadycrew.crew.file.schema import AgentFile, CrewFile
from steadycrew.errors import DecisionError
from tests.support.desk import TOOLS
from tests.support.docs import example
from tests.support.lab import ROOT
from tests.support.provider import call, calls, say

PAGES = [
    ROOT / "README.md",
    *sorted((ROOT / "docs").rglob("*.md")),
    *sorted((ROOT / "configs").glob("*/README.md")),
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_to_a_file_and_a_heading(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings
        ]


def test_the_reference_has_every_key_error_and_default():
    reference, guarantees = [(ROOT / "docs" / page).read_text() for page in ("crew-file.md", "guarantees.md")]
    assert [
        key for key in (*CrewFile.model_fields, *AgentFile.model_fields) if f"`{key}`" not in reference
    ] == []
    assert [name for name in errors.__all__ if f"`{name}`" not in guarantees] == ["RetryableToolError"]
    defaults = {"limits": Limits(), "retry": Retry(), "timeout": Timeouts()}
    shown = YAML(typ="safe").load(example("crew-file.md", "defaults"))
    assert shown == {name: settings.model_dump() for name, settings in defaults.items()}


async def test_the_library_crew(lab, provider):
    await lab.serve(
        example("agents.md", "crew"), {"desk.py": example("agents.md", "code")}, base_url=provider.url
    )
    provider.queue(
        call("transfer_to_library", task="Renew"),
        calls(("find_book", {"title": "Emma"}), ("renew", {"title": "Emma"})),
    )
    provider.queue(say("Renewed"), call("transfer_to_hours", task="When?"), call("finish"))
    result = await lab.run(user_id="u1")
    assert (result.output, result.slots) == ("We are open from 9 to 5.", {"last_renewed": "Emma"})
    assert "A4" in provider.requests[2].text and "renewed for u1, by 2 weeks" in provider.requests[2].text


async def test_the_model_with_a_fallback(lab, provider, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setenv("LOCAL_MODEL_URL", provider.url)
    await lab.serve(example("providers.md", "model"))
    provider.queue(say("Hi"))
    assert (await lab.run()).output == "Hi" and provider.requests[0].model == "my-local-model"


async def test_the_approval_policy(lab, provider):
    await lab.serve("agents: {a: {tools: [tools:refund]}}\n" + example("approvals.md", "policy"), TOOLS)
    provider.queue(call("refund", order=7, amount=10), say("Done"))
    turn = await lab.send(context={"limit": 5})
    approval = await lab.approval(turn)
    with pytest.raises(DecisionError, match="only ops@example.com"):
        await lab.client.approve(approval.id, by="another")
    await lab.client.approve(approval.id, by="ops@example.com")
    assert (await turn.result()).output == "Done"


async def test_the_client_and_the_worker(lab, monkeypatch):
    for name in ("TEMPORAL_ADDRESS", "REDIS_URL", "STEADYCREW_HOME"):
        monkeypatch.setenv(name, lab.env[name])
    monkeypatch.chdir(ROOT)
    code = {}
    exec(example("client.md", "worker"), code)
    assert (await code["main"]()).startswith("Hello!")
    exec(example("client.md", "client").replace('"s1"', repr(secrets.token_hex(4))), code)
    async with code["Worker"](load_crew("configs/support", scripted=True)):
        assert "refunded $129.00" in await code["refund"](1042)


async def test_local_steps_schedule_no_regular_activity(lab, provider):
    await lab.serve(example("deployment.md", "local-steps"))
    provider.queue(say("Hi"))
    turn = await lab.send()
    assert (await turn.result()).output == "Hi" and all(is_local for *_, is_local in await lab.entries(turn))
