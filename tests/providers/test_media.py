"""What each provider's real LangChain package sends of a tool's attachments."""

import base64
import json

import pytest

from steadycrew import compat
from steadycrew.core.base import attachments_of, with_attachments
from steadycrew.core.settings.sections import ModelSettings
from steadycrew.core.wire.data import Message, ToolCall
from steadycrew.providers.catalog import split_name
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
LOOK = {"name": "look", "description": "Look.", "parameters": {"type": "object", "properties": {}}}
ALL = {"profile": {"image_inputs": True, "audio_inputs": True, "video_inputs": True}}
# A wire, a model, its params, what it is sent, and whether that is inside the tool's result.
MODELS = [
    ("openai", "gpt-4o", {}, "image pdf image-url", False),
    ("responses", "gpt-4o", {}, "image pdf image-url", False),
    ("openai", "own-model", ALL, "image pdf audio image-url", False),
    ("openai", "own-model", {"profile": {"image_inputs": False}}, "", False),
    ("azure", "gpt-4o", {}, "image pdf image-url", False),
    ("anthropic", "claude-haiku-4-5", {}, "image pdf image-url pdf-url", True),
    ("gemini", "gemini-2.5-flash", {}, "image pdf audio video", True),
    ("bedrock", "amazon.nova-pro-v1:0", {}, "image pdf video", True),
    ("bedrock", "amazon.nova-micro-v1:0", {}, "", True),
    ("ollama", "llava", {}, "image", False),
    ("deepseek", "deepseek-chat", {}, "", False),
    ("deepseek", "deepseek-v4-flash", {}, "image image-url", False),
    ("openrouter", "google/gemini-2.5-flash", {}, "image pdf audio video image-url", False),
    ("openrouter", "amazon/nova-micro-v1", {}, "", False),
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


@pytest.mark.parametrize(("wire", "name", "params", "expected", "inside"), MODELS)
async def test_a_model_is_sent_what_it_takes_and_a_note_for_the_rest(
    clients, provider, wire, name, params, expected, inside
):
    attachments = FILES | {
        key: {"type": kind, "mime_type": mime_type, "url": f"{provider.root_url}/{key}"}
        for key, (kind, mime_type) in LINKS.items()
    }
    settings = ModelSettings(**json.loads(provider.model(wire, name, params)))
    messages = with_media_for(settings, conversation(list(attachments.values()), []))
    model = clients.get(settings)
    provider.queue("Seen")

    await model.bind_tools([LOOK]).ainvoke(for_provider("", messages, "key"))

    (request,) = provider.requests
    body = json.dumps(request.body)
    sent = [key for key, one in attachments.items() if (one.get("base64") or one["url"]) in body]
    assert sent == expected.split() and not provider.violations
    assert not [one for one in FILES.values() if one["base64"] in request.text]
    assert body.count("is left out") == len(attachments) - len(sent)
    assert ("Attached to tool result 1" in body) == (bool(sent) and not inside)
    if not params:
        assert compat.listed_profile(*split_name(settings)) == (model.profile or {})


def test_documents_have_different_names_that_stay_as_the_conversation_grows():
    def names(count):
        given = conversation(*[[FILES["pdf"]] * 2] * count)
        sent = with_media_for(ModelSettings(name="anthropic:claude-haiku-4-5"), given)
        return [one["name"] for message in sent for one in attachments_of(message.content)]

    assert names(3)[:4] == names(2) and len(set(names(3))) == 6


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
