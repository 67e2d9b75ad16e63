"""Compressing data for storage."""

from __future__ import annotations

import asyncio
import base64

import zstandard

from steadycrew.core.base import valid_text

_LEVEL = 3
_THREADED_BYTES = 1_000_000


def as_bytes(text: str) -> bytes:
    return valid_text(text).encode()


async def pack(data: bytes, known: bytes) -> str:
    """What `data` shares with `known` takes next to no room. `unpack` needs the very same `known`."""
    is_slow = len(data) + len(known) > _THREADED_BYTES
    return await asyncio.to_thread(_pack, data, known) if is_slow else _pack(data, known)


def _pack(data: bytes, known: bytes) -> str:
    # The level's own tables are too small to find matches in megabytes.
    size_log = min(max((len(data) + len(known)).bit_length(), 12), 27)
    settings = zstandard.ZstdCompressionParameters.from_level(
        _LEVEL, window_log=size_log, hash_log=size_log - 3, chain_log=size_log - 3, write_checksum=True
    )
    packed = zstandard.ZstdCompressor(dict_data=_dictionary(known), compression_params=settings).compress(
        data
    )
    return base64.b64encode(packed).decode()


def unpack(packed: str, known: bytes) -> bytes:
    """Raises ValueError if `known` is not what it was."""
    try:
        return zstandard.ZstdDecompressor(dict_data=_dictionary(known)).decompress(base64.b64decode(packed))
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from None


def _dictionary(known: bytes) -> zstandard.ZstdCompressionDict:
    return zstandard.ZstdCompressionDict(known, zstandard.DICT_TYPE_RAWCONTENT)
