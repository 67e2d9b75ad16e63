"""The HTTP API and the console inside your own FastAPI app, behind its own sign-in.

    steadycrew worker configs/support --scripted
    CUSTOMER_TOKENS=c1=customer-1 APPROVER_TOKENS=a1=ops uvicorn examples.fastapi_app:app

    curl localhost:8000/crew/v1/crews/support/turns -H 'Authorization: Bearer c1' \\
        --json '{"message": "Refund order 1042"}'
    curl localhost:8000/crew/v1/approvals -H 'Authorization: Bearer a1'
"""

import os
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request

from steadycrew import Client
from steadycrew.server import Caller, create_app


def authenticate(request: Request) -> Caller | None:
    """Each variable is a list of token=name. Put your own sign-in here: a session cookie, say."""
    given = request.headers.get("authorization", "").removeprefix("Bearer ")
    for variable, roles in (("CUSTOMER_TOKENS", []), ("APPROVER_TOKENS", ["approver"])):
        for entry in os.environ.get(variable, "").split(","):
            token, _, name = entry.partition("=")
            if token and name and secrets.compare_digest(token.encode(), given.encode()):
                return Caller(id=name, roles=roles)
    return None


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with await Client.connect() as client:
        app.mount("/crew", create_app(client, authenticate=authenticate))
        yield


app = FastAPI(lifespan=lifespan)
