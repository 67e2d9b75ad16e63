"""What only an operator does with a turn: reading its requests, forking it, and recording it as a case."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

from fastapi import Depends
from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictInt

from steadycrew.core.errors import AccessError, NotFoundError, StateLostError, TurnConflictError
from steadycrew.core.requests import check_id
from steadycrew.core.wire.data import Turn
from steadycrew.core.wire.views import ModelRequest
from steadycrew.server.access.acting import KEY_TAKEN, Acting, AsOperator
from steadycrew.server.errors import MissingWithCause

STEP = 'A step\'s id, its number from 1, or "last" for the last model call, which may have failed.'


class NewFork(BaseModel):
    """The arguments of `Client.fork`."""

    model_config = ConfigDict(extra="forbid")

    at: str | StrictInt | None = Field(None, description=f"The first step to run anew. {STEP}")
    model: str | None = Field(None, description="Replaces every agent's model.")
    message: str | list[Any] | None = Field(None, description="Replaces the user's message.")
    live: StrictBool = Field(False, description="Really make the calls that have no record.")


class LookingBack:
    def __init__(self, acting: Acting) -> None:
        self.acting = acting
        self._ids = acting.rights.ids()

    async def request(self, turn_id: str, step: str) -> ModelRequest:
        async with self._saying_what_is_missing(turn_id):
            return await self.acting.client.request(turn_id, step, **self._ids)

    async def case(self, turn_id: str, name: str | None = None) -> str:
        async with self._saying_what_is_missing(turn_id):
            return await self.acting.client.record(turn_id, name=name, **self._ids)

    async def fork(self, turn_id: str, new: NewFork, key: str | None) -> str:
        """Returns the fork's id. With an idempotency `key`, the same request again is the same fork."""
        check_id("idempotency key", key)
        fork_id = key and self.acting.turn_id_for(f"forks of {turn_id}", key)
        try:
            async with self._saying_what_is_missing(turn_id):
                fork = await self.acting.client.fork(turn_id, fork_id=fork_id, **dict(new), **self._ids)
        except TurnConflictError as error:
            if fork_id and fork_id in error.message:  # Any other conflict is about the original.
                raise TurnConflictError(KEY_TAKEN) from None
            raise
        return fork.turn_id

    async def original_of(self, fork: Turn) -> Turn | None:
        """None if it is no fork, or the original's steps have expired."""
        if fork.forked_from is None:
            return None
        try:
            original = await self.acting.whole_state(fork.forked_from)
        except (NotFoundError, AccessError, StateLostError):
            return None
        # Temporal's copy of a turn has no messages. An id that has expired can be given to a later turn.
        return original if original.messages and original.started_at <= fork.started_at else None

    @asynccontextmanager
    async def _saying_what_is_missing(self, turn_id: str) -> AsyncIterator[None]:
        """A 404 usually gives no cause, so as not to tell what exists. One who may read the turn gets it."""
        check_id("turn id", turn_id)
        try:
            yield
        except NotFoundError as missing:
            await self.acting.whole_state(turn_id)  # This raises for anyone else.
            raise MissingWithCause(missing.message) from None


async def _looking_back(acting: AsOperator) -> LookingBack:
    return LookingBack(acting)


AsLookingBack = Annotated[LookingBack, Depends(_looking_back)]
