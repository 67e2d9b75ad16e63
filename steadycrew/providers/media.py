"""Images and files in a conversation, in the form and the place in which a model takes them."""

from __future__ import annotations

from collections.abc import Sequence

from steadycrew.core.settings.sections import ModelSettings
from steadycrew.core.wire.data import Message


def with_media_for(model: ModelSettings, messages: Sequence[Message]) -> list[Message]:
    return list(messages)
