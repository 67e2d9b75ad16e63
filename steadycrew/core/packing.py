"""Compressing text for storage."""

from __future__ import annotations

import base64

import zstandard

from steadycrew.core.base import valid_text

_LEVEL = 3


def pack(text: str, known: str = "") -> str:
    """What `text` shares with `known` takes next to no room. `unpack` needs the very same `known`."""
    data, dictionary = valid_text(text).encode(), _dictionary(known)
    size_log = min(max((len(data) + len(dictionary)).bit_length(), 12), 27)
    settings = zstandard.ZstdCompressionParameters.from_level(
        _LEVEL, window_log=size_log, hash_log=size_log - 3, chain_log=size_log - 3, write_checksum=True
    )
    packed = zstandard.ZstdCompressor(dict_data=dictionary, compression_params=settings).compress(data)
    return base64.b64encode(packed).decode()


def unpack(packed: str, known: str = "") -> str:
    """Raises ValueError if `known` is not what it was."""
    try:
        reader = zstandard.ZstdDecompressor(dict_data=_dictionary(known))
        return reader.decompress(base64.b64decode(packed)).decode()
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from None


def _dictionary(known: str) -> zstandard.ZstdCompressionDict:
    return zstandard.ZstdCompressionDict(valid_text(known).encode(), zstandard.DICT_TYPE_RAWCONTENT)
