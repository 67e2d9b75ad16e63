"""Graphs: chains, forks, joins, cycles, edge settings, and steps' timeouts and retries."""

import threading

import pytest

from steadycrew import load_crew
from steadycrew.errors import AgentError, CrewError, ModelError, StepLimitError, TurnTimeoutError
from tests.support.docs import example
from tests.support.lab import eventually
from tests.support.pipelines import code, on_mock, pipeline, runs
from tests.support.provider import call, fail, say

NEVER = "{type: word_match, words: [absent]}"
ALWAYS = "{type: jinja2, template: 'yes'}"
TWICE = "{type: message_count, max_messages: 2}"
ECHOES = dict.fromkeys("abcd", "echo")

SHAPES = {
    "a chain needs no edges": ("", "d(c(b(a(x))))"),
    "a join keeps the order written": (
        "{from: a, to: [b, c]}, {from: [c, b], to: d}",
        "d(c(a(x)),b(a(x)))",
    ),
    "a branch not taken blocks no join": (
        f"{{from: a, to: b, condition: {NEVER}}}, {{from: a, to: c}}, {{from: [b, c], to: d}}",
        "d(c(a(x)))",
    ),
    "several results make a list": ("{from: a, to: b}, {from: c, to: d}", ["b(a(x))", "d(c(x))"]),
    "join edges with no map wait for each other": (
        "{from: a, to: b}, {from: b, to: d, join: true}, {from: c, to: d, join: true}",
        "d(b(a(x)),c(x))",
    ),
    "a dead end hands on the furthest value": (
        f"{{from: a, to: b}}, {{from: b, to: [c, d], condition: {NEVER}}}",
        "b(a(x))",
    ),
    "a join takes the last result of a cycle": (
        f"{{from: a, to: [b, c]}}, {{from: b, to: b, stop_condition: {TWICE}}}, {{from: [b, c], to: d}}",
        "d(b(b(b(a(x)))),c(a(x)))",
    ),
    "a join in a cycle fires each time round": (
        f"{{from: a, to: [b, c]}}, {{from: [b, c], to: d}}, {{from: d, to: b, stop_condition: {TWICE}}}",
        "d(b(d(b(d(b(a(x)),c(a(x)))))))",
    ),
    "what follows a cycle does not start with it": (
        f"{{from: c, to: d}}, {{from: d, to: c, stop_condition: {ALWAYS}}}, {{from: d, to: a}}, "
        "{from: a, to: b}",
        "b(a(d(c(x))))",
    ),
    "forward skips its target": (
        "{from: a, to: b, mode: forward}, {from: b, to: c}, {from: c, to: d}",
        "d(c(a(x)))",
    ),
    "context is added to the next run": (
        "{from: a, to: b}, {from: b, to: c}, {from: c, to: d}, {from: c, to: d, mode: context}",
        "d([Context from c]\nc(b(a(x)))\n\nc(b(a(x))))",
    ),
    "context alone runs nothing": (
        "{from: a, to: b}, {from: b, to: c, mode: context}, {from: c, to: d}",
        "b(a(x))",
    ),
    "an async branch is left out of the result": (
        "{from: a, to: b, async: true}, {from: b, to: c}, {from: a, to: d}",
        "d(a(x))",
    ),
}


@pytest.mark.parametrize(("edges", "expected"), SHAPES.values(), ids=SHAPES)
async def test_values_follow_the_edges(lab, edges, expected):
    await lab.serve(pipeline(edges, **ECHOES), code())
    turn = await lab.run("x")
    assert (turn.data or turn.output) == expected


async def test_a_fork_runs_side_by_side_and_order_ignores_speed(lab):
    edges = "{from: start, to: [a, b]}, {from: [a, b], to: end}"
    await lab.serve(pipeline(edges, a="gated", b="echo"), code())
    turn = await lab.send("x")
    await eventually(lambda: runs(lab, "b") and lab.ledger("waiting"))
    lab.open_gate("gate")
    assert (await turn.result()).data == ["a(x)", "b(x)"]


async def test_a_step_reached_twice_gives_its_results_in_declared_order(lab):
    await lab.serve(pipeline("{from: a, to: c}, {from: b, to: c}", a="gated", b="echo", c="echo"), code())
    turn = await lab.send("x")
    await eventually(lambda: runs(lab, "c"))
    lab.open_gate("gate")
    assert (await turn.result()).data == ["c(a(x))", "c(b(x))"]


async def test_a_count_holds_when_values_reach_the_edge_at_once(lab):
    edges = "{from: start, to: b, mode: forward}, " * 4 + f"{{from: b, to: c, stop_condition: {TWICE}}}"
    await lab.serve(pipeline(edges, b="echo", c="echo"), code())
    assert (await lab.run("x")).data == ["c(x)", "c(x)"]


async def test_input_goes_in_and_data_comes_out(lab):
    more = """
    def total(state):
        return {"sum": sum(state["input"]["numbers"]), "said": state["user_message"], **state["steps"]}
    """
    await lab.serve(pipeline("", a="same", b="total"), code(more))
    turn = await lab.run("Add", input={"numbers": [1, 2]})
    assert turn.data == {"sum": 3, "said": "Add", "a": {"numbers": [1, 2]}}


async def test_prompts_are_composed_and_only_the_first_step_sees_the_session(lab, provider):
    await lab.serve("""
        agents: {a: {}, b: {}}
        graph:
          steps:
            - {id: a, shared_prompt: Be brief.}
            - id: b
              shared_prompt: Rule.
              prompt_template: "{{ input }}|{{ user_message }}|{{ turn_input.n }}|{{ shared_prompt }}"
    """)
    provider.queue("A1", "B1", "A2", "B2")
    await lab.run("First", input={"n": 1}, session_id="s")
    await lab.run("Second", input={"n": 2}, session_id="s")
    first, second, third, fourth = provider.requests
    assert first.last.replace(" ", "") == 'Bebrief.\n\nFirst\n\n{"n":1}'
    assert second.last == "A1|First|1|Rule."
    assert "B1" in third.text
    assert "B1" not in fourth.text


@pytest.mark.parametrize(
    ("join", "expected"),
    [("reducer: steps.add, initial: '>'", ">b(x)a(x)"), ("reducer: 'steps:add'", "b(x)a(x)")],
)
async def test_a_reducer_folds_a_join(lab, join, expected):
    crew = pipeline("", joins=f"{{id: both, inputs: [b, a], {join}}}", a="echo", b="echo")
    await lab.serve(crew, code("async def add(total, value): return total + value"))
    assert (await lab.run("x")).output == expected


async def test_an_edge_stops_before_its_transform_and_filters_after_it(lab):
    changed = "{type: word_match, words: [changed]}"
    edges = f"{{from: a, to: b, stop_condition: {changed}, transform: steps.change, condition: {changed}}}"
    await lab.serve(pipeline(edges, a="same", b="echo"), code("def change(value): return 'changed'"))
    assert (await lab.run("x")).output == "b(changed)"
    assert (await lab.run("changed it")).output == "changed it"


async def test_an_exit_ends_the_pipeline_and_priority_orders_the_edges(lab, provider):
    await lab.serve(
        f"""
        agents: {{slow: {{}}, a: {{type: custom, handler: steps:gated}}, b: {{}}}}
        graph:
          steps: [{{id: slow}}, {{id: a}}, {{id: b}}]
          edges:
            - {{from: a, to: b, transform: steps.mark}}
            - {{from: a, to: end, exit_condition: {ALWAYS}, priority: -1}}
        """,
        code("def mark(value): note('transformed')"),
    )
    provider.queue(say("never", stall=True))
    turn = await lab.send("x")
    await eventually(lambda: provider.requests)
    lab.open_gate("gate")
    assert (await turn.result()).output == "a(x)"
    assert len(provider.requests) == 1
    assert not lab.ledger("transformed")


async def test_a_delay_is_a_timer_that_outlasts_its_worker(lab):
    await lab.serve(pipeline("{from: a, to: b, delay: PT2S}", a="echo", b="echo"), code())
    turn = await lab.send("x")

    async def timers():
        (history,) = await lab.histories(turn)
        return [event for event in history.events if event.HasField("timer_started_event_attributes")]

    await eventually(timers)
    await lab.stop()
    await lab.serve()
    result = await turn.result()
    assert result.output == "b(a(x))"
    assert result.latency_ms >= 2000
    assert runs(lab, "a") == ["x"]


@pytest.mark.parametrize(
    ("edges", "joins"),
    [
        ("{from: a, to: a}", ""),
        ("{from: a, to: a, mode: forward}", ""),
        ("{from: start, to: a}", "{id: j, inputs: [a, j]}"),
    ],
)
async def test_an_endless_cycle_meets_the_step_limit(lab, edges, joins):
    await lab.serve(pipeline(edges, joins=joins, rest="limits: {max_steps: 4}", a="echo"), code())
    with pytest.raises(StepLimitError):
        await lab.run("x")


async def test_the_manuals_review_loop_runs_until_approved(lab, provider):
    await lab.serve(example("pipelines.md", "review"), **on_mock(lab))
    provider.queue("Draft 1", "Disapproved: too long", "Draft 2", "APPROVED", "Brouillon 2")
    assert (await lab.run("Version 2 is out")).output == "Brouillon 2"
    assert provider.requests[-1].last == "Draft 2"


CHARGING = """
agents: {a: {tools: [steps:charge]}, b: {}}
graph: {steps: [{id: a, %s}, {id: b}]}
"""
CHARGE = 'def charge():\n    "Charge the card."\n    note("charged")\n    return "charged"'


async def test_a_steps_retry_repeats_no_recorded_call(lab, provider):
    await lab.serve(CHARGING % "member_retry_attempts: 2, member_retry_delay: 0.2", code(CHARGE))
    provider.queue(call("charge"), fail(400), fail(400), "Paid", "Done")
    turn = await lab.send()
    assert (await turn.result()).output == "Done"
    assert len(lab.ledger("charged")) == 1
    assert provider.requests[2].at - provider.requests[1].at >= 0.2
    assert [event.delay_seconds for event in await lab.events(turn, "retry")] == [0.2, 0.2]


async def test_retry_finishes_a_pipeline_whose_step_ran_out_of_attempts(lab, provider):
    await lab.serve(CHARGING % "member_retry_attempts: 1", code(CHARGE))
    provider.queue(call("charge"), fail(400), fail(400), "Paid", "Done")
    turn = await lab.send()
    with pytest.raises(ModelError):
        await turn.result()
    assert len(provider.requests) == 3
    assert (await (await lab.client.retry(turn.turn_id)).result()).output == "Done"
    assert len(lab.ledger("charged")) == 1


async def test_a_step_that_overruns_fails_by_name(lab, provider):
    await lab.serve(CHARGING % "member_timeout: 0.5", code(CHARGE))
    provider.queue(say("never", stall=True))
    with pytest.raises(TurnTimeoutError, match='Step "a" took over 0.5 s'):
        await lab.run()


async def test_a_step_that_overruns_is_tried_again_from_where_it_was(lab, provider):
    await lab.serve(CHARGING % "member_timeout: 2, member_retry_attempts: 20", code(CHARGE))
    released = threading.Event()
    provider.respond = lambda request: (
        call("charge") if request.last == "Hello" else say("Done", hold=released)
    )
    turn = await lab.send()
    async for event in turn.events():
        if event.type == "retry" and lab.ledger("charged"):
            released.set()
    assert (await turn.result()).output == "Done"
    assert len(lab.ledger("charged")) == 1


async def test_retry_keeps_the_finished_branch_and_takes_up_a_mended_transform(lab):
    edges = "{from: a, to: c, transform: steps.fragile}, {from: [c, b], to: d}"
    more = """
    def fragile(value):
        if not is_open("gate"):
            raise KeyError("sku")
        return value.upper()
    """
    await lab.serve(pipeline(edges, **ECHOES), code(more))
    turn = await lab.send("x")
    with pytest.raises(AgentError, match="edge from a to c raised KeyError"):
        await turn.result()
    lab.open_gate("gate")
    assert (await (await lab.client.retry(turn.turn_id)).result()).output == "d(c(A(X)),b(x))"
    assert sorted(entry["agent"] for entry in lab.ledger("ran")) == ["a", "b", "c", "d"]


async def test_a_transform_that_hangs_ends_the_turn(lab):
    edges, rest = "{from: start, to: a, transform: steps.hang}", "timeout: {tool_call_seconds: 0.2}"
    await lab.serve(
        pipeline(edges, rest=rest, a="echo"), code("async def hang(value): await asyncio.sleep(600)")
    )
    with pytest.raises(TurnTimeoutError, match=r"steps\.hang took over"):
        await lab.run()


async def test_one_branch_waits_for_approval_while_another_finishes(lab, provider):
    await lab.serve(
        """
        agents: {a: {tools: [steps:charge]}, b: {type: custom, handler: steps:echo}}
        teams: {both: {mode: parallel, members: [a, b]}}
        policy: {tools: {charge: {approval: always}}}
        """,
        code(CHARGE),
    )
    provider.queue(call("charge"), "Paid")
    turn = await lab.send("x")
    approval = await lab.approval(turn)
    await eventually(lambda: runs(lab, "b"))
    assert not lab.ledger("charged")
    await lab.client.approve(approval.id, by="ops")
    assert (await turn.result()).data == ["Paid", "b(x)"]


@pytest.mark.parametrize(
    ("written", "complaint"),
    [
        ({"edges": "{from: a, to: bb}"}, 'no step "bb" to use here. Did you mean "b"'),
        ({"edges": "{from: end, to: a}"}, 'no step "end"'),
        ({"steps": "{id: a}, {id: a}"}, 'the id "a" is taken'),
        ({"steps": "{id: e}"}, 'no agent or team "e"'),
        ({"steps": "{id: a, prompt_template: '{{ inptu }}'}"}, 'no variable "inptu"'),
        ({"steps": "{id: a, prompt_template: '{% if'}"}, "doesn't parse"),
        ({"steps": "{id: a, concurrency: 2}"}, "a step that a map edge leads to"),
        ({"edges": "{from: a, to: b, transform: steps.nothing}"}, "nothing"),
        ({"edges": "{from: a, to: b, delay: soon}"}, "is no duration"),
        ({"edges": "{from: a, to: b, condition: {type: wordmatch}}"}, "word_match"),
        ({"edges": "{from: a, to: end, map: true}"}, "must run a step for each item"),
        ({"edges": "{from: a, to: end, mode: context}"}, "leads to a step"),
        ({"edges": "{from: a, to: b, map: true}, {from: c, to: b}"}, "only be reached through it"),
        ({"edges": "{from: a, to: b, map: true}, {from: b, to: b, join: true}"}, "only be reached through"),
        (
            {
                "edges": "{from: a, to: b, map: true}, {from: b, to: c, join: true}, "
                f"{{from: b, to: d, join: true, condition: {NEVER}}}"
            },
            "c and d are sent different results",
        ),
        ({"rest": "teams: {t: {members: [u]}, u: {members: [t]}}"}, "member of itself"),
        ({"rest": "storage: {providers: []}"}, "storage"),
        ({"rest": "jobs: {nightly: {}}"}, "jobs"),
    ],
)
def test_a_faulty_graph_is_refused_with_its_place_and_cause(tmp_path, written, complaint):
    (tmp_path / "crew.yaml").write_text(pipeline(**{"edges": "", **written}, **ECHOES))
    (tmp_path / "steps.py").write_text("def echo(state): return ''")
    with pytest.raises(CrewError, match=r"crew\.yaml:\d+: ") as refusal:
        load_crew(tmp_path)
    assert complaint in str(refusal.value)
