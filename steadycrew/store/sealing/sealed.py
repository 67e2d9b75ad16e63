"""A sealed value: encrypted text, in a form that can stand anywhere inside a value in Redis.

    \\x01sce1:KEY_ID:READABLE:BASE64:sce1\\x02

`sce1` is the version of this format. READABLE is empty, or a JSON object with the few numbers that Lua
scripts need. Lua may put a stamp in front of a sealed value, or join several, and each still opens. Text
outside them is in clear, as is all that was stored with no key.
"""

from __future__ import annotations

import base64
from collections.abc import Iterator
from typing import NamedTuple

from steadycrew.core.keyring import CLEAR, Keyring, damaged

# With a mark at each end, one changed byte can't make a sealed value pass for clear text.
_START, _END = "\x01sce1:", ":sce1\x02"

# Defines the Lua function `readable(value)`: the fields that a script may read, whether the value is sealed
# or is JSON in clear. `arguments.readable_part` says which they are.
READABLE = """
local function readable(value)
  return cjson.decode(string.match(value, '^\\1sce1:%w+:(%b{})') or value)
end
"""


class Sealed(NamedTuple):
    key_id: str
    readable: str
    body: str

    @property
    def header(self) -> str:
        return f"{_START}{self.key_id}:{self.readable}:"

    @property
    def stored(self) -> str:
        return self.header + self.body + _END

    def opened(self, keyring: Keyring) -> str:
        try:
            data = base64.b64decode(self.body, validate=True)
        except ValueError:
            raise damaged() from None
        if self.key_id != CLEAR:
            data = keyring.decrypt(self.key_id, data, self.header.encode(errors="replace"))
        return data.decode()


def has_marks(text: str) -> bool:
    # A search for one character is much the quicker, and nearly always settles it.
    return ("\x01" in text and _START in text) or ("\x02" in text and _END in text)


def seal(keyring: Keyring, text: str, readable: str = "") -> str:
    """With no key, the text stays as it is, unless a reader would take some of it for a sealed value."""
    if not text or (keyring.current == CLEAR and not has_marks(text)):
        return text
    sealed, data = Sealed(keyring.current, readable, ""), text.encode()
    if keyring.current != CLEAR:
        data = keyring.encrypt(data, sealed.header.encode())
    return sealed._replace(body=base64.b64encode(data).decode()).stored


def parts_of(stored: str) -> Iterator[str | Sealed]:
    """Its clear texts and its sealed values, in order."""
    first, *rest = stored.split(_START)
    if _END in first:
        raise damaged()
    yield first
    for part in rest:
        inside, end, after = part.partition(_END)
        if not end or _END in after:
            raise damaged()
        head, _, body = inside.rpartition(":")
        key_id, colon, readable = head.partition(":")
        if not colon:
            raise damaged()
        yield Sealed(key_id, readable, body)
        yield after


def unseal(keyring: Keyring, stored: str) -> str:
    return "".join(part if isinstance(part, str) else part.opened(keyring) for part in parts_of(stored))
