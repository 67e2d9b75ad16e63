"""Reading what a turn's models were sent, forking it, and recording it as a case."""

from __future__ import annotations

from typing import Annotated

from fastapi import APIRouter, Header, Query
from fastapi.responses import PlainTextResponse

from steadycrew.core.wire.data import Turn
from steadycrew.core.wire.views import ModelRequest
from steadycrew.server.access.looking_back import STEP, AsLookingBack, NewFork

router = APIRouter(tags=["turns"])


@router.get("/turns/{turn_id:path}/request")
async def model_request(
    turn_id: str, back: AsLookingBack, step: Annotated[str, Query(description=STEP)] = "last"
) -> ModelRequest:
    """The messages, tools and settings that a model call was sent."""
    return await back.request(turn_id, step)


@router.get("/turns/{turn_id:path}/case", response_class=PlainTextResponse)
async def case(
    turn_id: str,
    back: AsLookingBack,
    name: Annotated[str | None, Query(description="The case's name. By default, its message.")] = None,
) -> str:
    """A turn that has ended, as the YAML of a case for `steadycrew eval`."""
    return await back.case(turn_id, name)


@router.post("/turns/{turn_id:path}/fork", status_code=202)
async def fork(
    turn_id: str,
    back: AsLookingBack,
    new: NewFork | None = None,
    idempotency_key: Annotated[str | None, Header()] = None,
) -> Turn:
    """Run the turn again on the crew's newest version, with its tools' recorded results.

    Code that isn't a tool does run, and models are charged. With the same `Idempotency-Key`, the same request
    again gives the same fork.
    """
    return await back.acting.whole_state(await back.fork(turn_id, new or NewFork(), idempotency_key))
