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
# The keys that describe a block's file, in any spelling.
_BLOCK_KEYS = {
    *("type", "base64", "data", "url", "file_id", "source", "source_type", "image_url", "input_audio"),
    *("file", "file_data", "file_url", "filename", "mime_type", "mimeType", "media_type", "detail"),
    *("id", "extras", "cache_control", "citations", "resource", "annotations", "_meta"),
}


def from_bytes(data: bytes) -> Json | None:
    """None for text, and for a short value."""
    if not _type_by_signature(data) and (len(data) * 4 // 3 <= _LONGEST_VALUE or _utf8(data) is not None):
        return None
    return _attachment(data)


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
    said = block.get("mime_type") or block.get("mimeType") or block.get("media_type")
    attachment = _inline(block, _text_or_none(said)) or _reference(block, _text_or_none(said))
    detail = _text_or_none(block.get("detail"))  # How closely OpenAI's models look at an image.
    return attachment | {"extras": {"detail": detail}} if attachment and detail else attachment


def is_garbled(given: Json) -> bool:
    """Whether a dict in which `from_block` finds nothing is all the same a block that holds base64."""
    return given.get("type") in _BLOCK_TYPES and bool(_in_standard_spelling(given).get("base64"))


def other_fields(block: Json) -> Json:
    """What a tool has put in a block beside its file, such as a caption or a page number."""
    own_id = block.get("id") is not None and not str(block["id"]).startswith("lc_")  # LangChain makes ids up.
    known = _BLOCK_KEYS - {"id"} if own_id and block.get("source_type") != "id" else _BLOCK_KEYS
    return {key: value for key, value in block.items() if key not in known}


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
    data, url = block.get("base64") or block.get("data"), block.get("url")
    if isinstance(encoded := data or url, str) and (data_url := _DATA_URL.match(encoded)):
        mime_type, data = data_url[1] or mime_type, encoded[data_url.end() :]
    if isinstance(data, str):
        data = _decoded(data)
    elif isinstance(data, bytes):  # Either the file itself, or what `b64encode` returns.
        data = _decoded(data.decode("latin-1")) or data
    if not (data and isinstance(data, bytes)):
        return None
    # A row of a database can have a `type` and `data` too, but it names no media type.
    is_file = mime_type or "base64" in block or _type_by_signature(data)
    return _attachment(data, mime_type, _text_or_none(block.get("filename"))) if is_file else None


def _reference(block: Json, mime_type: str | None) -> Json | None:
    if block["type"] not in ("image", "audio", "video", "file"):
        return None
    url, file_id = _text_or_none(block.get("url")), _text_or_none(block.get("file_id"))
    if url and (address := _WEB_ADDRESS.match(url)):
        mime_type = mime_type or mimetypes.guess_type(address["path"])[0]
        return _without_blanks(type=block["type"], url=url, mime_type=mime_type)
    return _without_blanks(type=block["type"], file_id=file_id, mime_type=mime_type) if file_id else None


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
