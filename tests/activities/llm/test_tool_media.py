"""Images and files in what an `llm` agent's tools return."""

import base64
import io
import json

import pytest
from fastmcp.utilities.types import File, Image
from langchain_core.messages import ToolMessage
from langchain_core.messages.content import create_image_block
from mcp.types import ImageContent
from pydantic import BaseModel

from steadycrew.activities.calls.tool_output import outcome_of
from tests.support.desk import results
from tests.support.docs import example
from tests.support.provider import call, calls, fail, say


def encoded(data):
    return base64.b64encode(data).decode()


PNG_BYTES = b"\x89PNG\r\n\x1a\n" + bytes(range(256)) * 8
PNG, PDF = encoded(PNG_BYTES), encoded(b"%PDF-1.7 an invoice")
PNG_URL, PDF_URL = f"data:image/png;base64,{PNG}", f"data:application/pdf;base64,{PDF}"
IMAGE = {"type": "image", "base64": PNG, "mime_type": "image/png"}
DOCUMENT = {"type": "file", "base64": PDF, "mime_type": "application/pdf"}
LABEL = "[Attachment 1: image/png, 2 kB]"
RECORD = {"url": "https://example.com/a", "source": "fax", "detail": "signed", "extras": {"total": 129}}
AMOUNTS = '{"amount": 1234567890123456.78, "fees": [10.10, 1e999, NaN], "logo": "%s"}'


class Picture:
    def _repr_png_(self):
        return PNG_BYTES


class Page(BaseModel):
    title: str
    shot: bytes


IMAGES = {
    "standard": IMAGE,
    "made by LangChain": create_image_block(base64=PNG, mime_type="image/png"),
    "older standard": {"type": "image", "source_type": "base64", "data": PNG, "mime_type": "image/png"},
    "OpenAI chat": {"type": "image_url", "image_url": {"url": PNG_URL}},
    "OpenAI responses": {"type": "input_image", "image_url": PNG_URL},
    "Anthropic": {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}},
    "Gemini": {"type": "media", "data": PNG_BYTES, "mime_type": "image/png"},
    "MCP": {"type": "image", "data": PNG, "mimeType": "image/png"},
    "MCP's class": ImageContent(type="image", data=PNG, mime_type="image/png"),
    "FastMCP's class": Image(data=PNG_BYTES),
    "notebook picture": Picture(),
    "bytes": PNG_BYTES,
    "buffer": io.BytesIO(PNG_BYTES),
    "bare base64 left as bytes": PNG.encode(),
    "data URL": PNG_URL,
    "data URL in a block": {"type": "image", "url": PNG_URL},
    "bare base64": PNG,
    "base64 in lines": base64.encodebytes(PNG_BYTES).decode(),
    "base64 left as bytes": IMAGE | {"base64": PNG.encode()},
    "no type": {"type": "image", "base64": PNG},
    "wrong type": IMAGE | {"mime_type": "image/jpeg"},
}


@pytest.mark.parametrize("form", IMAGES)
def test_an_image_in_any_form_is_one_attachment_with_a_label(form):
    alone, listed = outcome_of("t", IMAGES[form]), outcome_of("t", ["Before", IMAGES[form], {"n": 1}])
    assert (alone.text, alone.attachments) == (LABEL, [IMAGE])
    assert (listed.text, listed.attachments) == (f'Before\n{LABEL}\n{{"n": 1}}', [IMAGE])


@pytest.mark.parametrize(
    "given",
    [
        {"type": "file", "file": {"filename": "a.pdf", "file_data": PDF_URL}},
        {"type": "input_file", "filename": "a.pdf", "file_data": PDF_URL},
        {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": PDF}},
        {"type": "resource", "resource": {"uri": "file:///a.pdf", "blob": PDF}},
        File(data=b"%PDF-1.7 an invoice", format="pdf"),
        b"%PDF-1.7 an invoice",
    ],
)
def test_a_pdf_in_any_form_is_one_attachment(given):
    outcome = outcome_of("t", given)
    (attachment,) = outcome.attachments
    assert attachment.items() >= DOCUMENT.items() and PDF not in outcome.text


@pytest.mark.parametrize(
    ("given", "text"),
    [
        ({"title": "Home", "shots": [PNG_BYTES]}, f'{{"title": "Home", "shots": ["{LABEL}"]}}'),
        (Page(title="Home", shot=PNG_BYTES), f'{{"title": "Home", "shot": "{LABEL}"}}'),
        (IMAGE | {"page": 3}, f'{{"attachment": "{LABEL}", "page": 3}}'),
        (json.dumps([{"type": "text", "text": "Home"}, IMAGE]), f"Home\n{LABEL}"),
        (ToolMessage([{"type": "text", "text": "Home"}, IMAGE], tool_call_id="1"), f"Home\n{LABEL}"),
        ([IMAGE, PNG_URL], f"{LABEL}\n{LABEL}"),
        (IMAGE | RECORD, json.dumps({"attachment": LABEL} | RECORD)),
        (AMOUNTS % PNG_URL, AMOUNTS % LABEL),
        (f'[10.10, "{PNG_URL}"]', f"10.10\n{LABEL}"),
        (f"See ![the chart]({PNG_URL}).", f"See ![the chart]({LABEL})."),
        (f'Done\n{{"shot": "{PNG}"}}', f'Done\n{{"shot": "{LABEL}"}}'),
        (f'{{"fee": 1, "fee": 2, "logo": "{PNG_URL}"}}', f'{{"fee": 1, "fee": 2, "logo": "{LABEL}"}}'),
        ({"report": f"![chart]({PNG_URL})"}, f'{{"report": "![chart]({LABEL})"}}'),
        ([{"type": "text", "text": "Home", "meta": None, "citations": None}, IMAGE], f"Home\n{LABEL}"),
    ],
    ids=range(14),
)
def test_an_image_inside_other_data_leaves_that_data_as_it_was(given, text):
    outcome = outcome_of("t", given)
    assert (outcome.text, outcome.attachments) == (text, [IMAGE])


@pytest.mark.parametrize(
    "data",
    [
        ["a", "b"],
        [],
        [{"type": "file", "name": "a.txt", "url": "https://example.com/a.txt", "size": 3}],
        [{"type": "image", "id": 7, "url": "https://example.com/a.png"}],
        {"hits": [{"type": "image", "url": "https://example.com/a.png"}]},
        [{"type": "text", "text": "Hi", "author": "ann"}],
        [{"type": "document", "data": "memo"}, {"type": "image", "source": "camera"}, {"type": ["image"]}],
        {"type": "image", "url": "file:///etc/a.png"},
        {"key": encoded(b"\x01\x02" * 2000)},
        '{ "encoding":   "base64" }',
        [{"type": "text", "id": "msg-325708", "text": "Refund me"}],
        [{"type": "text", "text": "Refund me", "annotations": ["urgent"]}],
        [{"type": "text", "text": "Refund me", "paid_on": None}],
        [{"type": "file", "filename": "invoice-1042.pdf", "url": "https://example.com/d/8f3a"}],
        {"type": "file", "file_id": "drive-123"},
        {"type": "file", "file_id": "drive-123", "filename": "contract.docx"},
        {"type": "image", "url": "https://example.com/a.png", "source": "fax", "data": {"total": 129}},
        {"type": "document", "mime_type": "text/plain", "data": "Approved"},
        {"type": "document", "media_type": "letter", "data": "2024-05-01", "source": "bank"},
        {"type": "image", "mime_type": "image/png", "data": "pending"},
        {"type": "file", "base64": True, "total": 129},
    ],
    ids=range(21),
)
def test_data_that_only_looks_like_a_file_stays_data(data):
    outcome = outcome_of("t", data)
    assert (outcome.text, outcome.attachments) == (data if isinstance(data, str) else json.dumps(data), [])


@pytest.mark.parametrize(
    "given",
    [
        {"type": "image", "url": "https://example.com/a.png"},
        {"type": "image_url", "image_url": {"url": "https://example.com/a.png", "detail": "low"}},
        {"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}},
        {"type": "file", "file": {"file_id": "file-6F2ksmvXxt4VdoqmHRw6kL"}},
        {"type": "file", "source_type": "id", "id": "file_011CNha8iCJcU1wXNR6q4V8w"},
        {"type": "input_audio", "input_audio": {"data": encoded(b"ID3 a tune"), "format": "mp3"}},
        {"type": "audio", "data": encoded(b"ID3 a tune"), "mimeType": "audio/mpeg"},
    ],
)
def test_a_block_with_nothing_of_its_own_is_only_a_label(given):
    outcome = outcome_of("t", given)
    assert len(outcome.attachments) == 1 and outcome.text.startswith("[Attachment 1: ")


def test_a_text_file_becomes_text_and_a_garbled_file_a_note():
    table = {"type": "file", "filename": "a.csv", "base64": encoded("\ufeffcafé,2".encode())}
    outcome = outcome_of("t", [table, IMAGE | {"base64": f"b'{PNG}'"}])
    assert outcome.text.splitlines() == [
        "[a.csv, text/csv, 10 bytes]",
        "café,2",
        "[A block of type image is left out: its data isn't valid base64.]",
    ]
    assert not outcome.attachments


CAMERA = f"""
from typing import Annotated
from langchain_core.tools import InjectedToolCallId, tool

PNG = {PNG_BYTES!r}

def shot(words: int = 1, megabytes: int = 0):
    return ["word " * words, PNG + bytes(megabytes * 2**20)]

@tool(response_format="content_and_artifact")
def chart():
    "Draw."
    return ["A chart", {IMAGE!r}], {{"rows": "for the program"}}

@tool
def scan(call_id: Annotated[str, InjectedToolCallId]):
    "Scan."
    return {IMAGE!r}
"""
CREW = "agents: {a: {tools: [tools:shot, tools:chart, tools:scan]}}\n"


def images(request):
    """The role of the message that each image is in."""
    return [
        message["role"]
        for message in request.messages
        if isinstance(message["content"], list)
        for block in message["content"]
        if block["type"] != "text"
    ]


async def test_images_reach_the_model_in_this_turn_and_the_next_and_only_labels_are_shown(lab, provider):
    await lab.serve(CREW, {"tools.py": CAMERA})
    provider.queue(calls(("shot", {}), ("chart", {}), ("scan", {})), say("Seen"), say("Still"))
    turn = await lab.send(session_id="s")
    result = await turn.result()
    await lab.run(session_id="s")

    for request in provider.requests[1:]:
        assert results(request) == [f"word \n{LABEL}", f"A chart\n{LABEL}", LABEL]
        assert images(request) == ["user"] * 3
        assert json.dumps(request.body).count(PNG_URL) == 3 and "for the program" not in request.text
    assert result.messages[3].content == [{"type": "text", "text": f"A chart\n{LABEL}"}, IMAGE]
    events = await lab.events(turn, "tool_result")
    assert sorted(event.text for event in events) == sorted(results(provider.requests[1]))
    shown, history = (await lab.cli("show", turn.turn_id)).out, await lab.history_bytes(turn)
    assert LABEL in shown and LABEL.encode() in history
    assert PNG[:40] not in shown and PNG[:40].encode() not in history


async def test_each_model_of_a_chain_of_fallbacks_gets_the_image_in_its_own_way(lab, provider, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    claude = f"{{name: 'anthropic:claude-haiku-4-5', base_url: '{provider.anthropic_url}'}}"
    await lab.serve(
        f"{CREW}model: {{name: 'openai:gpt-5-mini', fallbacks: [{claude}]}}", {"tools.py": CAMERA}
    )
    provider.queue(call("shot"), say("Seen"))
    await lab.run()
    assert images(provider.requests[1]) == ["tool"]


@pytest.mark.parametrize("wire", ["openai", "responses", "anthropic", "gemini", "bedrock", "ollama"])
async def test_each_provider_gets_the_image_in_later_turns_too_or_a_note_once_it_refuses_it(
    lab, provider, no_cloud_credentials, wire
):
    await lab.serve(f"{CREW}model: {provider.model(wire)}", {"tools.py": CAMERA})
    provider.queue(calls(("shot", {}), ("chart", {})), say("Seen"), say("Still"), fail(400), say("Unseen"))
    for _ in range(3):
        turn = await lab.send(session_id="s")
        await turn.result()

    assert [len(images(request)) for request in provider.requests] == [0, 2, 2, 2, 0]
    assert all(PNG[:40] not in request.text for request in provider.requests)
    assert provider.requests[-1].text.count("An attachment is left out") == 2
    (warning,) = await lab.events(turn, "warning")
    assert "images and files" in warning.text


async def test_an_image_that_is_refused_at_once_is_left_out_and_its_tool_is_not_run_again(lab, provider):
    await lab.serve(CREW, {"tools.py": CAMERA})
    provider.queue(call("shot"), fail(400), say("Unseen"))
    turn = await lab.send()
    assert (await turn.result()).output == "Unseen"
    assert results(provider.requests[2]) == [f"word \n{LABEL}\n\n(An attachment is left out.)"]
    assert not images(provider.requests[2]) and len(await lab.events(turn, "tool_call")) == 1


@pytest.mark.parametrize(
    ("wire", "params", "count"),
    [("openai", {}, 1), ("anthropic", {}, 1), ("openai", {"profile": {"image_inputs": False}}, 0)],
)
async def test_a_react_agent_gets_the_image_or_a_note_with_its_observation(
    lab, provider, wire, params, count
):
    agents = "agents: {a: {reply_format: tags, tools: [tools:shot]}}"
    await lab.serve(f"{agents}\nmodel: {provider.model(wire, params=params)}", {"tools.py": CAMERA})
    complete = '<action type="complete">{"content": "Done"}</action>'
    provider.queue('<action type="shot">{}</action>', complete, complete)
    await lab.run(session_id="s")
    await lab.run(session_id="s")
    for request in provider.requests[1:]:
        assert (len(images(request)), request.text.count("is left out")) == (count, 1 - count)


async def test_a_script_knows_a_result_that_has_an_image(lab):
    script = "a: [{call: {shot: {}}}, {after: shot, when: 'image/png', say: Seen}]"
    await lab.serve(CREW, {"tools.py": CAMERA, "script.yaml": script}, scripted=True)
    assert (await lab.run()).output == "Seen"


async def test_an_image_is_deleted_with_its_session(lab, provider):
    async def keys_with_it():
        return [key for key, value in (await lab.redis_contents(f"*{lab.name}*")).items() if PNG in value]

    await lab.serve(CREW, {"tools.py": CAMERA})
    provider.queue(call("shot"), say("Seen"))
    await lab.run(session_id="s", turn_id=f"{lab.name}-turn")
    assert len(await keys_with_it()) == 2  # The turn's journal, and the session's exchanges.
    await lab.client.delete_session(lab.name, "s")
    assert not await keys_with_it()


STORE = """
import json, pathlib

class Store:
    def save(self, commit):
        pathlib.Path(__file__).with_name("saved.json").write_text(json.dumps(commit.messages[2].content))
    def load(self, key): return []
    def delete(self, key): pass
    def save_user_slots(self, key, slots): pass
    def load_user_slots(self, key): return []
"""


async def test_a_long_text_is_cut_beside_its_image_and_both_are_kept_whole(lab, provider):
    await lab.serve(CREW + "session: {store: 'own:Store'}", {"tools.py": CAMERA, "own.py": STORE})
    provider.queue(call("shot", words=10_000), say("Seen"))
    result = await lab.run(session_id="s")
    assert results(provider.requests[1])[0].endswith("characters shown]")
    assert images(provider.requests[1]) == ["user"]
    whole = [{"type": "text", "text": f"{'word ' * 10_000}\n{LABEL}"}, IMAGE]
    assert (
        result.messages[2].content == (await lab.client.session(lab.name, "s")).messages[2].content == whole
    )
    assert json.loads((lab.folder / "saved.json").read_text()) == whole


async def test_an_image_too_large_for_temporal_arrives_and_one_over_the_limit_leaves_its_text(lab, provider):
    await lab.serve(CREW, {"tools.py": CAMERA})
    provider.queue(calls(("shot", {"megabytes": 5}), ("shot", {"megabytes": 13})), say("Seen"))
    await lab.run()
    assert images(provider.requests[1]) == ["user"]
    assert "17 MB, over the limit of 16 MB.)\nword" in results(provider.requests[1])[1]


@pytest.mark.parametrize("sees", [True, False])
async def test_the_manuals_floor_plan(lab, provider, monkeypatch, sees):
    monkeypatch.setenv("LOCAL_MODEL_URL", provider.url)
    crew = example("tools.md", "crew")
    crew = crew if sees else example("tools.md", "profile") + crew.partition("\n")[2]
    lab.write(crew, {"floors.py": example("tools.md", "code")})
    (lab.folder / "floor-1.png").write_bytes(PNG_BYTES)
    await lab.serve(base_url=provider.url if sees else None)
    provider.queue(call("floor_plan", floor=1), say("By the lift"))
    await lab.run()
    note = "" if sees else "\n[Attachment 1 is left out: this model can't take such a file.]"
    assert results(provider.requests[1]) == [f"Floor 1, with north at the top.\n{LABEL}{note}"]
    assert len(images(provider.requests[1])) == sees
