import shutil

import pytest

from tests.support.lab import ROOT


@pytest.fixture
def research(lab):
    shutil.copytree(ROOT / "configs" / "research", lab.folder, ignore=shutil.ignore_patterns("reports"))
    return lab


async def test_rejected_it_makes_five_decisions_and_spends_a_quarter(research):
    await research.serve(scripted=True)
    turn = await research.send("agent governance")
    await research.client.reject((await research.approval(turn)).id, by="editor", reason="Not yet")
    assert "not saved" in (await turn.result()).output
    events = (await research.client.audit(research.name)).items
    assert [(event.decision, " → ".join(event.chain), event.cost_usd) for event in events] == [
        ("allow", "researcher → search_documents", 0.05),
        ("allow", "researcher → search_documents", 0.05),
        ("allow", "researcher → writer → compose_report", 0.10),
        ("allow", "researcher → writer → critic → review_text", 0.05),
        ("deny", "researcher → writer → critic → write_file", 0),
    ]
    report = await research.client.budget(research.name)
    assert (report.spent_usd, report.limit_usd) == (0.25, 2.0)
    assert report.by_agent == {"researcher": 0.10, "writer": 0.10, "critic": 0.05}
    assert not (research.folder / "reports").exists()
    assert "researcher → writer → critic → write_file" in (await research.cli("audit", research.name)).out


async def test_approved_it_writes_what_the_search_found(research):
    (research.folder / "documents" / "birds.md").write_text("# Birds\n\nPuffins nest\nin burrows.\n")
    done = await research.cli("run", research.folder, "Where do puffins nest?", "--scripted", "--approve")
    assert (done.code, done.out) == (0, "The report passed review, and is saved as reports/report.md.\n")
    report = (research.folder / "reports" / "report.md").read_text()
    assert report.startswith("# Research summary\n\n- Puffins nest in burrows. [birds.md]\n")


async def test_it_stops_when_the_documents_say_nothing(research):
    await research.serve(scripted=True)
    assert "say nothing" in (await research.run("zebra migration")).output
