"""Rendering a page, and answering a form."""

from __future__ import annotations

from functools import partial
from typing import Any
from urllib.parse import urlencode

import jinja2
from fastapi import Request, Response
from fastapi.responses import HTMLResponse, JSONResponse, RedirectResponse

from steadycrew.core.base import valid_text
from steadycrew.core.links import path_of
from steadycrew.server.access.acting import Acting
from steadycrew.server.console.text import FILTERS
from steadycrew.server.errors import Refusal
from steadycrew.server.site import root_of, route_path, site_of

# The inbox's count in the menu goes up to this.
_MOST_COUNTED = 9
_TITLES = {
    403: "That isn't open to you",
    404: "Nothing here",
    429: "Too many requests",
    500: "Something went wrong",
    503: "Back in a moment",
}

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters.update(FILTERS)
_templates.tests["list"] = lambda value: isinstance(value, list)


def url(request: Request, *parts: str, **query: object) -> str:
    """The path of one of the app's pages. Parameters with no value are left out."""
    given = urlencode({name: value for name, value in query.items() if value})
    return f"{root_of(request)}{path_of(*parts) or '/'}{'?' if given else ''}{given}"


def render(request: Request, template: str, acting: Acting | None, **values: Any) -> str:
    values |= {
        "url": partial(url, request),
        "rights": acting and acting.rights,
        "query": request.query_params,
    }
    return valid_text(_templates.get_template(f"{template}.html").render(values))


async def page(request: Request, template: str, acting: Acting, **values: Any) -> HTMLResponse:
    waiting = await acting.approvals(limit=_MOST_COUNTED)
    menu = {
        "section": route_path(request).split("/")[1],
        "waiting": f"{len(waiting.items) or ''}{'+' if waiting.next_cursor else ''}",
        "can_sign_out": not site_of(request).identity.is_delegated,
    }
    return HTMLResponse(render(request, template, acting, menu=menu, **values))


def then_show(request: Request, location: str) -> Response:
    """The answer to a form. Our script asks for JSON, so that after an error the form keeps its values."""
    if request.headers.get("accept") == "application/json":
        return JSONResponse({"location": location})
    return RedirectResponse(location, 303)


def error_page(request: Request, refusal: Refusal) -> Response:
    if refusal.status == 401 and request.method == "GET" and not route_path(request).startswith("/signin"):
        here = request.scope.get("raw_path", b"").decode("latin-1").removeprefix(root_of(request))
        here += f"?{request.url.query}" if request.url.query else ""
        return RedirectResponse(url(request, "signin", then=here if here != "/" else None), 303)
    title = _TITLES.get(refusal.status, "That didn't work")
    retries = refusal.status == 503 and request.method == "GET"
    html = render(request, "error", None, title=title, refusal=refusal, retries=retries)
    return HTMLResponse(html, refusal.status, refusal.headers)
