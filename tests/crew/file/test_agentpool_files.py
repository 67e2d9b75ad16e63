"""Files in AgentPool's forms load and run as they would there, or name the feature that is lacking."""

import contextlib
import copy
import json
import sys
import textwrap

import jsonschema
import pytest
from ruamel.yaml import YAML

from steadycrew import load_crew
from steadycrew.errors import CrewError
from tests.support.docs import example
from tests.support.provider import call, say

STOCK = '''
from langchain_core.tools import tool
from pydantic import BaseModel

def count(item: str) -> int:
    """Count."""
    return len(item)

def discard(item: str) -> str:
    """Discard."""
    return f"{item} is gone"

@tool("write_off")
def scrap(item: str) -> str:
    """Scrap."""

class Tally(BaseModel):
    total: int
'''
SERVER = """
from fastmcp import FastMCP
server = FastMCP("depot")
server.tool(lambda: "aisle 9", name="locate")
server.tool(lambda: "wiped", name="wipe")
server.run(show_banner=False, log_level="CRITICAL")
"""


@pytest.fixture
def load(tmp_path):
    def load(yaml):
        (tmp_path / "stock.py").write_text(STOCK)
        (tmp_path / "pool.yml").write_text(textwrap.dedent(yaml).lstrip())
        return load_crew(tmp_path / "pool.yml")

    return load


async def test_the_manuals_pool_runs_with_its_tools_workers_gate_and_response(lab, provider):
    crew = await lab.serve(example("moving/agentpool.md", "pool"), {"stock.py": STOCK}, base_url=provider.url)
    provider.queue(
        call("transfer_to_clerk", task="Clear the nails"),
        call("count_stock", item="nails"),
        call("discard", item="nails"),
        say("Five are gone"),
        say('{"removed": -5, "items": ["nails"]}'),
        say('{"removed": 5, "items": ["nails"]}'),
    )
    turn = await lab.send()
    approval = await lab.approval(turn)
    await lab.client.approve(approval.id, by="ops")

    assert (await turn.result()).data == {"removed": 5, "items": ["nails"]}
    assert (approval.tool, crew.warnings) == ("discard", [])
    manager, clerk, counted, discarded, *_ = provider.requests
    assert "Stock clerk" in manager.body["tools"][0]["function"]["description"]
    assert clerk.body["tools"][0]["function"]["description"] == "Count what is on the shelf."
    assert (manager.body["temperature"], manager.body["max_completion_tokens"]) == (0.2, 500)
    assert (counted.last, discarded.last) == ("5", "nails is gone")


async def test_a_listed_mcp_server_is_every_agents_and_library_functions_are_tools(lab, provider):
    yaml = f"""
        mcp_servers:
          - {{command: '{sys.executable}', args: [server.py], disabled_tools: [wipe]}}
        agents:
          finder:
            tools:
              - {{type: import_tools, tools: [{{import_path: os.listdir, name: list_shelf}}]}}
            connections: [{{type: node, name: checker}}]
          checker:
    """
    await lab.serve(yaml, {"server.py": SERVER, "shelf/nails.txt": ""})
    provider.queue(
        call("list_shelf", path=str(lab.folder / "shelf")), "Nails", call("locate"), call("wipe"), "Ok"
    )
    assert (await lab.run()).output == "Ok"
    assert json.loads(provider.requests[1].last) == ["nails.txt"]
    assert provider.requests[3].last == "aisle 9"
    assert "wiped" not in provider.requests[4].last


async def test_a_models_settings_reach_its_provider(lab, provider):
    yaml = f"""
        agents:
          first:
            model:
              {{identifier: 'openai:gpt-4o', base_url: '{provider.url}', seed: 3, logit_bias: {{"7": -50}},
               stop_sequences: [END], parallel_tool_calls: false, timeout: 300}}
            tools: [stock.count]
            connections: [{{type: node, name: second}}]
          second:
            model:
              {{type: anthropic, identifier: claude-haiku-4-5, base_url: '{provider.anthropic_url}', seed: 3,
               max_tokens: 64, cache_messages: true}}
    """
    crew = await lab.serve(yaml, {"stock.py": STOCK})
    provider.queue("One", "Two")
    assert (await lab.run()).output == "Two"
    first, second = (request.body for request in provider.requests)
    sent = [first[key] for key in ("seed", "logit_bias", "stop", "parallel_tool_calls")]
    assert sent == [3, {"7": -50}, ["END"], False]
    assert (second["max_tokens"], second["cache_control"]) == (64, {"type": "ephemeral"})
    assert "anthropic has no such setting" in crew.warnings[0]
    assert crew.plan.timeout.llm_call_seconds == 300


@pytest.mark.parametrize(
    ("written", "names"),
    [
        ("{type: string, identifier: 'openai:gpt-5'}", ["openai:gpt-5"]),
        ("{provider: openai, model: gpt-5}", ["openai:gpt-5"]),
        ("{provider: in-house, identifier: 'openai:gpt-5'}", ["openai:gpt-5"]),
        ("{provider: ollama, model: 'qwen3:8b'}", ["ollama:qwen3:8b"]),
        ("{provider: ollama, identifier: 'mistral:7b'}", ["ollama:mistral:7b"]),
        ("{provider: ollama, identifier: 'qwen3:8b'}", ["ollama:qwen3:8b"]),
        ("{provider: azure, identifier: '${UNSET_MODEL:-gpt-4o}'}", ["azure_openai:gpt-4o"]),
        ("{provider: openai, identifier: '${UNSET_MODEL:-openai:gpt-4o}'}", ["openai:gpt-4o"]),
        ("{identifier: '${UNSET_MODEL:-openai:gpt-4o}'}", ["openai:gpt-4o"]),
        ("{identifier: 'grok:${UNSET_MODEL:-grok-4}'}", ["xai:grok-4"]),
        ("{identifier: gpt-5}", ["gpt-5"]),
        ("{type: gemini, identifier: gemini-2.5-pro}", ["google_genai:gemini-2.5-pro"]),
        ("google-gla:gemini-2.5-pro", ["google_genai:gemini-2.5-pro"]),
        ("{identifier: 'ollama:qwen3:8b'}", ["ollama:qwen3:8b"]),
        ("{type: fallback, models: [gpt-5, {identifier: 'grok:grok-4'}]}", ["gpt-5", "xai:grok-4"]),
    ],
)
def test_each_form_of_a_model_names_the_right_one(load, written, names):
    model = load(f"agents:\n  a:\n    model: {written}").plan.nodes["a"].model
    assert [one.name for one in model.with_fallbacks()] == names


@pytest.mark.parametrize("more", ["", ", description: Bin it."])
def test_an_imported_tool_keeps_its_own_name_and_is_gated_under_it(load, more):
    plan = load(f"""
        agents:
          a: {{tools: [{{import_path: stock.scrap, requires_confirmation: true{more}}}]}}
        policy: {{agents: {{a: {{tools: {{write_off: {{cost_usd: 2}}}}}}}}}}
    """).plan
    rule = plan.policy.rule("a", "write_off")
    assert (plan.nodes["a"].tools[0].name, rule.approval, rule.cost_usd) == ("write_off", "always", 2)


@pytest.mark.parametrize("entry", ["use: 'stock:discard'", "import_path: stock.discard"])
@pytest.mark.parametrize(
    ("policy", "lost"),
    [
        ("tools: {discard: {approval: always}}", "gate"),
        ("tools: {'dis*': {allow: false}}", "ban"),
        ("agents: {'*': {tools: {discard: {cost_usd: 1}}}}", "price"),
        ("tools: {'*': {approval: always}, discard: {approvers: [ann]}}", "approvers"),
        ("tools: {discard: {approval: always}}, agents: {a: {tools: {'*': {cost_usd: 1}}}}", "gate"),
        ("tools: {discard: {approval: always}, bin: {approval: never}}", None),
        ("tools: {'*': {approval: always, cost_usd: 1}}", None),
        ("agents: {a: {tools: {discard: {allow: false}}}}", None),
    ],
)
def test_a_new_name_sheds_no_rule_in_silence(load, entry, policy, lost):
    agents = f"{{a: {{tools: [stock.discard]}}, b: {{tools: [{{{entry}, name: bin}}]}}}}"
    refusal = pytest.raises(CrewError, match=f'"bin", the tool would lose the {lost} of "discard"')
    with refusal if lost else contextlib.nullcontext():
        load(f"entry: a\nagents: {agents}\npolicy: {{{policy}}}")


def test_servers_are_read_from_command_lines_and_urls(load):
    crew = load("""
        mcp_servers: ['uvx depot --root "my files"', {command: idle, enabled: false}]
        agents:
          a:
            mcp_servers:
              - uvx other
              - https://user:secret@depot.example/mcp
              - {name: tax, type: stdio, command: taxes, enabled_tools: [rate]}
              - {command: vault, enabled_tools: []}
    """)
    assert crew.plan.nodes["a"].mcp_servers == ["uvx", "uvx-2", "depot.example", "tax"]
    assert crew.file.mcp_servers["uvx"].args == ["depot", "--root", "my files"]
    assert crew.file.mcp_servers["tax"].tools == ["rate"]


def test_a_response_accepts_what_its_fields_allow_and_nothing_else(load):
    crew = load("""
        responses:
          Count: {response_schema: {type: import, import_path: stock.Tally}}
        entry: a
        agents:
          b: {output_type: Count}
          a:
            output_type:
              output_retries: 4
              response_schema:
                fields:
                  tags: {type: "list[str]", constraints: {min_length: 1}}
                  prices: {type: "dict[str, float]"}
                  size: {type: "Literal['s', 'l'] | None"}
                  grade: {type: enum, values: [1, 2]}
                  note: {type: str, max_length: 3, optional: true}
                  boxes: {type: int, default: 1}
    """)
    node = crew.plan.nodes["a"]
    fits = jsonschema.Draft202012Validator(node.output_schema).is_valid
    good = {"tags": ["x"], "prices": {"x": 1.5}, "size": None, "grade": 2}
    bad = [{"tags": []}, {"tags": [1]}, {"prices": {"x": "1"}}, {"size": "m"}, {"grade": 3}, {"note": "long"}]
    assert fits(good) and fits(good | {"note": None}) and not fits({"tags": ["x"]})
    assert not any(fits(good | change) for change in bad)
    assert (node.max_consecutive_errors, crew.plan.nodes["b"].output_class) == (5, "stock.Tally")


def test_a_pool_that_names_no_start_uses_its_first_agent_and_says_so(load):
    crew = load("""
        agents:
          first:
            name: The First
            tools: [{type: file_access}]
            session: {max_messages: 8}
          second: {display_name: The Second, session: {max_messages: 8}}
    """)
    first, second = crew.plan.nodes.values()
    assert (crew.plan.entry, first.description, second.description) == ("first", "The First", "The Second")
    assert [tool.name for tool in first.tools] == ["read_file", "write_file"]
    assert crew.plan.session.max_turns == 4
    assert "no tool to list, search, delete or download files" in crew.warnings[0]
    assert 'every turn goes to the first, "first"' in crew.warnings[-1]


def test_the_default_agent_starts_with_its_named_model_and_built_in_tools(load):
    plan = load("""
        default_agent: b
        model_variants: {quick: {type: openai, identifier: gpt-5, api_type: responses, max_tokens: 9}}
        agents:
          a: {}
          b: {model: quick, tools: [{type: bash}, {type: read, requires_confirmation: true}]}
    """).plan
    node = plan.nodes[plan.entry]
    assert (node.model.name, node.model.params) == (
        "openai:gpt-5",
        {"max_tokens": 9, "use_responses_api": True},
    )
    assert [tool.name for tool in node.tools] == ["run_bash", "read_file"]
    assert plan.policy.rule("b", "read_file").approval == "always"


def test_a_default_agent_with_connections_still_has_them_followed(load):
    crew = load("default_agent: a\nagents: {a: {connections: [{type: node, name: b}]}, b: {}}")
    assert crew.plan.entry == "pipeline" and "default_agent: this is not used" in crew.warnings[0]


def test_delegation_adds_to_a_supervisors_routes(load):
    nodes = load("agents: {lead: {type: supervisor}, a: {toolsets: [{type: subagent}]}, b: {}}").plan.nodes
    assert [node.targets for node in nodes.values()] == [["a", "b"], ["lead", "b"], []]


@pytest.mark.parametrize(
    ("keys", "line", "expected"),
    [
        ("type: agui\nendpoint: http://localhost:1\ntimeout: 5", 3, "not offered: AG-UI agents"),
        ("model: test:test-model", 3, "not offered: AgentPool's test model"),
        ("model: {identifier: 'test:test-model'}", 3, "not offered: AgentPool's test model"),
        ("model:\n  type: input", 4, "not offered: a person in place of a model"),
        ("model:\n  identifier: gpt-5\n  temprature: 1", 5, 'Did you mean "temperature"'),
        ("tools:\n- type: bash\n- type: skills", 5, "not offered: skills"),
        ("tools:\n- type: file_access\n  fs: s3://bucket", 5, 'the setting "fs" of the toolset'),
        ("tools:\n- type: agent_cli", 4, "makes and manages others during a turn"),
        ("tools:\n- type: import", 4, 'the key "import_path" is missing'),
        ("tools:\n- type: web_search", 4, 'not offered: tools of type "web_search"'),
        ("tools:\n- import_path: __main__.count", 4, "in place of __main__"),
        (
            "tools:\n- {import_path: a.b, enabled: false}\n- import_path: stock.cuont",
            5,
            'Did you mean "count"',
        ),
        ("tools:\n- {import_path: stock.count, name: dénombre}", 4, "so not 'é'. Write \"denombre\""),
        ("event_handlers: [{type: tts-openai}]", 3, "not offered: event handlers"),
        ("session:\n  session: {since: 1h}", 3, "not offered: loading past messages"),
        ("system_prompt:\n- {type: function, function: a.b}", 4, "prompts that a function makes"),
        ("mcp_servers:\n- https://depot.example/sse", 4, "older SSE transport"),
        ("mcp_servers:\n- uvx 'depot", 4, "a quote that isn't closed"),
        ("mcp_servers:\n- depot", 4, 'there is no MCP server "depot"'),
        ("requires_tool_confirmation: ALWAYS", 3, 'Did you mean "always"'),
        ("capabilities: [{type: loop_detection}]", 3, "not offered: AgentPool's capabilities"),
        ("workers:\n- nobody", 4, 'there is no agent "nobody"'),
        ("output_type:\n  response_schema:\n    fields:\n      n: {type: 'exit()'}", 6, "is no type"),
    ],
)
def test_what_cannot_be_loaded_is_named_once_at_its_line(load, keys, line, expected):
    with pytest.raises(CrewError) as raised:
        load("agents:\n  a:\n" + textwrap.indent(keys, "    "))
    (problem,) = str(raised.value).splitlines()
    assert f"pool.yml:{line}: " in problem and expected in problem


def places(value, place=()):
    inner = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in inner:
        yield (*place, key)
        yield from places(item, (*place, key))


@pytest.mark.parametrize("wrong", [None, [["x"]]])
def test_a_value_of_the_wrong_shape_anywhere_never_crashes_the_loader(load, wrong):
    pool = YAML(typ="safe").load(example("moving/agentpool.md", "pool"))
    pool["mcp_servers"] = [{"command": "depot", "disabled_tools": ["wipe"]}]
    pool["agents"]["third"] = {"model": "quick", "toolsets": [{"type": "subagent"}], "retries": 2}
    pool |= {"default_agent": "manager", "model_variants": {"quick": {"identifier": "openai:gpt-5"}}}
    refused = 0
    for *parents, key in places(pool):
        changed = holder = copy.deepcopy(pool)
        for parent in parents:
            holder = holder[parent]
        holder[key] = wrong
        try:
            load(json.dumps(changed))
        except CrewError as error:
            assert "pool.yml:1: " in str(error)
            refused += 1
    assert refused
