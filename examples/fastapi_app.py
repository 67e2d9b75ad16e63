"""A crew behind HTTP: turns as server-sent events that resume, and an inbox for approvers.

    pip install "fastapi>=0.135" uvicorn
    steadycrew worker configs/support --scripted
    CREW=support CUSTOMER_TOKENS=c1=customer-1 APPROVER_TOKENS=a1=ops uvicorn examples.fastapi_app:app

    curl localhost:8000/turns -H 'Authorization: Bearer c1' --json '{"message": "Refund order 1042"}'
    curl localhost:8000/turns/TURN_ID/events -H 'Authorization: Bearer c1' -N
    curl localhost:8000/approvals -H 'Authorization: Bearer a1'
    curl localhost:8000/approvals/ID -H 'Authorization: Bearer a1' --json '{"approve": true}'

The app holds no state, so any number of copies can run, and a stream can resume on another.
"""

import os
import secrets
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Header, HTTPException, Request
from fastapi.responses import JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import BaseModel, ConfigDict

from steadycrew import Approval, Client, Page, SteadycrewError, TurnHandle, errors

CREW = os.environ.get("CREW", "support")
STATUS = {
    errors.UnknownCrewError: 503,
    errors.ServerError: 503,
    errors.NotFoundError: 404,
    errors.AccessError: 404,
    errors.UsageError: 400,
    errors.TurnConflictError: 409,
    errors.SessionBusyError: 409,
    errors.DecisionError: 409,
}


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with await Client.connect() as client:
        app.state.client = client
        yield


app = FastAPI(lifespan=lifespan)


@app.exception_handler(SteadycrewError)
async def explain(request: Request, error: SteadycrewError) -> JSONResponse:
    status = next((status for kind, status in STATUS.items() if isinstance(error, kind)), 500)
    # A server's error may name its address, and a refusal would tell that the thing exists.
    shown = {404: "Not found.", 500: "Something failed.", 503: "Try again soon."}
    return JSONResponse({"detail": shown.get(status, str(error))}, status)


def signed_in(variable: str) -> Any:
    """The name that the bearer token has in `variable`, a list of token=name. Put your own sign-in here."""

    def name(given: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> str:
        for entry in os.environ.get(variable, "").split(","):
            token, _, owner = entry.partition("=")
            if owner and secrets.compare_digest(token.encode(), given.credentials.encode()):
                return owner
        raise HTTPException(401, "This token is not valid here.")

    return Depends(name)


def connected(request: Request) -> Client:
    return request.app.state.client


Connected = Annotated[Client, Depends(connected)]
Customer = Annotated[str, signed_in("CUSTOMER_TOKENS")]
Approver = Annotated[str, signed_in("APPROVER_TOKENS")]


async def own_turn(turn_id: str, client: Connected, customer: Customer) -> TurnHandle:
    turn = client.turn(turn_id, user_id=customer)
    await turn.state()  # Refuses another user's turn now, while a status code can still say so.
    return turn


OwnTurn = Annotated[TurnHandle, Depends(own_turn)]


class NewTurn(BaseModel):
    """Give a `turn_id` of your own, and the request is safe to repeat."""

    message: str
    session_id: str | None = None
    turn_id: str | None = None


class Verdict(BaseModel):
    model_config = ConfigDict(extra="forbid")  # A misspelt `args` must not approve the call as it stands.

    approve: bool
    reason: str | None = None
    args: dict[str, Any] | None = None
    value: Any = None


@app.post("/turns", status_code=202)
async def start(new: NewTurn, client: Connected, customer: Customer) -> dict[str, Any]:
    turn = await client.send(
        CREW, new.message, session_id=new.session_id, turn_id=new.turn_id, user_id=customer
    )
    return await show(turn)


@app.get("/turns/{turn_id}")
async def show(turn: OwnTurn) -> dict[str, Any]:
    state = await turn.state()
    shown = state.model_dump(include={"turn_id", "session_id", "status", "output"})
    return shown | {"error": state.error and state.error.type}


@app.get("/turns/{turn_id}/events", response_class=EventSourceResponse)
async def follow(
    turn: OwnTurn, last_event_id: Annotated[str | None, Header(pattern=r"^\d{1,19}-\d{1,19}$")] = None
) -> AsyncIterable[ServerSentEvent]:
    """On `reset`, drop the text of that step. On `done`, close the stream."""
    async with aclosing(turn.events(after=last_event_id)) as events:
        async for event in events:
            # Tool calls and what agents tell each other are not for the customer.
            if event.visible or event.type in ("approval", "approval_resolved", "done"):
                data = event.model_dump(include={"step", "text", "decision", "status"}, exclude_none=True)
                yield ServerSentEvent(id=event.id, event=event.type, data=data)


@app.get("/approvals")
async def inbox(client: Connected, approver: Approver, cursor: str | None = None) -> Page[Approval]:
    return await client.approvals(CREW, cursor=cursor)


@app.post("/approvals/{approval_id}")
async def decide(approval_id: str, verdict: Verdict, client: Connected, approver: Approver) -> dict[str, Any]:
    # An approval's id starts with its turn's. These approvers decide for one crew only.
    if (await client.turn(approval_id.rpartition(".")[0]).state()).crew != CREW:
        raise HTTPException(404, "Not found.")
    said = {"by": approver, "reason": verdict.reason}
    if verdict.approve:
        receipt = await client.approve(approval_id, args=verdict.args, value=verdict.value, **said)
    else:
        receipt = await client.reject(approval_id, **said)
    return receipt.model_dump()
