"""What each provider's real LangChain package sends of a tool's attachments."""

import base64
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from langchain.chat_models import init_chat_model

from steadycrew import compat
from steadycrew.core.base import attachments_of, with_attachments
from steadycrew.core.settings.sections import ModelSettings
from steadycrew.core.wire.data import Message, ToolCall
from steadycrew.providers.media import with_media_for
from steadycrew.providers.messages import for_provider


def inline(kind, mime_type, data):
    return {"type": kind, "mime_type": mime_type, "base64": base64.b64encode(data).decode()}


FILES = {
    "image": inline("image", "image/png", b"the picture."),
    "pdf": inline("file", "application/pdf", b"the invoice."),
    "audio": inline("audio", "audio/wav", b"the greeting"),
    "video": inline("video", "video/mp4", b"the trailer."),
    "tiff": inline("image", "image/tiff", b"the scanning"),
    "zip": inline("file", "application/zip", b"the archive."),
}
LINKS = {"image-url": ("image", "image/png"), "pdf-url": ("file", "application/pdf")}
KEY = {"api_key": "unused", "max_retries": 0}
AWS = {"region_name": "us-east-1", "aws_access_key_id": "unused", "aws_secret_access_key": "unused"}
ALL = {"profile": {"image_inputs": True, "audio_inputs": True, "video_inputs": True}}
# A model, its options, what it is sent, and whether that is inside the tool's result.
MODELS = [
    ("openai:gpt-4o", KEY, "image pdf image-url", False),
    ("openai:gpt-4o", KEY | {"use_responses_api": True}, "image pdf image-url", False),
    ("openai:own-model", KEY | ALL, "image pdf audio image-url", False),
    ("openai:own-model", KEY | {"profile": {"image_inputs": False}}, "", False),
    ("azure_openai:gpt-4o", KEY | {"api_version": "2024-10-21"}, "image pdf image-url", False),
    ("anthropic:claude-haiku-4-5", KEY, "image pdf image-url pdf-url", True),
    ("google_genai:gemini-2.5-flash", KEY, "image pdf audio video", True),
    ("bedrock_converse:amazon.nova-pro-v1:0", AWS, "image pdf video", True),
    ("bedrock_converse:amazon.nova-micro-v1:0", AWS, "", True),
    ("ollama:llava", {}, "image", False),
    ("deepseek:deepseek-chat", KEY, "", False),
    ("deepseek:deepseek-v4-pro", KEY, "", False),
    ("deepseek:deepseek-v4-flash", KEY, "image image-url", False),
    ("openrouter:google/gemini-2.5-flash", KEY, "image pdf audio video image-url", False),
    ("openrouter:amazon/nova-micro-v1", KEY, "", False),
]


def conversation(*results, is_error=False):
    """One reply, with a call for each of `results`, which are lists of attachments."""
    asked = [ToolCall(id=f"call_{index}", name="look") for index in range(len(results))]
    return [
        Message(role="user", content="Look"),
        Message(role="assistant", tool_calls=asked),
        *(
            Message(
                role="tool", content=with_attachments("Here", one), tool_call_id=call.id, is_error=is_error
            )
            for call, one in zip(asked, results, strict=True)
        ),
    ]


@pytest.fixture
async def server():
    """Keeps each request's body, and refuses it. A reply would have to be in the provider's own format."""

    async def refuse(request):
        started.bodies.append(await request.text())
        return web.json_response({"error": {"message": "Only listening", "code": 400}}, status=400)

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", refuse)
    async with TestServer(app, host="127.0.0.1") as started:
        started.bodies = []
        yield started


@pytest.mark.parametrize(("name", "options", "expected", "inside"), MODELS)
async def test_a_model_is_sent_what_it_takes_and_a_note_for_the_rest(server, name, options, expected, inside):
    url = str(server.make_url("")).rstrip("/")
    links = {
        key: {"type": kind, "mime_type": mime, "url": f"{url}/{key}"} for key, (kind, mime) in LINKS.items()
    }
    attachments = FILES | links
    settings = ModelSettings(name=name, params=options)
    messages = with_media_for(settings, conversation(list(attachments.values()), []))
    address = "azure_endpoint" if name.startswith("azure") else "base_url"
    model = init_chat_model(name, **options, **{address: url})
    with pytest.raises(Exception, match="Only listening|400"):
        await model.bind_tools([{"name": "look", "description": "Look.", "parameters": {}}]).ainvoke(
            for_provider("", messages, "key")
        )

    (body,) = server.bodies  # So the package has fetched no URL.
    sent = [key for key, one in attachments.items() if (one.get("base64") or one["url"]) in body]
    assert sent == expected.split()
    assert body.count("is left out") == len(attachments) - len(sent)
    assert ("Attached to tool result 1" in body) == (bool(sent) and not inside)
    in_chat_format = [one for one in json.loads(body).get("messages", ()) if one["role"] == "tool"]
    assert all(isinstance(one["content"], str) for one in in_chat_format)
    if "profile" not in options:
        assert compat.listed_profile(*name.split(":", 1)) == (model.profile or {})


def test_only_the_newest_attachments_are_sent_when_there_are_too_many_or_they_are_too_large():
    claude = ModelSettings(name="anthropic:claude-haiku-4-5")

    def sent(*results):
        return [
            len(attachments_of(one.content)) for one in with_media_for(claude, conversation(*results))[2:]
        ]

    def of_size(kind, megabytes):
        return [FILES[kind] | {"base64": "A" * megabytes * 2**20}]

    assert sent(*[[FILES["image"]] * 8] * 4) == [0, 4, 8, 8]
    assert sent(*[of_size("pdf", 6)] * 3) == [0, 1, 1]
    assert sent(of_size("image", 4), of_size("image", 6)) == [1, 0]


def test_the_image_of_a_failed_call_follows_its_result_and_the_users_own_is_left_alone():
    own = Message(role="user", content=[FILES["zip"]])
    given = [own, *conversation([FILES["image"]], is_error=True)]
    first, *_, result, after = with_media_for(ModelSettings(name="anthropic:claude-haiku-4-5"), given)
    assert (first, result.content, attachments_of(after.content)) == (own, "Here", [FILES["image"]])
