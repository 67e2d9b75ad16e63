"""Encryption of what Temporal holds. `connect` puts it into the Temporal client, so no other code has to."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import cache, partial

from temporalio.api.common.v1 import Payload
from temporalio.api.failure.v1 import Failure
from temporalio.client import Client
from temporalio.converter import (
    DataConverter,
    FailureConverter,
    PayloadCodec,
    PayloadConverter,
    SerializationContext,
    WithSerializationContext,
)
from temporalio.plugin import SimplePlugin

from steadycrew.core.errors import EncryptionError, UsageError
from steadycrew.core.keyring import CLEAR, Keyring
from steadycrew.core.secrets import describe
from steadycrew.core.wire.protocol import FOR_PARENT
from steadycrew.core.wire.stored import CrewInfo

# The number is the version of the format: the key's id in the metadata, and the whole payload, encrypted.
_ENCODING = b"binary/steadycrew-encrypted-1"
_KEY = "key"
# The SDKs and the Temporal UI know this message, and look for the real one in a payload beside it.
_ENCODED_FAILURE = "Encoded failure"

Guard = Callable[[], Awaitable[None]]


@dataclasses.dataclass(frozen=True)
class Codec(PayloadCodec, WithSerializationContext):
    """Encrypts what the user's own codec, if there is one, has encoded.

    A payload isn't bound to its workflow's id, since a schedule's input is decoded under another.
    """

    keyring: Keyring
    own: PayloadCodec | None
    before_writing: Guard | None

    def with_context(self, context: SerializationContext) -> Codec:
        if isinstance(self.own, WithSerializationContext):
            return dataclasses.replace(self, own=self.own.with_context(context))
        return self

    async def encode(self, payloads: Sequence[Payload]) -> list[Payload]:
        if self.before_writing:
            await self.before_writing()
        stays_clear = self.keyring.current == CLEAR or _is_for_parent(payloads)
        encoded = await self.own.encode(payloads) if self.own else payloads
        return list(encoded if stays_clear else map(self._encrypted, encoded))

    async def decode(self, payloads: Sequence[Payload]) -> list[Payload]:
        decrypted = [one if key_of(one) == CLEAR else self._decrypted(one) for one in payloads]
        return await self.own.decode(decrypted) if self.own else decrypted

    def _encrypted(self, payload: Payload) -> Payload:
        return Payload(
            metadata={"encoding": _ENCODING, _KEY: self.keyring.current.encode()},
            data=self.keyring.encrypt(payload.SerializeToString(), _ENCODING),
        )

    def _decrypted(self, payload: Payload) -> Payload:
        try:
            return Payload.FromString(self.keyring.decrypt(key_of(payload), payload.data, _ENCODING))
        except EncryptionError as error:
            raise EncryptionError(f"Temporal has a payload that can't be read. {error.message}") from None


def key_of(payload: Payload) -> str:
    """The id of the key that it is encrypted with, or `CLEAR`."""
    if payload.metadata.get("encoding") != _ENCODING:
        return CLEAR
    return payload.metadata.get(_KEY, b"").decode(errors="replace")


def _is_for_parent(payloads: Sequence[Payload]) -> bool:
    return bool(payloads) and all(FOR_PARENT in one.metadata for one in payloads)


@cache
def _hiding_messages(base: type[FailureConverter]) -> type[FailureConverter]:
    """A failure's message and stack trace pass a codec by, unless they are moved into a payload."""

    class HidingMessages(base):  # type: ignore[valid-type,misc]
        def to_failure(self, exception: BaseException, converter: PayloadConverter, failure: Failure) -> None:
            super().to_failure(exception, converter, failure)
            if not _is_for_parent(failure.application_failure_info.details.payloads):
                _hide_message(failure, converter)

    return HidingMessages


def _hide_message(failure: Failure, converter: PayloadConverter) -> None:
    if failure.message != _ENCODED_FAILURE or not failure.HasField("encoded_attributes"):
        (moved,) = converter.to_payloads([{"message": failure.message, "stack_trace": failure.stack_trace}])
        failure.encoded_attributes.CopyFrom(moved)
        failure.message, failure.stack_trace = _ENCODED_FAILURE, ""
    if failure.HasField("cause"):
        _hide_message(failure.cause, converter)


def _encrypting(keyring: Keyring, guard: Guard | None, given: DataConverter | None) -> DataConverter:
    given = given or DataConverter.default
    failures = given.failure_converter_class
    return dataclasses.replace(
        given,
        payload_codec=Codec(keyring, own_codec(given), guard),
        failure_converter_class=failures if keyring.current == CLEAR else _hiding_messages(failures),
    )


def with_encryption(client: Client, keyring: Keyring, before_writing: Guard | None) -> Client:
    """A client on the same connection. `client` is left as it is, since it may be the user's."""
    if not keyring.has_keys:
        return client
    config = client.config()
    # As the last plug-in, since any other may replace the converter.
    ours = SimplePlugin("steadycrew.encryption", data_converter=partial(_encrypting, keyring, before_writing))
    config["plugins"] = [*config["plugins"], ours]
    return Client(**config)


def own_codec(converter: DataConverter) -> PayloadCodec | None:
    codec = converter.payload_codec
    return codec.own if isinstance(codec, Codec) else codec


async def needed_codec(client: Client) -> str | None:
    """The name of the user's own codec, unless it leaves a turn's usual, small payloads as they are."""
    if (codec := own_codec(client.data_converter)) is None:
        return None
    sample = client.data_converter.payload_converter.to_payloads([{"message": "Hello"}])
    with contextlib.suppress(Exception):  # It may work only for a workflow.
        if await codec.encode(sample) == sample:
            return None
    return type(codec).__name__


def check_has_codec(client: Client, crew: CrewInfo) -> None:
    """Refuse to write in clear into the histories of a crew whose workers encode them."""
    if crew.codec and own_codec(client.data_converter) is None:
        raise UsageError(
            f'The workers of crew "{crew.name}" use the payload codec {crew.codec}, which this process lacks,'
            " so nothing was sent. From Python, pass a Temporal client with that codec as `temporal=`. The"
            " command line can't load one, but it can encrypt with STEADYCREW_KEYS."
        )


@contextlib.contextmanager
def decoding(what: str) -> Iterator[None]:
    """Explain the errors with which the SDK meets a payload that some codec has encoded."""
    try:
        yield
    except (KeyError, RuntimeError) as error:
        raise EncryptionError(
            f"{what} can't be decoded here ({describe(error):.200}). It needs the payload codec, or the key"
            " in STEADYCREW_KEYS, that it was written with."
        ) from None
