"""An OpenID Connect provider: sign-in for the console, and bearer tokens for the API."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import httpx2
import structlog
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.starlette_client import OAuth, StarletteOAuth2App
from authlib.oauth2.claims import ClaimsOption, JWTClaims
from pydantic import BaseModel

from steadycrew.core.errors import UsageError
from steadycrew.core.secrets import describe
from steadycrew.server.auth.callers import Caller
from steadycrew.server.errors import not_signed_in, unavailable

log = structlog.get_logger("steadycrew")

_PREFIX = "STEADYCREW_OIDC_"
# The provider's settings and keys are read anew this often, so that a key that it withdraws stops working.
_CACHE_SECONDS = 3600
_CLOCK_SKEW_SECONDS = 30


@dataclass(frozen=True)
class OidcSettings:
    """Each is set by its name in capitals, after STEADYCREW_OIDC_."""

    issuer: str = ""
    client_id: str = ""
    client_secret: str = ""
    audience: str = ""
    scopes: str = "openid profile email"
    id_claim: str = "sub"
    tenant_claim: str = ""
    roles_claim: str = ""

    @classmethod
    def from_environment(cls) -> OidcSettings | None:
        given = {
            name.removeprefix(_PREFIX).lower(): value.strip()
            for name, value in os.environ.items()
            if name.startswith(_PREFIX) and value.strip()
        }
        if not given:
            return None
        # A misspelt TENANT_CLAIM would put every caller in one tenant.
        if unknown := given.keys() - cls.__dataclass_fields__:
            known = ", ".join(name.upper() for name in cls.__dataclass_fields__)
            raise UsageError(f"There is no setting {_PREFIX}{min(unknown).upper()}. Choose from: {known}.")
        settings = cls(**given)
        if not (settings.issuer.startswith(("https://", "http://")) and settings.client_id):
            raise UsageError(
                f"OpenID Connect needs {_PREFIX}ISSUER, which is a URL, and {_PREFIX}CLIENT_ID. Set both."
            )
        return settings


class Attempt(BaseModel):
    """What a browser holds while it is at the provider, to show that the answer is meant for it."""

    state: str
    nonce: str
    code_verifier: str
    then: str


class Provider:
    def __init__(self, settings: OidcSettings) -> None:
        self._settings = settings
        self._cached: StarletteOAuth2App | None = None
        self._cached_at = 0.0

    @property
    def _app(self) -> StarletteOAuth2App:
        if self._cached is None or time.monotonic() - self._cached_at > _CACHE_SECONDS:
            settings, self._cached_at = self._settings, time.monotonic()
            self._cached = OAuth().register(
                "provider",
                client_id=settings.client_id,
                client_secret=settings.client_secret or None,
                server_metadata_url=f"{settings.issuer.rstrip('/')}/.well-known/openid-configuration",
                client_kwargs={"scope": settings.scopes, "code_challenge_method": "S256"},
            )
        assert self._cached is not None
        return self._cached

    async def begin(self, callback: str, then: str) -> tuple[str, Attempt]:
        """Where to send the browser, and what it has to bring back."""
        with _explained():
            begun = await self._app.create_authorization_url(callback)
            return begun["url"], Attempt(**begun, then=then)

    async def finish(self, callback: str, code: str, attempt: Attempt) -> Caller:
        with _explained():
            tokens = await self._app.fetch_access_token(
                callback, code=code, code_verifier=attempt.code_verifier
            )
            claims = await self._app.parse_id_token(tokens, attempt.nonce, leeway=_CLOCK_SKEW_SECONDS)
        return self._caller(claims or {})

    async def caller_of(self, bearer: str) -> Caller:
        wanted: dict[str, ClaimsOption] = {
            "iss": {"essential": True},
            "aud": {"essential": True, "value": self._settings.audience or self._settings.client_id},
            "exp": {"essential": True},
        }
        with _explained():
            claims = await self._app.parse_id_token(
                {"id_token": bearer}, None, wanted, JWTClaims, _CLOCK_SKEW_SECONDS
            )
        return self._caller(claims or {})

    def _caller(self, claims: Mapping[str, Any]) -> Caller:
        settings = self._settings
        if settings.id_claim == "email" and claims.get("email_verified") in (False, "false"):
            raise not_signed_in("Your email address is not verified. Verify it with the sign-in provider.")
        roles = _claim(claims, settings.roles_claim)
        roles = [roles] if isinstance(roles, str) else roles if isinstance(roles, list) else []
        return Caller(
            id=_id_in(claims, settings.id_claim),
            tenant_id=_id_in(claims, settings.tenant_claim) if settings.tenant_claim else None,
            roles=[role for role in roles if isinstance(role, str) and role.strip() and role.isprintable()],
        )


def _claim(claims: Mapping[str, Any], name: str) -> Any:
    """A name with dots that is no claim itself is a path, as in `realm_access.roles`."""
    if name in claims:
        return claims[name]
    first, dot, rest = name.partition(".")
    return _claim(claims[first], rest) if dot and isinstance(claims.get(first), Mapping) else None


def _id_in(claims: Mapping[str, Any], name: str) -> str:
    value = _claim(claims, name)
    if type(value) not in (str, int) or not str(value).strip():
        raise not_signed_in(
            f'The provider\'s token has no claim "{name}" with one value. Have the provider add it.'
        )
    return str(value)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except httpx2.HTTPError as error:
        log.warning("the sign-in provider failed", error=describe(error))
        raise unavailable("The sign-in provider") from None
    except (AuthlibBaseError, ValueError, TypeError) as error:
        raise not_signed_in(f"The provider's token was refused ({error!s:.200}). Sign in again.") from None
