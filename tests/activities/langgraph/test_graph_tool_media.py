"""A tool's content blocks and artifact reach a graph as on plain LangGraph."""

import base64

import pytest

from tests.support.graphs import approve_next, crew, gate
from tests.support.provider import call, fail, say

PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(60_000)).decode()
IMAGE = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}", "detail": "low"}}
CHART = f"""
@tool(response_format="content_and_artifact")
def chart(words: int):
    "Draw."
    note("chart")
    return [{{"type": "text", "text": "word " * words}}, {IMAGE!r}], {{"rows": {{1, 2}}, "raw": b"\\xff"}}
"""
# The node runs again after its interrupt, and then gets the call's result from its record.
TWICE = """
def draw(state):
    got = chart.invoke({"type": "tool_call", "id": "c", "name": "chart", "args": {"words": 1}})
    note("got", content=got.content, is_artifact_whole=got.artifact == {"rows": {1, 2}, "raw": b"\\xff"})
    interrupt("Go on?")
    return said("Done")

graph = line(draw)
"""


def text(said):
    return {"type": "text", "text": said}


async def contents_of_both_runs(lab, yaml, **decision):
    await lab.serve(*crew(CHART + TWICE, f"{gate('chart')}\n{yaml}"))
    turn = await lab.send()
    await approve_next(lab, turn, **decision)
    await approve_next(lab, turn)
    await turn.result()
    first, second = lab.ledger("got")
    assert first == second and first["is_artifact_whole"] and len(lab.ledger("chart")) == 1
    return first["content"]


async def test_blocks_and_artifact_are_the_tools_own_on_each_run_of_the_node(lab):
    assert await contents_of_both_runs(lab, "") == [text("word "), IMAGE]


async def test_an_approvers_edit_only_adds_a_note(lab):
    note = text('(The approver changed the arguments to {"words": 9000}.)\n')
    content = await contents_of_both_runs(lab, "", args={"words": 9000})
    assert content == [note, text("word " * 9000), IMAGE]


async def test_the_crew_files_own_limit_cuts_the_text_and_keeps_the_image(lab):
    cut, image = await contents_of_both_runs(
        lab, "limits: {max_tool_result_chars: 1000}", args={"words": 900}
    )
    assert "[cut: 1,000 of" in cut["text"] and image["base64"] == PNG


@pytest.mark.parametrize(
    ("params", "last_role"), [({}, "user"), ({"profile": {"image_inputs": False}}, "tool")]
)
async def test_an_image_that_is_refused_inside_a_result_follows_it_or_becomes_a_note(
    lab, provider, params, last_role
):
    graph = "graph = lambda model: create_agent(model, [chart])"
    await lab.serve(*crew(CHART + graph, f"model: {provider.model('openai', params=params)}"))
    provider.queue(call("chart", words=1), fail(400, message="Only a user may send an image"), say("Seen"))
    assert (await lab.run()).output == "Seen"
    _, refused, taken = provider.requests
    assert refused.messages[-1]["content"] == [text("word "), IMAGE]
    assert taken.messages[-1]["role"] == last_role and PNG not in taken.text
    assert (PNG in str(taken.body), "is left out" in taken.text) == (not params, bool(params))
