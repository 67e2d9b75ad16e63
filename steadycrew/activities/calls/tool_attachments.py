"""Recognising an image or a file in what a tool returned, and giving it one form.

That form, an *attachment*, is LangChain's standard block: a `type`, one of `base64`, `url` and `file_id`, and
where they are known a `mime_type` and a `filename`.
"""

from __future__ import annotations

import base64
import mimetypes
import re
from typing import Any

from langchain_core.messages import HumanMessage

from steadycrew.core.base import Json, valid_text

# A model can use this many characters of encoded data as a value, such as a key or a hash.
_LONGEST_VALUE = 1000
_UNKNOWN_TYPE = "application/octet-stream"
# A provider refuses a file that isn't of the type that it claims, so its first bytes have the last word.
_SIGNATURES = {
    rb"\x89PNG\r\n": "image/png",
    rb"\xff\xd8\xff": "image/jpeg",
    rb"GIF8[79]a": "image/gif",
    rb"RIFF....WEBP": "image/webp",
    rb"RIFF....WAVE": "audio/wav",
    rb"%PDF-\d": "application/pdf",
}
# The spellings that providers take, where there are several.
_SPELLINGS = {"image/jpg": "image/jpeg", "audio/mpeg": "audio/mp3", "audio/x-wav": "audio/wav"}
_TEXT_TYPE = re.compile(r"text/.*|.*[/+](json|xml|yaml)")
_DATA_URL = re.compile(r"data:([\w.+/-]*)(?:;[\w=.+-]+)*?;base64,")
_WEB_ADDRESS = re.compile(r"https?://[^/?#]+(?P<path>[^?#]*)")
_BLOCK_TYPES = (
    *("image", "audio", "video", "file", "text-plain", "document", "media", "resource"),
    *("image_url", "input_image", "input_audio", "input_file"),
)
# The keys of a block, in any spelling: those that hold its file, its media type, or more such keys.
_DATA_KEYS = ("base64", "data", "blob", "url", "image_url", "file_data")
_TYPE_KEYS = ("mime_type", "mimeType", "media_type")
_INNER_KEYS = ("source", "image_url", "input_audio", "file", "resource", "extras")
# Those whose values an attachment may keep as they are.
_KEPT_KEYS = ("base64", "data", "url", "image_url", "file_url", "file_id", "id", "filename", "uri")
_MEDIA_TYPE = re.compile(r"[\w.+-]+/[\w.+-]+(;.*)?")
# The ids that OpenAI and Anthropic give to an uploaded file.
_FILE_ID = re.compile(r"file[-_]\w{16,}")
# How closely OpenAI's models look at an image.
_DETAILS = ("auto", "low", "high", "original")


def from_bytes(data: bytes) -> Json | None:
    """None for text, and for a short value."""
    if _type_by_signature(data):
        return _attachment(data)
    if (text := _utf8(data)) is not None:
        return from_text(text)
    return _attachment(data) if len(data) * 4 // 3 > _LONGEST_VALUE else None


def from_text(text: str) -> Json | None:
    """Only if the whole text is a data URL, or is a long image or PDF in base64."""
    if url := _DATA_URL.match(text):
        data = _decoded(text[url.end() :])
        return _attachment(data, url[1]) if data else None
    if len(text) > _LONGEST_VALUE and _type_by_signature(_decoded(text[:16]) or b""):
        data = _decoded(text)
        return _attachment(data) if data else None
    return None


def from_block(given: Json) -> Json | None:
    """The attachment in a block of LangChain's, OpenAI's, Anthropic's or MCP's. None for any other dict."""
    if given.get("type") not in _BLOCK_TYPES:
        return None
    block = _in_standard_spelling(given)
    said = (_text_or_none(block.get(key)) or "" for key in _TYPE_KEYS)
    mime_type = next(filter(_MEDIA_TYPE.fullmatch, said), None)
    attachment, detail = _inline(block, mime_type) or _reference(block, mime_type), block.get("detail")
    return attachment | {"extras": {"detail": detail}} if attachment and detail in _DETAILS else attachment


def garbled_data(given: Json) -> str | None:
    """The text that stands for base64 in a block in which `from_block` finds nothing, unless it is short."""
    data = _in_standard_spelling(given).get("base64") if given.get("type") in _BLOCK_TYPES else None
    return data if isinstance(data, str) and len(data) > _LONGEST_VALUE else None


def other_fields(block: Json, attachment: Json) -> Json:
    """All that a block says and its attachment doesn't, such as a caption or a page number."""
    others = {}
    for key, value in block.items():
        if key in _INNER_KEYS and isinstance(value, dict):
            if inner := other_fields(value, attachment):
                others[key] = inner
        elif not (is_bookkeeping(key, value) or _is_in(attachment, key, value)):
            others[key] = value
    return others


def is_bookkeeping(key: str, value: Any) -> bool:
    """Whether a field is one that libraries give to any block. LangChain makes up ids that start with lc_."""
    if key in ("id", "extras", "annotations", "_meta", "meta", "citations", "logprobs"):
        return value in (None, [], {}) or (key == "id" and str(value).startswith("lc_"))
    return key in ("type", "cache_control")


def _is_in(attachment: Json, key: str, value: Any) -> bool:
    if key in _KEPT_KEYS and (value is None or value in attachment.values()):
        return True
    if key in _DATA_KEYS:
        data = _contents(value)
        return data is not None and base64.b64encode(data).decode() == attachment.get("base64")
    if key in _TYPE_KEYS:
        return value is None or bool(_MEDIA_TYPE.fullmatch(str(value)))
    usual = {"source_type": ("base64", "url", "id"), "detail": _DETAILS, "format": ("wav", "mp3")}
    return value in usual.get(key, ())


def text_in(attachment: Json) -> str | None:
    """The contents of a text file, which any model can read."""
    if "base64" not in attachment or not _TEXT_TYPE.fullmatch(attachment["mime_type"]):
        return None
    return _utf8(base64.b64decode(attachment["base64"]))


def description(attachment: Json) -> str:
    facts = [attachment.get("filename"), attachment.get("mime_type") or attachment["type"]]
    if "base64" in attachment:
        size = len(attachment["base64"].rstrip("=")) * 3 // 4
        facts.append(f"{size} bytes" if size < 1000 else f"{size / 1000:,.0f} kB")
    return ", ".join(filter(None, [*facts, attachment.get("url"), attachment.get("file_id")]))


def _in_standard_spelling(given: Json) -> Json:
    """LangChain translates the providers' spellings. It puts the keys that it has no name for in `extras`."""
    if isinstance(resource := given.get("resource"), dict):  # MCP's, which LangChain doesn't know.
        return {
            **resource,
            "type": "resource",
            "base64": resource.get("blob"),
            "filename": resource.get("uri"),
        }
    try:
        (block,) = map(dict, HumanMessage([given]).content_blocks)
    except Exception:  # It has a block's `type`, and is something else.
        block = given
    block = given if block["type"] == "non_standard" else block
    extras = block.get("extras")
    return {**extras, **block} if isinstance(extras, dict) else block


def _inline(block: Json, mime_type: str | None) -> Json | None:
    given, url = block.get("base64") or block.get("data"), block.get("url")
    data_url = _DATA_URL.match(text) if isinstance(text := given or url, str) else None
    data = _contents(text if data_url else given)
    if not data:
        return None
    mime_type = (data_url and data_url[1]) or mime_type
    # A row of a database can have a `type` and `data` too, and many a word is valid base64.
    is_sure = data_url or block.get("base64") or _type_by_signature(data)
    is_mcps = str(block.get("mimeType")).startswith(f"{block['type']}/")
    is_long = len(given or b"") > _LONGEST_VALUE and not _TEXT_TYPE.fullmatch(mime_type or "")
    is_file = is_sure or is_mcps or (mime_type and (is_long or data is given))
    return _attachment(data, mime_type, _text_or_none(block.get("filename"))) if is_file else None


def _contents(value: Any) -> bytes | None:
    if isinstance(value, bytes):  # Either the file itself, or what `b64encode` returns.
        return _decoded(value.decode("latin-1")) or value
    if not isinstance(value, str):
        return None
    return _decoded(value[url.end() :] if (url := _DATA_URL.match(value)) else value)


def _reference(block: Json, mime_type: str | None) -> Json | None:
    if block["type"] not in ("image", "audio", "video", "file"):
        return None
    url, file_id = _text_or_none(block.get("url")), _text_or_none(block.get("file_id"))
    if url and (address := _WEB_ADDRESS.match(url)):
        mime_type = mime_type or mimetypes.guess_type(address["path"])[0]
        return _without_blanks(type=block["type"], url=url, mime_type=mime_type)
    if file_id and _FILE_ID.fullmatch(file_id):
        return _without_blanks(type=block["type"], file_id=file_id, mime_type=mime_type)
    return None


def _attachment(data: bytes, claimed_type: str | None = None, name: str | None = None) -> Json:
    claimed = (claimed_type or mimetypes.guess_type(name or "")[0] or _UNKNOWN_TYPE).partition(";")[0].lower()
    mime_type = _type_by_signature(data) or _SPELLINGS.get(claimed, claimed)
    family = mime_type.partition("/")[0]
    return _without_blanks(
        type=family if family in ("image", "audio", "video") else "file",
        base64=base64.b64encode(data).decode(),
        mime_type=mime_type,
        filename=name,
    )


def _type_by_signature(data: bytes) -> str | None:
    return next((kind for start, kind in _SIGNATURES.items() if re.match(start, data, re.DOTALL)), None)


def _decoded(text: str) -> bytes | None:
    """Takes base64 in either alphabet, with line breaks, and without its padding."""
    bare = "".join(text.splitlines()).rstrip("=")
    try:
        return base64.b64decode(bare + "=" * (-len(bare) % 4), altchars=b"-_", validate=True)
    except ValueError:
        return None


def _utf8(data: bytes) -> str | None:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return None


def _text_or_none(value: Any) -> str | None:
    return valid_text(value) if isinstance(value, str) else None


def _without_blanks(**fields: str | None) -> Json:
    return {name: value for name, value in fields.items() if value}
