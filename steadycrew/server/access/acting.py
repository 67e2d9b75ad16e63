"""The client, as one caller may use it."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, suppress
from typing import Annotated, Any, Literal, cast

from fastapi import Depends, Request
from pydantic import BaseModel, ConfigDict, Field

from steadycrew.client.client import Client
from steadycrew.client.handle import TurnHandle
from steadycrew.core.attachments.stored import Attachment
from steadycrew.core.base import Json, as_text, digest
from steadycrew.core.errors import (
    AccessError,
    DecisionError,
    NotFoundError,
    ServerError,
    StateLostError,
    SteadycrewError,
    TurnConflictError,
    UsageError,
)
from steadycrew.core.requests import check_id
from steadycrew.core.wire.data import Approval, Event, Page, Receipt, Turn
from steadycrew.core.wire.views import ApprovalState
from steadycrew.server.access.rights import Rights
from steadycrew.server.access.sending import NewTurn, check_plain
from steadycrew.server.access.visible import VisibleTurn, visible_event, visible_turn
from steadycrew.server.auth.callers import APPROVER, OPERATOR, SERVICE
from steadycrew.server.errors import MissingWithCause, not_found
from steadycrew.server.site import site_of

# The id of a `done` that is made from a turn's history.
_AFTER_EXPIRY = "0-1"
KEY_TAKEN = "That idempotency key was used for another request. Use a new one."


class Verdict(BaseModel):
    """A decision. Who makes it, and in which roles, is always the caller."""

    # A misspelt `args` must not approve the call as it stands.
    model_config = ConfigDict(extra="forbid")

    decision: Literal["approve", "reject", "answer"]
    reason: str | None = None
    args: Json | None = Field(None, description="Replaces the call's arguments.")
    value: Any = Field(
        None, description="Answers a question, or gives the result of a call that was cut off."
    )
    revision: int = Field(0, description="The approval's revision when the caller read it.")


class Acting:
    """Whatever is only for operators uses `client` itself, after asking `rights`."""

    def __init__(self, client: Client, rights: Rights) -> None:
        self.client = client
        self.rights = rights
        self.caller = rights.caller

    def turn_id_for(self, scope: str, key: str) -> str:
        """The id that an idempotency key stands for in `scope`, such as a crew. No other caller gets it."""
        return f"turn-{digest(scope, self.caller.tenant_id, self.caller.id, key, length=32)}"

    async def send(
        self, crew: str, new: NewTurn, key: str | None = None, files: Sequence[Attachment] = ()
    ) -> str:
        """Returns the turn's id. With an idempotency `key`, the same request again is the same turn."""
        check_id("idempotency key", key)
        user_id, tenant_id = self.rights.user(new.user_id), self.rights.tenant(new.tenant_id)
        if not self.rights.acts_for_users:
            check_plain(new)
        self.rights.check_session(new.session_id)
        if new.attachments:
            files = await asyncio.to_thread(new.files)
        is_keyed = key is not None and new.turn_id is None
        try:
            turn = await self.client.send(
                crew,
                new.message,
                attachments=files,
                user_id=user_id or self.caller.id,
                tenant_id=tenant_id,
                turn_id=self.turn_id_for(crew, str(key)) if is_keyed else new.turn_id,
                **new.model_dump(include={"session_id", "input", "context", "max_steps", "crew_version"}),
            )
        except TurnConflictError:
            if is_keyed:
                raise TurnConflictError(KEY_TAKEN) from None
            raise
        if key:
            await self._start_if_never_started(turn)
        return turn.turn_id

    async def _start_if_never_started(self, turn: TurnHandle) -> None:
        """A turn whose sending an outage cut off is failed after a while. Its key still stands for it."""
        state = await turn.state()
        if state.error and state.error.type == ServerError.__name__ and state.crew_version is None:
            with suppress(TurnConflictError):
                await self.client.retry(turn.turn_id)

    def turn(self, turn_id: str) -> TurnHandle:
        """Its state and events are whole. Only `state` and `events` below give what the caller may see."""
        return self.client.turn(turn_id, forks=self.rights.sees_forks, **self.rights.ids())

    async def retry(self, turn_id: str) -> None:
        if not self.rights.sees_forks:
            await self.turn(turn_id).state()  # This refuses a fork.
        await self.client.retry(turn_id, **self.rights.ids())

    def shown(self, turn: Turn) -> Turn | VisibleTurn:
        return turn if self.rights.is_operator else visible_turn(turn)

    async def state(self, turn_id: str) -> Turn | VisibleTurn:
        return self.shown(await self.whole_state(turn_id))

    async def whole_state(self, turn_id: str) -> Turn:
        """For a failed turn that only Temporal still knows, the client raises the turn's own error.

        That could be of any class, and must not pass for a fault in this request or in the server.
        """
        try:
            return await self.turn(turn_id).state()
        except (NotFoundError, StateLostError):
            raise
        except SteadycrewError as error:
            if self.rights.spans_tenants and await self._has_expired(turn_id):
                raise MissingWithCause(
                    f'Turn "{turn_id}" has expired. All that is left of it is the error that it ended with.'
                    f" {type(error).__name__}: {error.message}"
                ) from None
            raise

    async def _has_expired(self, turn_id: str) -> bool:
        """Unlike its state, a turn's events are looked for only in Redis."""
        events = cast(AsyncGenerator[Event], self.turn(turn_id).events(follow=False))
        try:
            async with aclosing(events):
                await anext(events, None)
        except NotFoundError:
            return True
        return False

    async def events(
        self, turn_id: str, after: str | None = None, *, follow: bool = True
    ) -> AsyncGenerator[Event]:
        stream: AsyncIterator[Event] = self.turn(turn_id).events(after, follow=follow)
        try:
            async with aclosing(cast(AsyncGenerator[Event], stream)) as events:
                async for event in events:
                    if shown := event if self.rights.is_operator else visible_event(event):
                        yield shown
        except NotFoundError:  # Its events have expired, but Temporal may still know how it ended.
            turn = await self.state(turn_id)
            if after != _AFTER_EXPIRY:
                yield Event(
                    id=_AFTER_EXPIRY, type="done", turn_id=turn_id, status=turn.status, error=turn.error
                )

    async def approvals(
        self,
        crew: str | None = None,
        *,
        user_id: str | None = None,
        tenant_id: str | None = None,
        **filters: Any,
    ) -> Page[Approval]:
        """Those that are for the caller. `filters` are those of `Client.approvals`."""
        rights = self.rights
        # Most callers can have only their own questions, which are quicker to find.
        ids = (
            rights.whole_tenant(tenant_id) if await self.decides_for_others() else rights.ids(None, tenant_id)
        )

        def is_wanted(approval: Approval) -> bool:
            return user_id in (None, approval.user_id) and rights.may_see(approval, approval.needs)

        return await self.client.approvals(crew, where=is_wanted, **ids, **filters)

    async def decides_for_others(self) -> bool:
        """A provider gives people many roles, of which most mean nothing here."""
        roles = set(self.caller.roles)
        if not roles or roles & {OPERATOR, SERVICE, APPROVER}:
            return bool(roles)
        return any(roles.intersection(crew.roles) for crew in (await self.client.crews()).items)

    async def approval(self, approval_id: str) -> ApprovalState:
        if state := await self.approval_if_theirs(approval_id):
            return state
        raise not_found()

    async def approval_if_theirs(self, approval_id: str) -> ApprovalState | None:
        """None if it is for others to decide, is another tenant's, or doesn't exist."""
        try:
            state = await self.client.approval(approval_id, **self.rights.whole_tenant())
        except (NotFoundError, AccessError):
            return None
        return state if self.rights.may_see(state.approval, state.rules) else None

    async def decide(self, approval_id: str, verdict: Verdict) -> Receipt:
        await self.approval(approval_id)
        by, roles, ids = self.caller.id, self.caller.roles, self.rights.whole_tenant()
        if verdict.decision == "answer":
            return await self.client.answer(approval_id, verdict.value, by=by, **ids)
        if verdict.decision == "approve":
            said = verdict.model_dump(exclude={"decision"})
            return await self.client.approve(approval_id, by=by, roles=roles, **said, **ids)
        if verdict.args is not None or verdict.value is not None:
            raise UsageError("A rejection takes no args and no value. Leave them out, or approve.")
        return await self.client.reject(approval_id, by=by, roles=roles, reason=verdict.reason, **ids)

    async def answer(self, question_id: str, text: str) -> bool:
        """Take a chat's message as the answer. This is safe to repeat.

        Returns false if the question was settled in another way, so that the message is no answer to it.
        """
        try:
            await self.decide(question_id, Verdict(decision="answer", value=text))
        except DecisionError as error:
            state = await self.approval(question_id)
            if state.decision is None:
                cause = error.message.removeprefix("The decision was refused: ")
                cause = cause.removesuffix(" The approval still waits.")
                raise UsageError(f"That answer can't be taken: {cause}") from None
            # A choice is stored as it was offered, whatever its case.
            return (
                state.by == self.caller.id
                and as_text(state.value).casefold().strip() == text.casefold().strip()
            )
        return True


async def _acting(request: Request) -> Acting:
    return Acting(site_of(request).client, Rights(request.state.caller))


async def _as_operator(acting: AsCaller) -> Acting:
    acting.rights.need_operator()
    return acting


# What a route takes to get at the client.
AsCaller = Annotated[Acting, Depends(_acting)]
AsOperator = Annotated[Acting, Depends(_as_operator)]
