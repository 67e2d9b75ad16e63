"""The base classes of stored data, and small helpers for JSON and text."""

from __future__ import annotations

import base64
import hashlib
import json
import math
import re
import weakref
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Annotated, Any, TypeVar, cast

from pydantic import AfterValidator, BaseModel, ConfigDict, Field
from pydantic_core import to_jsonable_python

M = TypeVar("M", bound=BaseModel)
F = TypeVar("F", bound=Callable[..., Any])
Json = dict[str, Any]
Content = str | list[Any]

_RESULTS_FOR_EACH = 8

UUID_PATTERN = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)


def stored_as(name: str) -> Any:
    """Annotates a field that has another name in stored JSON: `new: Annotated[int, stored_as("old")]`."""
    return Field(alias=name)


class Stored(BaseModel):
    """Defaults are left out of what is stored, so a field's default is part of the format."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    def wire(self) -> Json:
        return self.model_dump(mode="json", exclude_defaults=True)

    def dumps(self) -> str:
        return self.model_dump_json(exclude_defaults=True)


class Frozen(Stored):
    model_config = ConfigDict(frozen=True)


def changed(model: M, **changes: Any) -> M:
    """A copy with some fields changed. Unlike `model_copy`, it refuses a name that is no field."""
    if unknown := changes.keys() - type(model).model_fields.keys():
        raise TypeError(f"{type(model).__name__} has no field {min(unknown)}")
    return model.model_copy(update=changes)


def once_each(compute: F) -> F:
    """Cache a function of a model that nobody changes, and of hashable arguments, while that model lives.

    The result is shared, so nobody may change it either. It must not hold the model, which would never die.
    """
    results: dict[int, dict[tuple[Any, ...], Any]] = {}

    @wraps(compute)
    def cached(model: BaseModel, *arguments: Any) -> Any:
        known = results.get(id(model))
        if known is None:
            known = results[id(model)] = {}
            weakref.finalize(model, results.pop, id(model), None)
        if (result := known.get(arguments)) is None:
            if len(known) >= _RESULTS_FOR_EACH:
                known.clear()
            result = known[arguments] = compute(model, *arguments)
        return result

    return cast(F, cached)


def valid_text(text: str) -> str:
    """Replace lone surrogates, which UTF-8 can't carry."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


# For a field that takes text from JSON, which can spell a lone surrogate.
Text = Annotated[str, AfterValidator(valid_text)]


def jsonable(value: Any, _depth: int = 0) -> Any:
    """Return `value` as plain JSON data. Raises ValueError, naming the type, for what has no such form."""
    if _depth > 100:
        raise ValueError("it is nested over 100 deep, or refers to itself")
    if value is None or type(value) in (bool, int):
        return value
    if type(value) is str:
        return valid_text(value)
    if type(value) is float:
        return value if math.isfinite(value) else None
    if isinstance(value, bytes | bytearray):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return "base64:" + base64.b64encode(value).decode()
    if isinstance(value, dict):
        return {str(jsonable(key)): jsonable(item, _depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item, _depth + 1) for item in value]
    try:
        converted = to_jsonable_python(value, bytes_mode="base64")
    except Exception:
        raise ValueError(f"a value of type {type(value).__name__} has no JSON form") from None
    return jsonable(converted, _depth + 1)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def map_text(value: Any, change: Callable[[str], Any]) -> Any:
    """JSON data with each text in it changed. Keys stay as they are."""
    if isinstance(value, dict):
        return {key: map_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def text_of(content: Content) -> str:
    """The text in a message's content, without its images, files and reasoning."""
    if isinstance(content, str):
        return content
    return "".join(
        block if isinstance(block, str) else str(block.get("text", ""))
        for block in content
        if isinstance(block, str) or block.get("type") == "text"
    )


def attachments_of(content: Content) -> list[Json]:
    """The blocks of a message's content that aren't text."""
    blocks = [] if isinstance(content, str) else content
    return [block for block in blocks if isinstance(block, dict) and block.get("type") != "text"]


def with_attachments(text: str, attachments: Sequence[Json]) -> Content:
    return [{"type": "text", "text": text}, *attachments] if attachments else text


def cut(text: str, limit: int) -> str:
    """Shorten `text` to about `limit` characters, and say so."""
    if len(text) <= limit:
        return text
    return f"{text[:limit]}… [cut: {limit:,} of {len(text):,} characters shown]"


def sentence(text: str) -> str:
    return text if text.endswith((".", "?")) else f"{text}."


def digest(*parts: Any, length: int = 16) -> str:
    encoded = json.dumps(parts, sort_keys=True, default=repr).encode()
    return hashlib.sha256(encoded).hexdigest()[:length]


def unfenced(text: str) -> str:
    """`text` without a Markdown code fence around it."""
    text = text.strip()
    if text.startswith("```") and text.endswith("```") and len(text) >= 6:
        return re.sub(r"^(json)?", "", text[3:-3], flags=re.IGNORECASE).strip()
    return text


def strict_json(text: str) -> Any:
    """Parse JSON, refusing NaN and Infinity. A NaN amount would pass any `amount > limit` gate."""

    def refuse(name: str) -> None:
        raise ValueError(f"{name} is not JSON")

    try:
        return jsonable(json.loads(text, parse_constant=refuse, strict=False))
    except RecursionError:
        raise ValueError("it is nested too deep") from None
