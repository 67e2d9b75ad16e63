"""Telling from the types in a graph's state where a conversation, or the text of a message, belongs."""

from __future__ import annotations

import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, NotRequired, Required, Union, get_args, get_origin

from langchain_core.messages import BaseMessage, convert_to_messages
from langgraph.graph.message import add_messages
from langgraph.pregel import Pregel

from steadycrew import compat

# What a key's type says that it holds. "untyped" and "dicts" are lists that may or may not be a chat.
Holds = Literal["chat", "untyped", "dicts", "text", "texts", "other"]
# LangGraph's name for a state that is a single value, and so has no keys.
_WHOLE_STATE = "__root__"
_WRAPPERS = (Annotated, Required, NotRequired)


def holds(graph: Pregel[Any], key: str) -> Holds:
    channel = graph.channels.get(key)
    if getattr(channel, "operator", None) is add_messages:
        return "chat"
    kinds = _alternatives(compat.state_type(graph, key))
    items = [item for kind in kinds if _is_list(kind) for item in _item_types(kind)]
    if any(_is_a(item, BaseMessage) for item in items):
        return "chat"
    if any(kind in (Any, object) or _is_a(kind, tuple) for kind in items) or kinds in ([Any], [object]):
        return "untyped"
    if items and all(map(_may_be_message_dict, items)):
        return "dicts"
    return "text" if kinds == [str] else "texts" if items == [str] else "other"


def chat_key(graph: Pregel[Any], keys: Iterable[str]) -> str | None:
    """Which of `keys` holds the conversation: `messages` if its type allows, or the only one typed as one."""
    kinds = {key: holds(graph, key) for key in keys if key != _WHOLE_STATE}
    if kinds.get("messages") in ("chat", "untyped", "dicts"):
        return "messages"
    chats = [key for key, kind in kinds.items() if kind == "chat"]
    return chats[0] if len(chats) == 1 else None


def text_input(graph: Pregel[Any], text: str) -> dict[str, Any] | None:
    """The input that gives `text` to a graph with no chat, if just one of its keys is a place for it."""
    kinds = {key: holds(graph, key) for key in compat.input_keys(graph)}
    texts = [key for key, kind in kinds.items() if kind == "text"]
    if len(texts) > 1:
        texts = [key for key in texts if _is_required(graph, key)]
    if len(texts) == 1:
        return {texts[0]: text}
    return {"messages": [text]} if kinds.get("messages") == "texts" and not texts else None


def as_messages(value: Any) -> list[BaseMessage]:
    """The chat that a key holds, or an empty list if it turns out to hold something else."""
    try:
        return convert_to_messages(value) if _is_list(type(value)) else []
    except (ValueError, NotImplementedError, TypeError, KeyError):
        return []


def ends_with_message(value: Any) -> bool:
    """Not if it ends with plain text, which LangChain would take for a message from the user."""
    return bool(as_messages(value)) and not isinstance(value[-1], str)


def _may_be_message_dict(kind: Any) -> bool:
    """A plain `dict` may be one. A `TypedDict` is one only if it has a role."""
    return _is_a(kind, Mapping) and "role" in (getattr(kind, "__annotations__", None) or ["role"])


def _is_required(graph: Any, key: str) -> bool:
    schema = graph.builder.input_schema
    if hasattr(schema, "__required_keys__"):
        return key in schema.__required_keys__
    if hasattr(schema, "model_fields"):
        return bool(schema.model_fields[key].is_required())
    return not hasattr(schema, key)  # A dataclass keeps its defaults on the class.


def _alternatives(kind: Any) -> list[Any]:
    """The types that a value of this type may have, other than None."""
    origin = get_origin(kind)
    if origin in _WRAPPERS:
        return _alternatives(get_args(kind)[0])
    if inner := getattr(kind, "__value__", None) or getattr(kind, "__supertype__", None):
        return _alternatives(inner)  # An alias, or a `NewType`.
    if origin in (Union, types.UnionType):
        return [one for member in get_args(kind) for one in _alternatives(member)]
    return [] if kind is types.NoneType else [kind]


def _is_list(kind: Any) -> bool:
    return _is_a(kind, Sequence) and not _is_a(kind, str | bytes)


def _item_types(kind: Any) -> list[Any]:
    return _alternatives((get_args(kind) or [Any])[0])


def _is_a(kind: Any, base: Any) -> bool:
    kind = get_origin(kind) or kind
    return isinstance(kind, type) and issubclass(kind, base)
