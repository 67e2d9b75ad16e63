"""All of the console's routes."""

from __future__ import annotations

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from steadycrew.server.access.acting import AsCaller
from steadycrew.server.console import chat, crews, forks, inbox, signin, turns
from steadycrew.server.console.pages import page, url

router = APIRouter(include_in_schema=False)
for part in (signin, inbox, chat, forks, turns, crews):
    router.include_router(part.router)


@router.get("/")
async def home(request: Request, acting: AsCaller, crew: str = "") -> Response:
    """Whoever is only there to decide starts at the inbox. Anyone else does if something waits."""
    only_decides = not acting.rights.acts_for_users and await acting.decides_for_others()
    has_work = only_decides or (await acting.approvals(limit=1)).items
    return RedirectResponse(url(request, "inbox") if has_work else url(request, "chat", crew=crew), 303)


@router.get("/menu")
async def menu(request: Request, acting: AsCaller) -> Response:
    """An empty page, from which one that is costly to render takes the inbox's count."""
    return await page(request, "layout", acting)
