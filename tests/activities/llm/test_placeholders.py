"""Prompts can name the turn's date and its tenant."""

import json
from datetime import datetime
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import pytest

from steadycrew import load_crew
from steadycrew.core import requests
from steadycrew.errors import CrewError, ModelError
from tests.support.docs import example
from tests.support.provider import fail

FACTS = "{steadycrew.weekday} {steadycrew.date} in {steadycrew.timezone} for {steadycrew.tenant}"
VARIABLES = "{{ steadycrew.date }} / {{ user_message }} / {{ input }}"
CODE = """
def echo(state):
    return state["knowledge_context"]["react_core"]

def extended(crew):
    return crew.native_graph("inner")
"""


async def test_every_kind_of_prompt_has_them_and_other_text_is_left_alone(lab, provider):
    yaml = f"""
        timezone: Pacific/Kiritimati
        agents:
          own: {{type: custom, handler: "code:echo"}}
          plain: {{system_prompt: "{FACTS} {{date}} {{tenant_id}}"}}
          inner: {{system_prompt: "{FACTS}"}}
          extended: {{type: graph, graph: "code:extended"}}
        graph:
          steps:
            - id: own
            - id: plain
              shared_prompt: "Shared {FACTS}"
              prompt_template: "{FACTS} / {VARIABLES}"
            - id: extended
    """
    crew = await lab.serve(yaml, {"code.py": CODE, "knowledge/own/react_core.md": FACTS + " {agent_name}"})
    provider.queue("One", "Two")
    turn = await lab.run("I typed {steadycrew.date}", tenant_id="{{7*7}}")

    day = turn.started_at.astimezone(ZoneInfo("Pacific/Kiritimati"))
    facts = f"{day:%A %Y-%m-%d} in Pacific/Kiritimati for {{{{7*7}}}}"
    plain, extended = provider.requests
    assert plain.system == facts + " {date} {tenant_id}"
    assert plain.last == (
        f"Shared {facts}\n\n{facts} / {day:%Y-%m-%d} / I typed {{steadycrew.date}} / {facts} {{agent_name}}"
    )
    assert (extended.system, crew.warnings) == (facts, [])


async def test_the_date_is_the_day_of_sending_even_on_a_retry_and_all_day_the_same(
    lab, provider, monkeypatch
):
    await lab.serve(example("knowledge.md", "date"))

    async def send_at(moment):
        sent = datetime.fromisoformat(moment).timestamp()
        with monkeypatch.context() as patch:
            patch.setattr(requests, "time", SimpleNamespace(time=lambda: sent))
            return await lab.send(tenant_id="acme")

    provider.queue(fail(401), "Mended", "Later")
    turn = await send_at("2024-02-28T23:30:00Z")
    with pytest.raises(ModelError):
        await turn.result()
    await (await lab.client.retry(turn.turn_id)).result()
    await (await send_at("2024-02-29T22:30:00Z")).result()
    assert [request.system for request in provider.requests] == [
        "You book rooms for acme. Today is Thursday, 2024-02-29."
    ] * 3


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("{steadycrew.dat}", 'Did you mean "steadycrew.date"'),
        ("{{ steadycrew.date }}", "with one pair of braces"),
    ],
)
def test_a_placeholder_that_is_nearly_right_is_warned_of(tmp_path, prompt, expected):
    (tmp_path / "crew.yaml").write_text(json.dumps({"agents": {"a": {"system_prompt": prompt}}}))
    assert expected in load_crew(tmp_path).warnings[0]


@pytest.mark.parametrize(
    ("yaml", "expected"),
    [
        ("timezone: Europe/Pariss", r':2: timezone: .* Did you mean "Europe/Paris"'),
        ("timezone: Asia/Tokyo\npolicy: {budget: {timezone: UTC}}", "a crew has one time zone"),
    ],
)
def test_a_time_zone_that_is_unknown_or_given_twice_is_refused(tmp_path, yaml, expected):
    (tmp_path / "crew.yaml").write_text("agents: {a: {}}\n" + yaml)
    with pytest.raises(CrewError, match=expected):
        load_crew(tmp_path)
