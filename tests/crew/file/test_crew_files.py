"""Loading crews: what is accepted, and how each fault is reported."""

import json
import textwrap

import jsonschema
import pytest
from ruamel.yaml import YAML

from steadycrew import Worker, load_crew
from steadycrew.crew.file.schema import json_schema
from steadycrew.errors import CrewError
from tests.support.lab import ROOT
from tests.support.provider import call, say

TOOLS = 'def refund(order: int, amount: float) -> str:\n    """Refund an order."""\n    return "ok"\n'
CLEAN = """\
model: openai:gpt-5-mini
agents:
  - name: billing
    description: Café refunds
    prompt_file: prompt.md
    tools: [tools:refund]
    return_direct: true
policy:
  tools:
    refund:
      approval: always
session:
  enabled: false
"""


@pytest.fixture
def write(tmp_path):
    def write(yaml, files=None, encode=str.encode, folder="desk"):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "tools.py").write_text(TOOLS)
        for name, text in {
            "crew.yaml": textwrap.dedent(yaml),
            "prompt.md": "Bé kind.\nAlways.\n",
            **(files or {}),
        }.items():
            (tmp_path / folder / name).write_bytes(encode(text))
        return tmp_path / folder

    return write


def problems(folder, **options):
    with pytest.raises(CrewError) as raised:
        load_crew(folder, **options)
    return [line.removeprefix(f"{folder}/") for line in str(raised.value).splitlines()]


def test_every_problem_is_reported_at_once_with_its_line_and_the_nearest_name(write):
    yaml = """\
    model: openai:gpt-5-mini
    agents:
      - name: supervisor
        type: supervisor
        descripton: Routes
      - name: billing
        tools: [tools:refund, tools:refunds]
    topology:
      edges: [{from_agent: supervisor, to_agent: biling}]
    policy:
      tools:
        refnud: {approval: always}
    limits: {max_steps: 5}
    limits: {max_steps: 6}
    """
    assert sorted(problems(write(yaml))) == [
        'crew.yaml:12: policy.tools.refnud: no agent has a tool "refnud". Did you mean "refund"?',
        "crew.yaml:14: limits: duplicate key; the first is on line 13. Merge the two.",
        'crew.yaml:5: agents.supervisor.descripton: unknown key "descripton". Did you mean "description"?',
        'crew.yaml:7: agents.billing.tools[1]: module "tools" has no "refunds". Did you mean "refund"?',
        'crew.yaml:9: topology.edges[0].to_agent: there is no agent "biling". Did you mean "billing"?',
    ]


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ("      approval", "    approval", 11, "must be a mapping"),
        ("      approval", "  approval", 11, 'unknown key "approval"'),
        ("      approval", "approval", 11, 'unknown key "approval"'),
        ("      approval", "\tapproval", 11, "tab"),
        ("approval: always", "approval:", 11, "empty"),
        ("always", "allways", 11, 'no variable "allways"'),
        ("always", "args.amount >", 11, "expression"),
        ("always", "amount > 50", 11, 'no variable "amount"'),
        ("always", "!!python/name:os.system", 11, "tag"),
        ("Café refunds", "Refunds: all of them", 4, "not valid YAML"),
        ("Café refunds", "${NOT_SET_ANYWHERE}", 4, "NOT_SET_ANYWHERE is not set"),
        ("approval: ", "approval:\xa0", 11, "no-break space"),
        ("model:", "```yaml\nmodel:", 1, "code fence"),
        ("openai:", "opnai:", 1, 'Did you mean "openai"'),
        ("name: billing", "name: two words", 3, "a name must"),
        ("prompt.md", "missing.md", 5, "missing.md"),
        ("tools:refund", "tols:refund", 6, 'Did you mean "tools"'),
        ("tools:refund", "tools:refund, tools:refund", 6, "is taken"),
        ("return_direct: true", "return_direct: maybe", 7, "true or false"),
        ("return_direct: true", "type: supervsor", 7, 'Did you mean "supervisor"'),
        ("return_direct: true", "handler: tools:refund", 7, "type custom"),
        ("return_direct: true", "type: acp", 7, "not offered"),
        ("policy:", "  - name: billing\npolicy:", 8, "already an agent"),
        ("policy:", "  - name: other\npolicy:", 2, "which agent starts"),
        ("policy:", f"  - {{name: boss, type: supervisor}}\n  - name: {'x' * 60}\npolicy:", 9, "too long"),
        ("session:", "---\nsession:", 12, "second YAML document"),
    ],
)
def test_a_fault_is_refused_at_its_line(write, old, new, line, cause):
    found = problems(write(CLEAN.replace(old, new, 1)))
    assert any(problem.startswith(f"crew.yaml:{line}:") and cause in problem for problem in found), found


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.rstrip().encode(),
        lambda text: text.replace("true", "Yes").replace("false", "no").replace("always\n", "YES\n").encode(),
    ],
)
def test_files_as_people_save_them_give_the_same_crew(write, encode):
    assert load_crew(write(CLEAN)).version == load_crew(write(CLEAN, encode=encode)).version


def test_another_encoding_is_named_as_the_cause(write):
    assert "UTF-8" in problems(write(CLEAN, encode=lambda text: text.encode("cp1252")))[0]


BOMB = "x-0: &a0 [x, x]\n" + "".join(
    f"x-{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 10)
)


@pytest.mark.parametrize(
    ("yaml", "cause"),
    [
        ("", "empty"),
        ("- a list", "mapping"),
        (CLEAN + "#" * 1_100_000, "large|limit|over"),
        (BOMB + CLEAN, "100,000 values"),
        ("agents: " + "[" * 5000 + "]" * 5000, "60 deep"),
        ("agents: &self [*self]", "refers to itself"),
        ("limits: {max_steps: " + "9" * 5000 + "}", "not valid"),
    ],
    ids=["empty", "list", "size", "aliases", "depth", "cycle", "digits"],
)
def test_a_file_past_the_limits_is_refused(write, yaml, cause):
    with pytest.raises(CrewError, match=cause):
        load_crew(write(yaml))


def test_anchors_and_variables_work_in_settings_and_prompts_are_left_alone(write, monkeypatch):
    monkeypatch.delenv("DESK_STEPS", raising=False)
    yaml = """
    x-shared: &shared {model: "${DESK_MODEL:-openai:gpt-5-nano}"}
    agents: {a: {<<: *shared, system_prompt: "Costs ${PRICE}"}}
    limits: {max_steps: "${DESK_STEPS}"}
    """
    plan = load_crew(write(yaml, {".env": "DESK_STEPS=7"})).plan
    assert (plan.nodes["a"].model.name, plan.nodes["a"].prompt, plan.limits.max_steps) == (
        "openai:gpt-5-nano",
        "Costs ${PRICE}",
        7,
    )


def test_an_import_that_fails_is_reported_with_its_own_line(write):
    (problem,) = problems(write("agents: {a: {tools: [broken:f]}}", {"broken.py": "x = 1\nx / 0\n"}))
    assert "ZeroDivisionError" in problem and "broken.py:2" in problem


def test_a_crew_with_something_unbound_loads_but_is_not_served(write):
    folder = write("agents: {boss: {type: supervisor}, greeter: {type: custom}}")
    (folder / "crew.yaml").rename(folder / "config.yml")
    assert len(load_crew(folder).unbound) == 2
    with pytest.raises(CrewError, match='"greeter" has no code'):
        Worker(load_crew(folder, model="openai:gpt-5-mini"))
    assert (
        load_crew(
            folder / "config.yml", model="openai:gpt-5-mini", agents={"greeter": lambda state: "Hi"}
        ).unbound
        == []
    )


@pytest.mark.parametrize(
    "file", sorted((ROOT / "configs").glob("*/crew.yaml")), ids=lambda file: file.parent.name
)
def test_each_shipped_crew_loads_and_fits_the_json_schema(file):
    assert load_crew(file).unbound == [] and load_crew(file, scripted=True).unbound == []
    jsonschema.validate(YAML(typ="safe").load(file), json.loads(json.dumps(json_schema())))


async def test_braces_in_a_prompt_and_template_code_in_a_message_stay_text(lab, provider):
    prompt = 'You are {agent_name}. Reply as {"ok": {true}} {{ 7 * 7 }} {unknown} {'
    await lab.serve("agents: {a: {prompt_file: prompt.md}}", {"prompt.md": prompt})
    provider.queue(say("Hi"))
    await lab.run("{agent_name} {{ 7 * 7 }} ${HOME}")
    assert provider.requests[0].system == prompt.replace("{agent_name}", "a")
    assert provider.requests[0].last == "{agent_name} {{ 7 * 7 }} ${HOME}"


async def test_two_crews_on_one_worker_each_have_their_own_modules(lab, provider, write):
    yaml = f"model: {{name: m, base_url: '{provider.url}'}}\nagents: {{a: {{tools: [tools:whose]}}}}"
    crews = []
    for name in ("left", "right"):
        files = {
            "tools.py": "import names\ndef whose() -> str:\n    return names.NAME",
            "names.py": f"NAME = {name!r}",
        }
        crews.append(load_crew(write(yaml, files, folder=f"{lab.name}-{name}")))
    async with Worker(*crews, **lab.addresses):
        for crew in crews:
            provider.queue(call("whose"), say("Done"))
            await (await lab.client.send(crew.name, "Hello")).result()
    assert [request.last for request in provider.requests[1::2]] == ["left", "right"]


def test_a_crew_never_gets_the_values_in_another_crews_env_file(write):
    yaml = "agents: {a: {description: '${DESK_OWNER:-nobody}'}}"
    crews = [
        load_crew(write(yaml, files, folder=name))
        for name, files in (("a", {".env": "DESK_OWNER=a"}), ("b", {}))
    ]
    assert [crew.plan.nodes["a"].description for crew in crews] == ["a", "nobody"]


def test_a_message_in_the_place_of_the_crew_is_refused():
    with pytest.raises(CrewError, match="folder first"):
        load_crew("word " * 100)
