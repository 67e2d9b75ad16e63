"""Knowledge that no agent will get is warned of, and knowledge in order is not."""

import pytest

from steadycrew import load_crew
from tests.support.lab import ROOT

CONFIG = "slots: {refunds: {description: Refund rules, modules: [refunds.md]}}"
BILLING = "agents: {billing: {}}\n"
CODE = """
from langgraph.graph import START, MessagesState, StateGraph
graph = StateGraph(MessagesState).add_node("n", lambda state: {}).add_edge(START, "n")

def passed_on(state):
    return {"messages": list(state["knowledge_context"].values())}

class Empty:
    def read(self, path):
        raise FileNotFoundError(path)
"""


def knowledge(folder, config="react_config.yaml"):
    return {f"{folder}/{config}": CONFIG, f"{folder}/refunds.md": "Refund within 30 days."}


SOUND = knowledge("knowledge/billing")


def load(root, yaml, files):
    for name, text in {"crew.yaml": f"name: shop\n{yaml}", "code.py": CODE, **files}.items():
        (root / "shop" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "shop" / name).write_text(text)
    return load_crew(root / "shop")


@pytest.mark.parametrize(
    ("yaml", "files", "expected"),
    [
        (
            BILLING + "knowledge: {base_dir: handbok}",
            knowledge("handbook/billing"),
            'Did you mean "handbook"',
        ),
        (BILLING, knowledge("handbook/billing"), "set `base_dir: handbook`"),
        (BILLING, knowledge("Knowlege/billing"), "set `base_dir: Knowlege`"),
        (BILLING, {"knowledge_base/faq.md": "Ask us."}, "faq.md in"),
        (BILLING, knowledge("docs/knowledge/billing"), "set `base_dir: docs/knowledge`"),
        (BILLING, knowledge("../knowledge/billing"), "set `base_dir: ../knowledge`"),
        (BILLING, knowledge("billing"), "set `base_dir: .`"),
        (BILLING, knowledge("src/shop/agents/billing"), "set `base_dir: src/shop/agents`"),
        (BILLING, knowledge("handbook"), "handbook/react_config.yaml is not read"),
        (BILLING, knowledge("billing/knowledge"), "Move it to knowledge/<agent>/"),
        (BILLING, {"react_core.md": "Be kind."}, "Move it to knowledge/<agent>/"),
        (BILLING, knowledge("knowledge"), "no agent is given react_config.yaml, refunds.md"),
        (BILLING, knowledge("knowledge/billing", "react_config.yml"), "Rename it to react_config.yaml"),
        (BILLING, knowledge("knowledge/billing", "React-Config.yaml.txt"), "Rename it to react_config.yaml"),
        (BILLING, SOUND | {"knowledge/billing/react_core.txt": "Be kind."}, "Rename it to react_core.md"),
        (BILLING, SOUND | {"knowledge/billing/react_config.yml": ""}, "Merge it into react_config.yaml"),
        (BILLING, knowledge("knowledge/biling"), 'Rename it to "billing"'),
        (BILLING, knowledge("knowledge/shipping"), 'there is no agent "shipping"'),
        (BILLING, {"knowledge/billing/refunds.md": "30 days."}, "has no react_config.yaml"),
        (BILLING, SOUND | {"knowledge/billing/slots/tax.md": "20%"}, "no module names slots/tax.md"),
        (BILLING, SOUND | {"knowledge/global/tone.md": "Be kind."}, "no agent is given global/tone.md"),
        (BILLING, SOUND | knowledge("llm_resources/billing"), "llm_resources/billing comes first"),
        (
            BILLING,
            {"knowledge/billing/react_config.yaml": "slots: {tax: {}}"},
            "react_config.yaml:1: slots.tax",
        ),
        (BILLING, SOUND | {"knowledge/billing/refunds.md": "\n"}, "refunds.md is empty"),
        ("agents: {billing: {prompt_file: billing.md}}", {"billing.md": ""}, "billing.md is empty"),
        (BILLING + "teams: {desk: {members: [billing]}}", knowledge("knowledge/desk"), '"desk" is a team'),
        (BILLING + "knowledge: {enabled: true}", {}, "no agent has any knowledge"),
        (BILLING + "knowledge: {loader: 'code:Empty'}", {}, "no agent gets knowledge"),
        ("agents: {billing: {type: graph, graph: 'code:graph'}}", SOUND, "a graph can't request any"),
        (
            "agents: {billing: {type: graph, graph: 'code:graph'}}",
            {"knowledge/billing/react_core.md": "Be kind."},
            "a graph writes its own prompts",
        ),
    ],
)
def test_knowledge_that_is_not_used_is_warned_of(tmp_path, yaml, files, expected):
    assert expected in "\n".join(load(tmp_path, yaml, files).warnings)


def test_a_folder_with_a_capital_is_loaded_or_warned_of_as_the_disk_has_it(tmp_path):
    crew = load(tmp_path, BILLING, knowledge("knowledge/Billing"))
    ignores_case = (tmp_path / "shop/knowledge/billing").exists()
    assert bool(crew.describe()["agents"]["billing"]["knowledge"]) == ignores_case
    assert any('Rename it to "billing"' in warning for warning in crew.warnings) != ignores_case


@pytest.mark.parametrize(
    ("yaml", "files"),
    [
        (BILLING, SOUND | {"knowledge/README.md": "", "knowledge/billing/.DS_Store": "", "docs/a.md": ""}),
        (BILLING, {"knowledge/__init__.py": "", "billing/notes.md": "", "resources/logo.svg": ""}),
        (BILLING, {"knowledge/__init__.py": "", "knowledge/index.json": "", "knowledge/data/a.txt": ""}),
        (BILLING, {"rag_config.yaml": "", "etc/read_config.sh": "", "web/react.config.js": ""}),
        (BILLING, {"venv/pyvenv.cfg": "", **knowledge("venv/lib/billing")}),
        ("agents: {billing: {type: graph, graph: 'code:graph'}}", {"knowledge/faq.md": "Ask us."}),
        (BILLING, {"other/crew.yaml": "", **knowledge("other/knowledge/billing")}),
        (BILLING + "knowledge: {base_dir: .}", knowledge("billing") | {"docs/a.md": ""}),
        (BILLING + "knowledge: {base_dir: knowledge}", SOUND),
        (BILLING + "knowledge: {enabled: false}", knowledge("knowledge/biling")),
        ("entry: a\nagents: {a: {}, billing: {knowledge_enabled: false}}", SOUND),
        ("agents: {billing: {type: graph, graph: 'code:graph', map_input: 'code:passed_on'}}", SOUND),
    ],
)
def test_knowledge_that_is_used_or_turned_off_gets_no_warning(tmp_path, yaml, files):
    assert load(tmp_path, yaml, files).warnings == []


@pytest.mark.parametrize("crew_file", [{}, {"crew.yaml": "policy: {tools: {'*': {cost_usd: 1}}}"}])
def test_a_langgraph_projects_own_knowledge_folder_gets_no_warning(tmp_path, crew_file):
    (tmp_path / "knowledge").mkdir()
    project = {
        "langgraph.json": '{"dependencies": ["."], "graphs": {"a": "./flow.py:graph"}}',
        "flow.py": CODE,
    }
    for name, text in {**project, **crew_file, "knowledge/faq.md": "Ask us."}.items():
        (tmp_path / name).write_text(text)
    assert load_crew(tmp_path).warnings == []


def test_misplaced_knowledge_leaves_the_crews_version_as_it_was(tmp_path):
    bare = load(tmp_path / "bare", BILLING, {})
    assert load(tmp_path, BILLING, knowledge("knowledge/billing", "react_config.yml")).version == bare.version


def test_no_shipped_crew_has_a_warning():
    assert [
        warning for file in ROOT.glob("configs/*/crew.yaml") for warning in load_crew(file).warnings
    ] == []
