"""Teams and connections, alone, with a graph, and under a supervisor."""

import pytest

from steadycrew import load_crew
from steadycrew.errors import CrewError
from tests.support.docs import example
from tests.support.pipelines import code, on_mock
from tests.support.provider import call

AGENTS = "x-echo: &echo {type: custom, handler: steps:echo}\nagents: {a: *echo, b: *echo, c: *echo}\n"


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("teams: {t: {members: [a, b, a]}}", "a(b(a(x)))"),
        ("teams: {t: {members: [u, c]}, u: {mode: parallel, members: [b, a]}}", "c(b(x),a(x))"),
        ("teams: {t: {members: [a, b]}}\ngraph: {steps: [{id: c}, {id: s, agent: t}]}", "b(a(c(x)))"),
        ("teams: {t: {members: [a, b]}}\ngraph: {steps: [{id: c}]}", ["c(x)", "b(a(x))"]),
        ("teams: {t: {members: [a, b], connections: [{name: c}]}}", "c(b(a(x)))"),
        ("teams: {t: {members: [a]}, u: {members: [b]}}\nentry: u", "b(x)"),
    ],
)
async def test_teams_nest_and_mix_with_a_graph(lab, written, expected):
    await lab.serve(AGENTS + written, code())
    turn = await lab.run("x")
    assert (turn.data or turn.output) == expected


async def test_connections_extend_a_graph(lab):
    await lab.serve(
        """
        x-echo: &echo {type: custom, handler: steps:echo}
        agents:
          a: *echo
          b: {<<: *echo, connections: [{name: c}, {name: d, wait_for_completion: false}]}
          c: *echo
          d: *echo
        graph: {steps: [{id: first, agent: a}, {id: second, agent: b}]}
        """,
        code(),
    )
    assert (await lab.run("x")).output == "c(b(a(x)))"
    assert len(lab.ledger("ran")) == 4


async def test_a_supervisor_hands_work_to_a_team(lab, provider):
    await lab.serve(example("pipelines.md", "teams"), **on_mock(lab))
    replies = {"legal risks": "Liability", "financial risks": "Currency", "Merge the lists": "Two risks"}

    def respond(request):
        if not request.tools:
            return next(reply for role, reply in replies.items() if role in request.system)
        return call("finish") if "finish" in request.tools and request.last == "Two risks" else transfer

    transfer = call("transfer_to_due_diligence", task="Check clause 4")
    provider.respond = respond
    assert (await lab.run("Review the contract")).output == "Two risks"
    _, one, other, editor, _ = provider.requests
    for member in (one, other):
        assert "Review the contract" in member.last
        assert member.last.endswith("Be brief.\n\nCheck clause 4")
    assert editor.last == "Merge: Liability / Currency"


async def test_a_team_can_answer_the_user_directly(lab, provider):
    await lab.serve(
        """
        agents: {lead: {type: supervisor}, a: {type: custom, handler: steps:echo}}
        teams: {t: {members: [a, a], return_direct: true}}
        """,
        code(),
    )
    provider.queue(call("transfer_to_t", task="x"))
    assert (await lab.run()).output == "a(a(x))"


async def test_a_file_connection_logs_each_message_and_a_filter_picks_some(lab, provider):
    await lab.serve(example("pipelines.md", "connections"), **on_mock(lab))
    provider.queue("All quiet", "This is urgent", "Analysed")
    assert [(await lab.run()).output for _ in range(2)] == ["All quiet", "Analysed"]
    assert (lab.folder / "out/picked.log").read_text() == "picker: All quiet\npicker: This is urgent\n"


async def test_retry_repeats_no_delivery(lab):
    more = """
    def send(message, to):
        if to == "second" and not is_open("gate"):
            raise ConnectionError("down")
        note("sent", to=to, text=message.text)
    """
    await lab.serve(
        """
        agents:
          a:
            type: custom
            handler: steps:echo
            connections:
              - {type: callable, callable: steps.send, kw_args: {to: first}}
              - {type: callable, callable: steps.send, kw_args: {to: second}}
        """,
        code(more),
    )
    turn = await lab.send("x")
    with pytest.raises(Exception, match="ConnectionError"):
        await turn.result()
    lab.open_gate("gate")
    await (await lab.client.retry(turn.turn_id)).result()
    assert [(one["to"], one["text"]) for one in lab.ledger("sent")] == [("first", "a(x)"), ("second", "a(x)")]


@pytest.mark.parametrize(
    ("agent", "complaint"),
    [
        ("{connections: [{name: nobody}]}", 'no agent or team "nobody"'),
        ("{connections: [{type: file}]}", 'needs the key "path"'),
        ("{connections: [{type: file, path: f, encoding: utf-9}]}", 'no encoding "utf-9"'),
        ("{connections: [{type: file, path: f, delay: 5}]}", 'a file connection has no use for "delay"'),
        ("{connections: [{name: a, path: f}]}", 'a node connection has no use for "path"'),
        ("{type: acp}", "not offered: ACP agents"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(tmp_path, agent, complaint):
    (tmp_path / "crew.yaml").write_text(f"agents: {{a: {agent}}}")
    with pytest.raises(CrewError, match=complaint):
        load_crew(tmp_path)


async def test_a_file_in_agentpools_form_branches_on_structured_output(lab, provider):
    await lab.serve("""
        prompts: {system_prompts: {sorter: {content: Say which desk it is for.}}}
        agents:
          reception:
            type: native
            system_prompt: [{type: library, reference: sorter}, Be exact.]
            output_type: {type: object, properties: {desk: {enum: [sales, repairs]}}, required: [desk]}
          seller: {type: native, system_prompt: Sell.}
          mender: {type: native, system_prompt: Mend.}
        graph:
          name: front_desk
          steps: [{id: sort, agent: reception}, {id: sell, agent: seller}, {id: mend, agent: mender}]
          edges:
            - {from: start, to: sort}
            - {from: sort, to: sell, condition: {type: match, field: desk, value: sales}}
            - {from: sort, to: mend, condition: {type: match, field: desk, value: repairs}}
            - {from: sell, to: end}
            - {from: mend, to: end}
    """)
    provider.queue('{"desk": "repairs"}', "Mended")
    assert (await lab.run("It broke")).output == "Mended"
    assert provider.requests[0].system.startswith("Say which desk it is for.\n\nBe exact.")
    assert provider.requests[1].system == "Mend."


async def test_a_ring_of_connections_starts_at_its_first_agent(lab):
    await lab.serve(
        """
        x-echo: &echo {type: custom, handler: steps:echo}
        agents:
          c: {<<: *echo, connections: [{name: a, stop_condition: {type: message_count, max_messages: 1}}]}
          b: {<<: *echo, connections: [{name: c}]}
          a: {<<: *echo, connections: [{name: b}]}
        """,
        code(),
    )
    assert (await lab.run("x")).output == "c(b(a(c(x))))"
