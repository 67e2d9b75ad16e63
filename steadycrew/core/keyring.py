"""The keys in STEADYCREW_KEYS, and AES-GCM under them. Redis's values and Temporal's payloads both use it."""

from __future__ import annotations

import hashlib
import os
import re
import secrets
from collections.abc import Sequence

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from steadycrew.core.errors import EncryptionError, UsageError
from steadycrew.core.secrets import keep_secret

VARIABLE = "STEADYCREW_KEYS"
# Stands for no encryption, wherever a key's id can stand. First in the variable, it has a process read
# what is encrypted, and write in clear.
CLEAR = "clear"

# A key is written as `sck1_ID_SECRET`. The id is a hash of the secret, so it also shows a typing mistake.
_KEY = re.compile(r"sck1_([0-9a-f]{8})_([0-9a-f]{64})")
_NONCE_BYTES = 12


def _id_of(secret: bytes) -> str:
    return hashlib.sha256(b"steadycrew key id" + secret).hexdigest()[:8]


def new_key() -> str:
    """A random key for STEADYCREW_KEYS."""
    secret = secrets.token_bytes(32)
    return f"sck1_{_id_of(secret)}_{secret.hex()}"


def _secret_in(entry: str, number: int) -> bytes:
    keep_secret(entry)
    found = _KEY.fullmatch(entry)
    if found and _id_of(secret := bytes.fromhex(found[2])) == found[1]:
        return secret
    cause = "was cut short or changed" if entry.startswith("sck1_") else "is no key"
    raise UsageError(
        f"Entry {number} of {VARIABLE} {cause}. Give keys as `steadycrew keys new` prints them, without"
        " quotes, and with commas between them."
    )


class Keyring:
    def __init__(self, entries: Sequence[str] = ()) -> None:
        found = [_secret_in(entry, number) for number, entry in enumerate(entries, 1) if entry != CLEAR]
        self._ciphers = {_id_of(secret): AESGCM(secret) for secret in found}
        # The id of the key that encrypts.
        self.current = _id_of(found[0]) if found and entries[0] != CLEAR else CLEAR

    @classmethod
    def from_environment(cls) -> Keyring:
        if os.environ.get(VARIABLE[:-1]) and not os.environ.get(VARIABLE):
            raise UsageError(f"{VARIABLE[:-1]} is set, and encrypts nothing. Name it {VARIABLE}.")
        return cls(os.environ.get(VARIABLE, "").replace(",", " ").split())

    @property
    def ids(self) -> list[str]:
        """Those of all that this ring opens, starting with the one in which it writes."""
        return list(dict.fromkeys([self.current, *self._ciphers, CLEAR]))

    @property
    def has_keys(self) -> bool:
        return bool(self._ciphers)

    def encrypt(self, data: bytes, header: bytes) -> bytes:
        """`header` is stored beside the result, in clear. `decrypt` notices a change to either."""
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + self._ciphers[self.current].encrypt(nonce, data, header)

    def decrypt(self, key_id: str, data: bytes, header: bytes) -> bytes:
        if key_id not in self._ciphers:
            raise EncryptionError(
                f"It is encrypted with the key {key_id!r:.20}, which {VARIABLE} lacks. Add that key there."
                " If there never was such a key, the data is damaged."
            )
        try:
            return self._ciphers[key_id].decrypt(data[:_NONCE_BYTES], data[_NONCE_BYTES:], header)
        except (InvalidTag, ValueError):
            raise damaged() from None


def damaged() -> EncryptionError:
    return EncryptionError(
        "It was changed or damaged after it was encrypted. Restore it from a backup, or delete its session."
    )
