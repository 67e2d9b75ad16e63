"""Finding the turn that a request in OpenAI's format stands for, since the format gives it no id."""

from __future__ import annotations

import contextlib
import re
import time
from itertools import count
from urllib.parse import unquote

from steadycrew.core.base import Json, digest
from steadycrew.core.errors import AccessError, NotFoundError, TurnConflictError, UsageError
from steadycrew.core.wire.data import Turn
from steadycrew.core.wire.protocol import turn_of
from steadycrew.server.access.acting import Acting
from steadycrew.server.access.following import Text, reply_so_far
from steadycrew.server.access.sending import NewTurn, check_roles
from steadycrew.server.access.visible import VisibleTurn
from steadycrew.server.protocols.openai_requests import ChatMessage, ChatRequest

_DAY = 86400
# The same request is the same turn while that is open, and for this long after it has ended.
_REPEAT_SECONDS = 300
# OpenAI's clients try three times, for ten minutes each. They mark their retries, so those get longer.
_RETRY_SECONDS = 1800
# A turn is looked for among those of today, and of this many days before.
_DAYS_BACK = 2
# How a reply that had to stop at a wait ends. By this, the next request finds the turn again.
_LINK = re.compile(r"/(inbox|turns)/([^\s/)]+)\)?\Z")
_LINK_CHARS = 2000


class TurnFinder:
    def __init__(self, acting: Acting, request: ChatRequest, *, is_retry: bool) -> None:
        self._acting, self._request, self._is_retry = acting, request, is_retry
        self._user_id = (acting.rights.acts_for_users and request.user) or acting.caller.id
        self._content = digest([one.model_dump() for one in request.messages], self._user_id, length=32)

    async def start_or_find(self, own_key: str | None) -> tuple[str, str | None]:
        """Returns the turn's id, and that of the question that the request has answered, if it has."""
        acting, crew = self._acting, self._request.model
        if not acting.rights.acts_for_users:
            check_roles(message.role for message in self._request.messages)
        if question_id := await self._answer_question():
            return turn_of(question_id), question_id
        key = digest(self._content, own_key, length=32) if own_key else await self._key_by_content()
        turn_id = acting.turn_id_for(crew, key)
        earlier = await self._find(turn_id)
        # One that is queued is sent again, in case its first sending was cut off. The transcript may differ
        # by now, if a turn that it links to has ended.
        with contextlib.suppress(TurnConflictError):
            if earlier is None or earlier.status == "queued":
                messages = [await self._as_sent(message) for message in self._request.messages]
                await acting.send(crew, NewTurn(message=messages, user_id=self._user_id), key)
            elif earlier.error and earlier.error.retryable and not self._is_retry:
                await acting.client.retry(turn_id)  # A person asks again. This repeats none of its calls.
        return turn_id, None

    async def _key_by_content(self) -> str:
        """Each day's turns for this content are numbered. The key is the latest one's, or else the next."""
        today = int(time.time() // _DAY)
        next_today, latest = await self._latest_on(today)
        for day in range(today - 1, today - 1 - _DAYS_BACK, -1):
            latest = latest or (await self._latest_on(day))[1]
        return latest[0] if latest and await self._still_stands(latest[1]) else next_today

    async def _latest_on(self, day: int) -> tuple[str, tuple[str, Turn | VisibleTurn] | None]:
        """The day's first unused key, and its last used one with its turn."""
        latest = None
        for number in count():
            key = f"{self._content}-{day}-{number}"
            turn = await self._find(self._acting.turn_id_for(self._request.model, key))
            if turn is None:
                break
            latest = key, turn
        return key, latest

    async def _still_stands(self, turn: Turn | VisibleTurn) -> bool:
        age = time.time() - turn.ended_at.timestamp() if turn.ended_at else 0
        if age < (_RETRY_SECONDS if self._is_retry else _REPEAT_SECONDS):
            return True
        # One that had to wait was answered with a link, so its client has yet to get the result.
        parts = (await reply_so_far(self._acting, turn.turn_id)).parts.values()
        return age < _DAY and not all(isinstance(part, Text) for part in parts)

    async def _find(self, turn_id: str) -> Turn | VisibleTurn | None:
        """Only a turn of this crew and user. A service can read its other users' turns too."""
        try:
            turn = await self._acting.state(turn_id)
        except (NotFoundError, AccessError, UsageError):
            return None
        wanted = (self._request.model, self._user_id, self._acting.caller.tenant_id)
        return turn if (turn.crew, turn.user_id, turn.tenant_id) == wanted else None

    async def _linked(self, message: ChatMessage) -> tuple[Turn | VisibleTurn | None, str | None]:
        """The turn and the approval that a reply of ours ends with a link to."""
        link = _LINK.search(message.text.rstrip()[-_LINK_CHARS:]) if message.role == "assistant" else None
        if link is None:
            return None, None
        named = unquote(link[2])
        return (
            (await self._find(turn_of(named)), named)
            if link[1] == "inbox"
            else (await self._find(named), None)
        )

    async def _answer_question(self) -> str | None:
        """If the reply before the last message showed a question, take that message as its answer."""
        *before, last = self._request.messages
        turn, approval_id = await self._linked(before[-1]) if before and last.role == "user" else (None, None)
        state = await self._acting.approval_if_theirs(approval_id) if turn and approval_id else None
        if state is None or state.approval.kind != "question":
            return None
        # A guardrail may have changed the answer that a client's first try gave.
        is_repeat = self._is_retry and (state.decision, state.by) == ("approve", self._acting.caller.id)
        return approval_id if is_repeat or await self._acting.answer(state.approval.id, last.text) else None

    async def _as_sent(self, message: ChatMessage) -> Json:
        """A reply that stopped at a wait is replaced by how its turn came out, so that the agents know."""
        turn, _ = await self._linked(message)
        return message.model_dump(exclude_none=True) | {
            "content": (turn and turn.output) or message.converted
        }
