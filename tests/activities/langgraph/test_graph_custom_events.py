"""What a graph sends to `get_stream_writer()`."""

import io

from steadycrew import Event
from steadycrew.cli.output import Output
from steadycrew.cli.rendering import EventPrinter
from tests.support.graphs import GATED, approve_next, crew
from tests.support.lab import eventually
from tests.support.provider import calls, say

WRITER = """
        from langgraph.config import get_stream_writer

        def write(value):
            get_stream_writer()(value)
"""


async def written(lab, turn):
    await turn.result()
    return [(event.name, event.data) for event in await lab.events(turn, "custom")]


async def test_nodes_tools_and_subgraphs_all_make_events_in_order(lab):
    source = """
        @tool
        def dig() -> str:
            "Dig."
            write("digging")
            return "dug"

        def deep(state, writer):
            writer({"depth": 2})

        async def first(state, runtime):
            for value in (0, "tick", "tick"):
                runtime.stream_writer(value)
            await dig.ainvoke({})
            await line(deep).compile().ainvoke(state)

        def second(state):
            write("tick")
            return said("Done")

        graph = line(first, second)
    """
    await lab.serve(*crew(WRITER + source))
    assert await written(lab, await lab.send()) == [
        *(("first", value) for value in (0, "tick", "tick", "digging")),
        ("deep", {"depth": 2}),
        ("second", "tick"),
    ]


async def test_a_node_that_runs_again_repeats_no_event_and_loses_none(lab):
    source = """
        @tool
        def dig() -> str:
            "Dig."
            write("tick")
            return "dug"

        def work(state):
            write("tick")
            dig.invoke({})
            try:
                refund.invoke({"order": 1})
            except Exception:
                write("failed")
            write("tick")
            return said("Done")

        graph = line(work)
    """
    await lab.serve(*crew(WRITER + source, "policy: {tools: {refund: {approval: always}}}"))
    turn = await lab.send()
    await approve_next(lab, turn)
    assert await written(lab, turn) == [("work", "tick")] * 3


async def test_parallel_tools_each_make_their_own_events(lab, provider):
    source = """
        @tool
        def dig(hole: int, runtime: ToolRuntime) -> str:
            "Dig."
            runtime.stream_writer("digging")
            return "dug"

        graph = lambda model: create_agent(model, [dig, *TOOLS])
    """
    await lab.serve(*crew(source, GATED))
    provider.queue(calls(("dig", {"hole": 1}), ("dig", {"hole": 2}), ("refund", {"order": 1})), say("Done"))
    turn = await lab.send()
    await approve_next(lab, turn)
    assert await written(lab, turn) == [("tools", "digging")] * 2


async def test_an_event_is_out_while_its_node_runs_and_again_for_each_try_of_a_retry_policy(lab):
    source = """
        def work(state):
            write("trying")
            wait_for("seen")
            note("try")
            if count("try") < 2:
                raise ConnectionError
            return said("Done")

        policy = RetryPolicy(initial_interval=0.01, jitter=False)
        graph = StateGraph(MessagesState).add_node(work, retry_policy=policy).add_edge(START, "work")
    """
    await lab.serve(*crew(WRITER + source))
    turn = await lab.send()

    async def is_out():
        return "trying" in str(await lab.redis_contents(f"*{turn.turn_id}*events"))

    await eventually(is_out)
    lab.open_gate("seen")
    assert [event.attempt for event in await lab.events(turn, "custom")] == [1, 2]


async def test_no_value_fails_its_node(lab):
    source = """
        class Odd:
            def __repr__(self):
                return "<odd>"

        def work(state):
            loop, changing = [], {"n": 1}
            loop.append(loop)
            for value in ({"at": Odd(), "n": 1}, loop, "\\ud83d", float("nan"), "x" * 2_000_000, changing):
                write(value)
            changing["n"] = 2
            for number in range(250):
                write(number)
            return said("Done")

        graph = line(work)
    """
    await lab.serve(*crew(WRITER + source))
    turn = await lab.send()
    values = [data for _, data in await written(lab, turn)]
    assert values == [{"at": "<odd>", "n": 1}, "[[...]]", "\ufffd", None, {"n": 1}, *range(250)]
    (warning,) = await lab.events(turn, "warning")
    assert '"work" sent 2,000,002 bytes' in warning.text


async def test_an_agent_under_an_output_guardrail_makes_no_events(lab):
    source = """
        def work(state):
            write("ann@example.com")
            return said("Done")

        graph = line(work)
    """
    await lab.serve(*crew(WRITER + source, "guardrails: {output: [{type: pii}]}"))
    assert await written(lab, await lab.send()) == []


def test_the_terminal_shows_an_event_on_one_line(capsys):
    event = Event(type="custom", name="work", data={"note": "a\nb\x1b[2J"})
    EventPrinter(Output(io.StringIO(), as_json=False)).print(event)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("  work: {") and "\x1b" not in line
