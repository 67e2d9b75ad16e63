"""Knowledge: what is checked when a crew loads, and what a model gets when it asks."""

import pytest

from steadycrew import load_crew
from steadycrew.errors import CrewError, KnowledgeError
from tests.support.docs import example
from tests.support.provider import call

CONFIG = "knowledge/billing/react_config.yaml"
FILES = {
    CONFIG: example("knowledge.md", "react_config"),
    "knowledge/billing/slots/refunds.md": "Refund within 30 days. {agent_name}",
    "knowledge/global/tone.md": "Be warm.",
    "wiki.py": example("knowledge.md", "loader"),
    "tools.py": """
        from steadycrew import KnowledgeLoader

        def lookup_order(order: int) -> str:
            "Look."
            return "found"

        def recite(state):
            return state["knowledge_context"]

        class Binary(KnowledgeLoader):
            async def read(self, path):
                return b"slots: {}"
    """,
}
CREW = "agents: {billing: {tools: [tools:lookup_order]}}\n"


async def test_an_llm_agent_loads_knowledge_with_its_dependencies_once_each(lab, provider):
    await lab.serve(CREW, FILES)
    provider.queue(call("request_slot", slots=["refnuds"]), call("request_slot", slots=["refunds"]))
    provider.queue(call("request_slot", slots=["tone"]), "Yes")
    turn = await lab.send()
    result = await turn.result()
    first, corrected, *_, last = provider.requests
    assert "Be warm" not in first.text
    assert "Read an order before" in str(first.body["tools"])
    assert "money back" in str(first.body["tools"])
    assert 'Did you mean "refunds"' in corrected.last
    assert (
        last.system
        == "## Knowledge: tone\nBe warm.\n\n## Knowledge: refunds\nRefund within 30 days. {agent_name}"
    )
    assert [step.kind for step in result.steps].count("knowledge") == 2
    assert [event.text for event in await lab.events(turn, "knowledge")] == ["tone, refunds", "tone"]
    history = await lab.history_bytes(turn)
    assert b"load_knowledge" in history
    assert b"billing: load refunds" in history


async def test_a_turn_loads_the_knowledge_that_it_began_with(lab, provider):
    crew = CREW + "policy: {tools: {lookup_order: {approval: always}}}"
    await lab.serve(crew, FILES)
    provider.queue(call("lookup_order", order=1), *[call("request_slot", slots=["tone"]), "Done"] * 2)
    turn = await lab.send()
    approval = await lab.approval(turn)
    await lab.stop()
    await lab.serve(crew, {**FILES, "knowledge/global/tone.md": "Be curt."})
    await lab.client.approve(approval.id)
    await turn.result()
    assert "Be warm." in provider.requests[-1].system
    await lab.run()
    assert "Be curt." in provider.requests[-1].system


async def test_knowledge_over_the_budget_is_an_error_and_is_not_cut(lab, provider):
    await lab.serve(CREW + "knowledge: {max_total_tokens: 5}", FILES)
    provider.queue(call("request_slot", slots=["tone"]), call("request_slot", slots=["refunds"]))
    with pytest.raises(KnowledgeError, match="knowledge.max_total_tokens"):
        await lab.run()


async def test_a_custom_agent_gets_knowledge_from_the_users_loader(lab):
    await lab.serve(
        "agents: {billing: {type: custom, handler: tools:recite}}\nknowledge: {loader: wiki:Wiki}", FILES
    )
    assert (await lab.run()).data == {"refunds": "Refund within 30 days."}


def test_a_loader_that_returns_no_text_is_refused(lab):
    with pytest.raises(CrewError, match="gave a bytes"):
        load_crew(lab.write(CREW + "knowledge: {loader: tools:Binary}", FILES))


def test_every_fault_in_the_knowledge_is_reported_at_load_with_its_line(lab):
    config = """\
        actions: {lookup_ordr: {}}
        slots:
          a: {dependencies: [b]}
          b: {dependencies: [a]}
          c: {dependencies: [absent]}
          d: {modules: [absent.md]}
          e: {modules: [../../crew.yaml]}
          f: {modules: [FOLDER/crew.yaml]}
          g: {modules: [link.md]}
          h: {modules: [slots/refunds.md], max_tokens: 2}
          i: {modules: [slots]}
    """
    folder = lab.write(CREW, {**FILES, CONFIG: config.replace("FOLDER", str(lab.folder))})
    (folder / "knowledge/billing/link.md").symlink_to(folder / "crew.yaml")
    with pytest.raises(CrewError) as refused:
        load_crew(folder)
    for line, words in {
        1: 'Did you mean "lookup_order"',
        3: "a → b → a",
        5: 'no slot "absent"',
        6: 'no file "billing/absent.md"',
        7: "outside the knowledge folder",
        8: "outside the knowledge folder",
        9: "is a link that leads out",
        10: "raise this limit of 2",
        11: "slots",
    }.items():
        assert any(f"{CONFIG}:{line}:" in one and words in one for one in str(refused.value).splitlines())
