"""The server's tokens, each under a hash of its secret."""

from __future__ import annotations

from steadycrew.core.wire.tokens import Token
from steadycrew.store import keys
from steadycrew.store.connection import NOW, Connection
from steadycrew.store.sealing.arguments import clear

# Stores a token, and removes a few that have expired.
# KEYS: the tokens by key, the keys of those that expire scored by when. ARGV: key, token, expiry or ''.
_ADD = (
    NOW
    + """
local tokens, expiring = unpack(KEYS)
redis.call('HSET', tokens, ARGV[1], ARGV[2])
if ARGV[3] ~= '' then redis.call('ZADD', expiring, ARGV[3], ARGV[1]) end
for _, key in ipairs(redis.call('ZRANGEBYSCORE', expiring, '-inf', now, 'LIMIT', 0, 20)) do
  redis.call('HDEL', tokens, key)
  redis.call('ZREM', expiring, key)
end
"""
)


class Tokens:
    def __init__(self, connection: Connection) -> None:
        self._redis = connection
        self._tokens, self._expiring = keys.TOKENS + "all", keys.TOKENS + "expiring"

    async def add(self, token: Token) -> None:
        expiry = token.expires_at.timestamp() if token.expires_at else ""
        await self._redis.lua(_ADD, [self._tokens, self._expiring], *clear(token.key, token.dumps()), expiry)

    async def find(self, key: str) -> Token | None:
        """It may have expired."""
        stored = await self._redis.do("HGET", self._tokens, key)
        return Token.model_validate_json(stored) if stored else None

    async def all(self) -> list[Token]:
        return [Token.model_validate_json(one) for one in await self._redis.do("HVALS", self._tokens)]

    async def remove(self, key: str) -> None:
        await self._redis.many([("HDEL", self._tokens, key), ("ZREM", self._expiring, key)])
