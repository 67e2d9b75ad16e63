"""What one app is set up with, and how its routes get at that."""

from __future__ import annotations

from dataclasses import dataclass

from starlette.requests import HTTPConnection

from steadycrew.client.client import Client
from steadycrew.server.auth.identity import Identity
from steadycrew.server.outages import Outages


@dataclass(frozen=True)
class Site:
    client: Client
    identity: Identity
    outages: Outages
    # STEADYCREW_URL. Without it, each request says where the server is.
    url: str | None


def site_of(request: HTTPConnection) -> Site:
    site: Site = request.app.state.site
    return site


def root_of(request: HTTPConnection) -> str:
    """The path under which the app is mounted, or ""."""
    return str(request.scope.get("root_path", "")).rstrip("/")


def route_path(request: HTTPConnection) -> str:
    """The request's path within the app."""
    return str(request.scope["path"]).removeprefix(root_of(request)) or "/"


def base_url(request: HTTPConnection) -> str:
    """The app's whole address, as a browser reaches it."""
    return site_of(request).url or f"{request.url.scheme}://{request.url.netloc}{root_of(request)}"
