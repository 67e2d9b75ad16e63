"""A token for the server, as it is stored and listed. Its secret is no part of that."""

from __future__ import annotations

from datetime import datetime

from steadycrew.core.base import Frozen

# The `parent` of a browser's token after a sign-in through OpenID Connect.
PROVIDER = "provider"


class Token(Frozen):
    """`id`, `tenant_id` and `roles` are those of whoever presents it. `key` names the token itself."""

    key: str
    id: str
    tenant_id: str | None = None
    roles: list[str] = []
    created_at: datetime
    expires_at: datetime | None = None
    # For a browser's own token: the key of the one that it signed in with, and ends with. Or `PROVIDER`.
    parent: str | None = None


class NewToken(Token):
    """`token` is the secret. It can't be shown again."""

    token: str
