"""The rules for names, and the forms of plug-ins."""

import pytest

from steadycrew import load_crew
from steadycrew.errors import CrewError

CODE = """
class Anything:
    def __init__(self, mark):
        self.mark = mark
    def count(self, text):
        return 1
    def read(self, path):
        return "" if path.endswith("yaml") else self.mark
    order = aembed_query = save = load = delete = acquire = release = count
    before_invoke = after_invoke = on_error = count

made = Anything("made")
"""


@pytest.fixture
def load(tmp_path):
    def load(yaml):
        (tmp_path / "code.py").write_text(CODE)
        (tmp_path / "crew.yaml").write_text(yaml)
        return load_crew(tmp_path)

    return load


@pytest.mark.parametrize(
    "yaml",
    [
        "agents: {NAME: {}}",
        "agents: {a: {}}\nteams: {NAME: {members: [a]}}",
        "agents: {a: {}}\ngraph: {steps: [{id: NAME, agent: a}]}",
        "agents: {a: {}}\ngraph: {name: NAME, steps: [{id: a}]}",
        "agents: {a: {}}\ngraph: {steps: [{id: a}], joins: [{id: NAME, inputs: [a]}]}",
    ],
)
@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("réception", "only the letters a-z and A-Z, digits, _ and -, so not 'é'. Write \"reception\"."),
        ("受付", "so not '受'."),
        ("2nd", "start with a letter."),
        ("n" * 65, "at most 64 characters, and it has 65."),
    ],
)
def test_a_name_is_refused_by_the_rule_that_it_breaks(load, yaml, name, rule):
    with pytest.raises(CrewError) as raised:
        load(yaml.replace("NAME", name))
    assert rule in str(raised.value)


def test_every_plug_in_takes_arguments_and_the_plan_holds_none(load):
    crew = load("""
        x-plugin: &plugin {use: "code:Anything", with: {mark: hush}}
        agents: {a: {middleware: [*plugin]}}
        middleware: [*plugin]
        context: {eviction_strategy: *plugin, token_counter: *plugin}
        session: {embeddings: *plugin, store: *plugin}
        policy: {rate_limiter: *plugin}
        knowledge: {loader: {use: "code:Anything", with: {mark: Be kind.}}}
    """)
    made = crew.plugins
    objects = [made.eviction, made.counter, made.embeddings, made.store, made.limiter, *made.middleware["a"]]
    assert [one.mark for one in objects] == ["hush"] * 7
    assert crew.plan.nodes["a"].prompt == "Be kind."
    assert "hush" not in crew.plan.model_dump_json()


def test_a_built_in_strategy_is_the_same_in_both_forms_and_idle_arguments_are_reported(load):
    yaml = "agents: {a: {}}\ncontext: {eviction_strategy: STRATEGY}"
    assert (
        load(yaml.replace("STRATEGY", "{use: fifo}")).version
        == load(yaml.replace("STRATEGY", "fifo")).version
    )
    assert (
        "is an object already" in load(yaml.replace("STRATEGY", "{use: code.made, with: {a: 1}}")).warnings[0]
    )
    with pytest.raises(CrewError, match="takes no arguments"):
        load(yaml.replace("STRATEGY", "{use: fifo, with: {a: 1}}"))
