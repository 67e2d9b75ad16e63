"""The methods of `Client` for the tokens with which people and programs sign in to the server."""

from __future__ import annotations

import hashlib
import secrets
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from steadycrew.client.access import Viewer
from steadycrew.client.connections import Connections
from steadycrew.core import limits
from steadycrew.core.errors import NotFoundError, UsageError
from steadycrew.core.requests import check_id
from steadycrew.core.wire.data import Page
from steadycrew.core.wire.tokens import PROVIDER, NewToken, Token

PREFIX = "sct_"


class TokenMethods:
    _connections: Connections

    async def new_token(
        self,
        id: str,
        *,
        tenant_id: str | None = None,
        roles: Sequence[str] = (),
        expires_seconds: float | None = None,
        parent: str | None = None,
    ) -> NewToken:
        """Make a token for the caller `id`. With `parent`, the key of another token, it ends with that."""
        roles = [roles] if isinstance(roles, str) else list(dict.fromkeys(roles))
        for kind, value in (("id", id or ""), ("tenant id", tenant_id), *(("role", one) for one in roles)):
            check_id(kind, value)
        if expires_seconds is not None and not 0 < expires_seconds <= limits.WAIT_SECONDS:
            raise UsageError("A token's life must be above 0 and at most ten years. Leave it out for no end.")
        secret, now = PREFIX + secrets.token_hex(32), datetime.now(UTC)
        token = Token(
            key=_key_of(secret),
            id=id,
            tenant_id=tenant_id,
            roles=roles,
            created_at=now,
            expires_at=now + timedelta(seconds=expires_seconds) if expires_seconds else None,
            parent=parent,
        )
        await self._connections.store.key_use.before_reading()
        await self._connections.store.tokens.add(token)
        return NewToken(**token.model_dump(), token=secret)

    async def find_token(self, secret: str) -> Token | None:
        """None if the secret is no token's, or that has expired or been revoked."""
        tokens = self._connections.store.tokens
        token = link = await tokens.find(_key_of(secret))
        while link and _is_current(link):
            if link.parent in (None, PROVIDER):
                return token
            link = await tokens.find(str(link.parent))
        return None

    async def tokens(self, *, tenant_id: str | None = None) -> Page[Token]:
        """List the tokens, oldest first, without those that end with another."""
        viewer = Viewer(None, tenant_id)
        found = [
            token
            for token in await self._connections.store.tokens.all()
            if _is_current(token)
            and token.parent in (None, PROVIDER)
            and (viewer.is_operator or token.tenant_id == viewer.tenant_id)
        ]
        return Page(items=sorted(found, key=lambda token: token.created_at))

    async def revoke_token(self, name: str, *, tenant_id: str | None = None) -> list[Token]:
        """End the token with that key or secret, or else all of the caller with that id. Returns them."""
        store = self._connections.store
        one = await store.tokens.find(_key_of(name) if name.startswith(PREFIX) else name)
        found = [one] if one else [t for t in (await self.tokens(tenant_id=tenant_id)).items if t.id == name]
        if not found:
            raise NotFoundError("No token has that key, secret or id. `steadycrew token list` shows them.")
        if len(tenants := {token.tenant_id for token in found}) > 1:
            raise UsageError(
                f'{len(tenants)} tenants have a caller "{name}". Name the tenant, or give a token\'s key.'
            )
        for token in found:
            await store.tokens.remove(token.key)
        return found


def _key_of(secret: str) -> str:
    """A secret is 256 random bits, so a quick hash is enough: it can't be guessed as a password can."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()[:32]


def _is_current(token: Token) -> bool:
    return token.expires_at is None or token.expires_at > datetime.now(UTC)
