"""Finding the caller of a request."""

from __future__ import annotations

import inspect

from pydantic import ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

from steadycrew.client.client import Client
from steadycrew.core.errors import InternalError, UsageError
from steadycrew.server.auth.callers import Authenticate, Caller
from steadycrew.server.auth.oidc import OidcSettings, Provider
from steadycrew.server.errors import not_signed_in

# It holds a token of the browser's own, so any server that shares the Redis knows it.
COOKIE = "steadycrew"


def bearer_of(request: Request) -> str | None:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else None


class Identity:
    """The application's `authenticate`, if there is one, takes the place of tokens and the provider."""

    def __init__(self, client: Client, authenticate: Authenticate | None) -> None:
        self._client = client
        self._authenticate = authenticate
        self.is_delegated = authenticate is not None
        settings = None if authenticate else OidcSettings.from_environment()
        self.provider = Provider(settings) if settings else None

    async def caller_of(self, request: Request) -> Caller:
        """Raises a 401 for a stranger."""
        if self._authenticate:
            return await _ask(self._authenticate, request)
        bearer = bearer_of(request)
        if bearer and self.provider and bearer.count(".") == 2:
            return await self.provider.caller_of(bearer)
        secret = request.cookies.get(COOKIE) if bearer is None else bearer
        if not secret:
            raise not_signed_in(
                "Sign in, or send the header `Authorization: Bearer TOKEN`. `steadycrew token new` makes one."
            )
        token = await self._client.find_token(secret)
        if token is None:
            raise not_signed_in("The token is unknown, has expired or was revoked. Get a new one.")
        return Caller(id=token.id, tenant_id=token.tenant_id, roles=token.roles)


async def _ask(authenticate: Authenticate, request: Request) -> Caller:
    try:
        # In a thread, since it may block. An async function only makes its coroutine there.
        found = await run_in_threadpool(authenticate, request)
        found = await found if inspect.isawaitable(found) else found
        if found is not None:
            return Caller.model_validate(found)
    except UsageError as error:  # A blank id, as from a header that is missing.
        raise not_signed_in(error.message) from None
    except ValidationError as error:
        raise InternalError(f"`authenticate` must return a Caller or None: {error}") from None
    raise not_signed_in("Sign in to the application first.")
