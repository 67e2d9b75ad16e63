"""How much one caller may send: the size of a body, and the number of requests."""

from __future__ import annotations

import math
import re
import time
from collections import Counter
from collections.abc import Hashable

from starlette.requests import Request
from starlette.types import Message, Receive

from steadycrew.core import limits
from steadycrew.core.errors import LimitError
from steadycrew.server.errors import Refusal

STRANGERS_PER_MINUTE = 300
BODY_BYTES = limits.MB
# The routes whose bodies hold a turn's message, and a little more.
_TAKES_A_MESSAGE = re.compile(
    "/v1/crews/[^/]+/turns|(/v1)?/turns/.+/fork|/ag-ui/.+|/openai/v1/chat/completions|/chat/.+|/codec/.+"
)
MESSAGE_BODY_BYTES = limits.MESSAGE_BYTES + BODY_BYTES


class RateLimit:
    """Counts requests in this process, in windows of a minute. A limit of 0 is none."""

    def __init__(self, per_minute: int) -> None:
        self._per_minute = per_minute
        self._counts: Counter[Hashable] = Counter()
        self._window_ends = 0.0

    def count(self, who: Hashable) -> None:
        now = time.monotonic()
        if now >= self._window_ends:
            self._counts, self._window_ends = Counter(), now + 60
        self._counts[who] += 1
        if 0 < self._per_minute < self._counts[who]:
            wait = math.ceil(self._window_ends - now)
            message = f"That is over {self._per_minute:,} requests in a minute. Try again in {wait} seconds."
            raise Refusal(429, "RateLimitError", message, {"Retry-After": str(wait)})


def limited_body(request: Request, path: str) -> Receive:
    """Refuse a body that says it is too large now, and one that doesn't say as soon as it is."""
    most = MESSAGE_BODY_BYTES if _TAKES_A_MESSAGE.fullmatch(path) else BODY_BYTES
    too_large = Refusal(413, LimitError.__name__, f"The request is over {most // limits.MB} MB. Send less.")
    if int(request.headers.get("content-length") or 0) > most:
        raise too_large
    size = 0

    async def receive() -> Message:
        nonlocal size
        message = await request.receive()
        size += len(message.get("body", b""))
        if size > most:
            raise too_large
        return message

    return receive
