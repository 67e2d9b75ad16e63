"""Following a pipeline, and drawing one."""

import asyncio
import re

import pytest

from steadycrew import load_crew
from tests.support.lab import ROOT
from tests.support.pipelines import code, pipeline

TRIAGE = ROOT / "configs" / "ticket-triage"


async def test_events_tell_each_step_and_only_the_last_is_visible(lab, provider):
    await lab.serve("""
        agents: {writer: {}}
        graph:
          steps: [{id: draft, agent: writer}, {id: polish, agent: writer}]
          edges: [{from: draft, to: polish, label: rough}]
    """)
    provider.queue("A draft", "The text")
    turn = await lab.send()
    events = await lab.events(turn)
    assert [(event.type, event.name) for event in events if event.type != "text"] == [
        ("step_started", "pipeline"),
        ("step_started", "draft"),
        ("step_finished", "draft"),
        ("handoff", "rough"),
        ("step_started", "polish"),
        ("step_finished", "polish"),
        ("step_finished", "pipeline"),
        ("done", None),
    ]
    assert [(event.agent, event.to_agent) for event in events if event.to_agent] == [("draft", "polish")]
    assert "".join(event.text for event in events if event.type == "text" and event.visible) == "The text"


@pytest.mark.parametrize("edges", ["{from: start, to: [a, b]}", "{from: a, to: b, delay: 3600}"])
async def test_a_step_is_seen_to_finish_while_the_rest_waits(lab, edges):
    await lab.serve(pipeline(edges, a="echo", b="gated"), code())
    turn = await lab.send()
    async with asyncio.timeout(30):
        async for event in turn.events():
            if event.type == "step_finished":
                break
    assert event.name == "a"
    await turn.cancel()


async def test_the_shipped_pipeline_runs_and_the_terminal_shows_its_progress(lab):
    done = await lab.cli("run", TRIAGE, "Triage these", "--scripted")
    assert done.code == 0, done.err
    assert "classify: 8 of 8 items" in done.err
    assert "| bug | 2 |" in done.out
    assert "## Urgent: T-101, T-104" in done.out


async def test_the_shipped_pipeline_takes_a_file_and_lists_what_it_could_not_classify(lab, tmp_path):
    (tmp_path / "mine.csv").write_text("body\nThe PDF export crashes\nSomething off the script\n")
    lab.folder, lab.name = TRIAGE, TRIAGE.name
    await lab.serve(scripted=True)
    turn = await lab.run("Triage", input={"file": str(tmp_path / "mine.csv"), "column": "body"})
    assert turn.data["counts"] == {"bug": 1}
    assert "- row 2: ScriptError" in turn.output
    assert "Urgent" not in turn.output


def test_a_drawing_shows_maps_joins_and_conditions():
    chart = load_crew(TRIAGE).draw()
    assert re.search(r'subgraph (\w+) \["for each item"\]', chart)
    assert re.search(r'_tally -\.->\|"any urgent"\| \w+_escalate', chart)
    assert '{"join"}' in chart


@pytest.mark.parametrize("crew", sorted(ROOT.glob("configs/*/crew.yaml")), ids=lambda path: path.parent.name)
def test_every_arrow_of_a_drawing_joins_two_things_that_it_shows(crew):
    header, *lines = [line.strip() for line in load_crew(crew).draw().splitlines()]
    arrows = [re.fullmatch(r'(\w+) (?:-->|-\.->)(?:\|"[^"]*"\|)? (\w+)', line) for line in lines]
    shapes = [re.fullmatch(r'(?:subgraph )?(\w+) ?[\[({/]+"[^"]+"[\])}/]+', line) for line in lines]
    assert header == "flowchart TD"
    assert all(
        arrow or shape or line == "end" for line, arrow, shape in zip(lines, arrows, shapes, strict=True)
    )
    assert {end for arrow in arrows if arrow for end in arrow.groups()} <= {one[1] for one in shapes if one}
    assert lines.count("end") == sum(line.startswith("subgraph") for line in lines)


def test_a_label_cannot_break_a_drawing(tmp_path):
    (tmp_path / "crew.yaml").write_text(
        "agents: {end: {}}\ngraph: {steps: [{id: s, agent: end, label: 'a\"|<b>'}]}"
    )
    assert '["a#34;#124;#60;b#62;"]' in load_crew(tmp_path).draw()
