"""LangGraph's own serialiser, as text. It never falls back to pickle."""

from __future__ import annotations

import base64
from typing import Any

from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

SERDE = JsonPlusSerializer(pickle_fallback=False)


def dumps(value: Any, serde: SerializerProtocol = SERDE) -> str:
    kind, data = serde.dumps_typed(value)
    return f"{kind}:{base64.b64encode(data).decode()}"


def loads(text: str, serde: SerializerProtocol = SERDE) -> Any:
    kind, _, data = text.partition(":")
    return serde.loads_typed((kind, base64.b64decode(data)))
