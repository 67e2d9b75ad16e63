"""Every part of an MCP server's result reaches an `llm` agent's model, and a graph."""

import base64
import json
import sys

import pytest
from langchain_core.tools import ToolException

from steadycrew.activities.mcp.results import read_result
from tests.support.desk import results
from tests.support.provider import calls, say

PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n a chart").decode()
SERVER = """
import base64
from fastmcp import FastMCP
from fastmcp.tools import ToolResult
from fastmcp.utilities.types import Audio, File, Image
from mcp.types import EmbeddedResource, ResourceLink

server = FastMCP("files")

@server.tool
def texts():
    notes = {"uri": "file:///notes.md", "mimeType": "text/markdown", "text": "Open at nine."}
    table = {"uri": "file:///a.csv", "mimeType": "text/csv", "blob": base64.b64encode(b"a,1").decode()}
    link = ResourceLink(type="resource_link", uri="file:///big.log", name="log", description="All of it")
    embedded = [EmbeddedResource(type="resource", resource=one) for one in (notes, table)]
    return ToolResult(["Found", *embedded, link], structured_content={"count": 3})

@server.tool
def media():
    chart, greeting = Image(data=b"\\x89PNG\\r\\n\\x1a\\n a chart"), Audio(data=b"\\xff\\xfb", format="mp3")
    return ["Made", chart, greeting, File(data=b"%PDF-1.7", name="bill", format="pdf")]

@server.tool
def total(amounts: list[int]) -> int:
    return sum(amounts)

server.run(show_banner=False, log_level="CRITICAL")
"""
GRAPH = """
from langgraph.graph import START, MessagesState, StateGraph
from ledger import note

def graph(tools):
    async def use(state):
        for tool in tools[:2]:
            got = await tool.ainvoke({"type": "tool_call", "id": tool.name, "name": tool.name, "args": {}})
            note(tool.name, content=got.content, artifact=got.artifact)
        return {"messages": [("ai", "Done")]}
    return StateGraph(MessagesState).add_node(use).add_edge(START, "use")
"""
TEXTS = """\
Found
[Resource file:///notes.md]
Open at nine.
[Resource file:///a.csv]
a,1
Link: {"uri": "file:///big.log", "name": "log", "description": "All of it"}
{"count": 3}"""


async def test_a_result_arrives_whole_at_a_model_and_in_a_graph(lab, provider):
    crew = f"""
    mcp_servers: {{files: {{command: '{sys.executable}', args: [server.py], tools: [texts, media, total]}}}}
    agents:
      reader: {{mcp_servers: [files]}}
      coder: {{type: graph, graph: 'code_:graph', mcp_servers: [files], return_direct: true}}
    topology: {{edges: [{{from_agent: reader, to_agent: coder}}]}}
    """
    await lab.serve(crew, {"server.py": SERVER, "code_.py": GRAPH})
    provider.queue(calls(("texts", {}), ("media", {}), ("total", {"amounts": "[3, 4]"})))
    provider.queue(calls(("transfer_to_coder", {"task": "Go"})), say("Done"))
    await lab.run()

    texts, media, total = results(provider.requests[1])
    assert (texts, total) == (TEXTS, "7")
    assert media.splitlines() == [
        "Made",
        "[Attachment 1: image/png, 16 bytes]",
        "[Attachment 2: audio/mp3, 2 bytes]",
        "[Attachment 3: file:///bill.pdf, application/pdf, 8 bytes]",
        "[Attachment 2 is left out: this model can't take such a file.]",
    ]
    sent = provider.requests[1].messages[-1]["content"]
    assert [block["type"] for block in sent] == ["text", "image_url", "file"]
    assert sent[1]["image_url"]["url"] == f"data:image/png;base64,{PNG}"

    texts, media = lab.ledger()
    assert (texts["content"], texts["artifact"]) == (TEXTS, {"structured_content": {"count": 3}})
    assert [block.get("mime_type") for block in media["content"]] == [
        None,
        "image/png",
        "audio/mp3",
        "application/pdf",
    ]


def text(*texts):
    return [{"type": "text", "text": one} for one in texts]


@pytest.mark.parametrize(
    ("texts", "structured", "is_added"),
    [
        (['{ "a":1 }'], {"a": 1}, False),
        (["7"], {"result": "7"}, False),
        (["[1, 2]"], {"result": [1, 2]}, False),
        (["1", "2"], {"result": [1, 2]}, False),
        (["Hi"], {"content": "Hi"}, False),
        (["7"], {"unread": 7}, True),
        (["Found 1"], {"result": [{"id": 4}]}, True),
        ([], {"result": []}, True),
    ],
)
def test_structured_content_is_added_unless_the_text_says_the_same(texts, structured, is_added):
    content, _ = read_result({"content": text(*texts), "structuredContent": structured})
    assert content.splitlines() == texts + [json.dumps(structured)] * is_added


def test_an_error_keeps_its_image():
    image = {"type": "image", "data": PNG, "mimeType": "image/png"}
    with pytest.raises(ToolException) as raised:
        read_result({"isError": True, "content": [*text("No button"), image]})
    assert raised.value.args[0] == [
        *text("No button"),
        {"type": "image", "base64": PNG, "mime_type": "image/png"},
    ]
