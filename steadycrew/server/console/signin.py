"""Signing a browser in and out."""

from __future__ import annotations

import base64
import contextlib
import re
import secrets
from typing import Annotated

from fastapi import APIRouter, Form, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse

from steadycrew.core.wire.tokens import PROVIDER
from steadycrew.server.auth.callers import Caller
from steadycrew.server.auth.identity import COOKIE
from steadycrew.server.auth.oidc import Attempt, Provider
from steadycrew.server.console.pages import render, url
from steadycrew.server.errors import Refusal, not_found, not_signed_in
from steadycrew.server.site import base_url, root_of, site_of

router = APIRouter()

_SIGNED_IN_SECONDS = 12 * 3600
_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_ATTEMPT_COOKIE, _ATTEMPT_SECONDS = "steadycrew_attempt", 600
# A path on this site. Browsers read one that starts with two slashes, or a backslash, as another site's.
_OWN_PATH = re.compile(r"/(?![/\\])[!-~]*")


@router.get("/signin")
async def sign_in_page(request: Request, token: str = "", then: str = "") -> Response:
    # If another page linked here, the token may be a stranger's, who would then read what is typed next.
    # Browsers say whether one did only over HTTPS, or to loopback.
    unsaid = "none" if request.url.hostname in _LOOPBACK else "unknown"
    if token and request.headers.get("sec-fetch-site", unsaid) == "none":
        return await sign_in(request, token, then)
    return _form(request, then, token=token)


@router.post("/signin")
async def sign_in(
    request: Request, token: Annotated[str, Form()] = "", then: Annotated[str, Form()] = ""
) -> Response:
    site = site_of(request)
    found = None if site.identity.is_delegated else await site.client.find_token(token.strip())
    # A browser's own token gives no further ones, or its twelve hours would never end.
    if found is None or found.parent:
        problem = "That token is unknown, has expired or was revoked. A printed link ends with its server."
        return _form(request, then, problem=problem)
    caller = Caller(id=found.id, tenant_id=found.tenant_id, roles=found.roles)
    return await _signed_in(request, caller, found.key, then)


@router.get("/signin/provider")
async def go_to_provider(request: Request, then: str = "") -> Response:
    location, attempt = await _provider(request).begin(_callback(request), then)
    response = RedirectResponse(location, 303)
    held = base64.urlsafe_b64encode(attempt.model_dump_json().encode()).decode()
    _set_cookie(request, response, _ATTEMPT_COOKIE, held, _ATTEMPT_SECONDS)
    return response


@router.get("/signin/callback")
async def return_from_provider(
    request: Request, code: str = "", state: str = "", error: str = ""
) -> Response:
    provider, attempt = _provider(request), None
    with contextlib.suppress(ValueError):
        attempt = Attempt.model_validate_json(
            base64.urlsafe_b64decode(request.cookies.get(_ATTEMPT_COOKIE, ""))
        )
    try:
        if attempt is None or not secrets.compare_digest(attempt.state.encode(), state.encode()):
            raise not_signed_in("That sign-in began in another browser, or too long ago. Try again.")
        if not code:
            raise not_signed_in(f"The provider didn't sign you in ({error:.80}). Try again.")
        caller = await provider.finish(_callback(request), code, attempt)
    except Refusal as refusal:
        return _form(request, attempt.then if attempt else "", problem=refusal.message)
    response = await _signed_in(request, caller, PROVIDER, attempt.then)
    _set_cookie(request, response, _ATTEMPT_COOKIE, "", 0)
    return response


@router.post("/signout")
async def sign_out(request: Request) -> Response:
    client = site_of(request).client
    if (token := await client.find_token(request.cookies.get(COOKIE, ""))) and token.parent:
        await client.revoke_token(token.key)
    response = RedirectResponse(url(request, "signin"), 303)
    _set_cookie(request, response, COOKIE, "", 0)
    return response


def _provider(request: Request) -> Provider:
    if provider := site_of(request).identity.provider:
        return provider
    raise not_found()


def _callback(request: Request) -> str:
    return f"{base_url(request)}/signin/callback"


def _form(request: Request, then: str, *, token: str = "", problem: str = "") -> Response:
    identity = site_of(request).identity
    html = render(request, "signin", None, identity=identity, then=then, token=token, problem=problem)
    return HTMLResponse(html, 401 if problem else 200)


async def _signed_in(request: Request, caller: Caller, parent: str, then: str) -> Response:
    own = await site_of(request).client.new_token(
        caller.id,
        tenant_id=caller.tenant_id,
        roles=caller.roles,
        expires_seconds=_SIGNED_IN_SECONDS,
        parent=parent,
    )
    response = RedirectResponse(root_of(request) + (then if _OWN_PATH.fullmatch(then) else "/"), 303)
    _set_cookie(request, response, COOKIE, own.token, _SIGNED_IN_SECONDS)
    return response


def _set_cookie(request: Request, response: Response, name: str, value: str, seconds: int) -> None:
    # Lax, and not Strict, so that a link in an email or a chat opens its page signed in.
    is_https, path = base_url(request).startswith("https:"), root_of(request) or "/"
    response.set_cookie(name, value, seconds, path=path, secure=is_https, httponly=True, samesite="lax")
