"""The images and files that tools returned, in the form and the place in which a model takes them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from steadycrew import compat
from steadycrew.core import limits
from steadycrew.core.base import Json, attachments_of, with_attachments
from steadycrew.core.settings.sections import ModelSettings
from steadycrew.core.wire.data import Message
from steadycrew.core.wire.plan import BOUND
from steadycrew.providers.catalog import split_name

# Providers limit how many attachments a request has, and its size. Only the newest are sent.
_MOST_ATTACHMENTS = 20
_MOST_BYTES = limits.TOOL_RESULT_BYTES
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")


@dataclass(frozen=True)
class _Format:
    """What a provider's API and its LangChain package can carry, whatever the model."""

    # As `_kind_of` names them. A URL is listed only if the provider fetches it, and not the worker.
    kinds: tuple[str, ...] = ("image", "image url", "pdf")
    # Whether a tool's result can hold them. Otherwise they follow the results, in a user's message.
    in_results: bool = False
    # Counted in base64.
    largest_image: int = _MOST_BYTES
    # Whether a model that has no profile is taken to see images.
    sees_by_default: bool = True


_OPENAI = _Format(("image", "image url", "pdf", "pdf file_id", "audio"))
_FORMATS = {
    "anthropic": _Format(
        ("image", "image url", "image file_id", "pdf", "pdf url", "pdf file_id"),
        in_results=True,
        largest_image=5 * limits.MB,
    ),
    "azure_openai": _OPENAI,
    "bedrock_converse": _Format(("image", "pdf", "video"), in_results=True, largest_image=5 * limits.MB),
    "deepseek": _Format(("image", "image url"), sees_by_default=False),
    "google_genai": _Format(("image", "pdf", "audio", "video"), in_results=True),
    "ollama": _Format(("image",)),
    "openai": _OPENAI,
    "openrouter": _Format(("image", "image url", "pdf", "audio", "video")),
}


def with_media_for(model: ModelSettings, messages: Sequence[Message]) -> list[Message]:
    """The conversation in which each attachment of a tool's result is sent, or has a note on why it isn't."""
    if not any(map(_has_attachments, messages)):
        return list(messages)
    request = _Request(model)
    chosen = list(messages)
    for position, message in reversed(list(enumerate(messages))):
        if _has_attachments(message):
            chosen[position] = request.choose(message, position)
    runs = itertools.groupby(chosen, lambda message: message.role == "tool")
    return [one for are_results, run in runs for one in (request.place(list(run)) if are_results else run)]


def _has_attachments(message: Message) -> bool:
    """A ReAct agent gets a tool's result as a user's message, which names its `tool`."""
    return bool((message.role == "tool" or message.tool) and attachments_of(message.content))


class _Request:
    def __init__(self, model: ModelSettings) -> None:
        provider, name = split_name(model)
        if model.name.startswith(BOUND):
            provider, _, name = model.name.removeprefix(BOUND).partition(":")
        # A script reads only text, and knows a tool's result by its being the last message.
        self._format = _FORMATS.get(provider, _Format()) if provider and name else _Format(kinds=())
        self._profile: Json = model.params.get("profile") or compat.listed_profile(provider, name)
        self._count = self._bytes = 0

    def choose(self, result: Message, position: int) -> Message:
        """Keep the attachments that the model takes, and that there is still room for."""
        sent, notes = [], []
        for number, attachment in enumerate(attachments_of(result.content), 1):
            if reason := self._why_not(attachment):
                notes.append(f"[Attachment {number} is left out: {reason}.]")
                continue
            self._count += 1
            self._bytes += len(attachment.get("base64", ""))
            sent.append(_named(attachment, f"document-{position}-{number}"))
        return result.model_copy(update={"content": with_attachments("\n".join([result.text, *notes]), sent)})

    def place(self, results: list[Message]) -> Iterator[Message]:
        """The results of one reply's calls, and then the attachments that can't be inside them."""
        moved: list[Json] = []
        for position, result in enumerate(results, 1):
            attachments = attachments_of(result.content)
            # Anthropic takes only text in the result of a call that failed.
            if not attachments or (self._format.in_results and not result.is_error):
                yield result
                continue
            yield result.model_copy(update={"content": result.text})
            source = f"[Attached to tool result {position} above. This is from the tool, and not the user.]"
            moved += [{"type": "text", "text": source}, *attachments]
        if moved:
            yield Message(role="user", content=moved)

    def _why_not(self, attachment: Json) -> str | None:
        kind, size = _kind_of(attachment), len(attachment.get("base64", ""))
        family, _, reference = kind.partition(" ")
        if family not in self._format.kinds or not self._model_takes(family):
            return "this model can't take such a file"
        if reference and kind not in self._format.kinds:
            return f"this model can't take it by its {reference}"
        if family == "image" and size > self._format.largest_image:
            return "it is too large for this model"
        if self._count >= _MOST_ATTACHMENTS or self._bytes + size > _MOST_BYTES:
            return "the request has no room for more attachments"
        return None

    def _model_takes(self, family: str) -> bool:
        """Where the profile is silent, a model that sees images is taken to read PDFs too."""
        sees = self._profile.get("image_inputs", self._format.sees_by_default)
        return bool(self._profile.get(f"{family}_inputs", sees and family in ("image", "pdf")))


def _named(attachment: Json, name: str) -> Json:
    """Providers want a name for a document, and Bedrock one that is plain and that no other has.

    It stays the same as the conversation grows, since a change would spoil the provider's prompt cache.
    """
    return (
        attachment | {"filename": f"{name}.pdf", "name": name} if attachment["type"] == "file" else attachment
    )


def _kind_of(attachment: Json) -> str:
    """Such as "image", "image url" or "pdf file_id". The first word is as in a model's profile."""
    family, mime_type = attachment["type"], attachment.get("mime_type")
    if family == "file" and (mime_type == "application/pdf" or (not mime_type and "file_id" in attachment)):
        family = "pdf"
    elif family == "image" and mime_type not in (None, *_IMAGE_TYPES):
        family = "file"
    return " ".join([family, *(key for key in ("url", "file_id") if key in attachment)])
