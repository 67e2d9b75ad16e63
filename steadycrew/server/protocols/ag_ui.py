"""AG-UI 1.0. A thread is a session, and a user's message is a turn, which its interrupts split into runs."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Any

from ag_ui import core as ui
from fastapi import APIRouter
from fastapi.exceptions import RequestValidationError
from fastapi.sse import EventSourceResponse
from pydantic import ValidationError

from steadycrew.core.base import Content, Json, digest, text_of
from steadycrew.core.errors import UsageError
from steadycrew.server.access.acting import Acting, AsCaller
from steadycrew.server.access.following import Reply, follow
from steadycrew.server.access.sending import NewTurn, check_roles
from steadycrew.server.errors import refusal_for
from steadycrew.server.protocols.interrupts import interrupt_for, resume
from steadycrew.server.streams import event_stream

router = APIRouter(tags=["protocols"])

_FORWARDED = NewTurn.model_fields.keys() - {"message", "session_id", "attachments"}
_BLOCK_TYPES = {"image": "image", "audio": "audio", "document": "file"}


@router.post("/ag-ui/{crew}", responses={200: {"content": {"text/event-stream": {}}}})
async def ag_ui(crew: str, run: ui.RunAgentInput, acting: AsCaller) -> EventSourceResponse:
    """Run the thread's last user message, or `resume` its interrupts. A repeat is the same turn."""
    if not acting.rights.acts_for_users:
        check_roles(message.role for message in run.messages)
    asked = [message for message in run.messages if isinstance(message, ui.UserMessage)]
    turn_ids = await resume(acting, run.resume or [])
    if not (asked or turn_ids):
        raise UsageError("The run has no user message and nothing to resume. Add one to `messages`.")
    if not turn_ids or await _has_new_message(acting, run, turn_ids):
        new = _new_turn(run, asked[-1], is_first=len(asked) == 1)
        turn_ids.append(await acting.send(crew, new, _key_of(run, asked[-1])))
    return event_stream(_encoded(_events(acting, run, list(dict.fromkeys(turn_ids)))))


def _key_of(run: ui.RunAgentInput, message: ui.UserMessage) -> str:
    return digest("ag-ui", run.thread_id, message.id, length=32)


async def _has_new_message(acting: Acting, run: ui.RunAgentInput, resumed: list[str]) -> bool:
    """Whether the user has written on, instead of or as well as answering the interrupts."""
    last = run.messages[-1] if run.messages else None
    if not isinstance(last, ui.UserMessage):
        return False
    turn = await acting.state(resumed[-1])
    asked = [one for one in run.messages if isinstance(one, ui.UserMessage)]
    own = [one for one in asked if acting.turn_id_for(turn.crew, _key_of(run, one)) == turn.turn_id]
    if own:
        return last is not own[-1]
    # A client that has reloaded its thread may have given the messages new ids.
    return text_of(_content(last)) not in [message.text for message in turn.messages]


def _new_turn(run: ui.RunAgentInput, message: ui.UserMessage, *, is_first: bool) -> NewTurn:
    """The session has the thread's past already. Only its opening instructions are new to it, once."""
    instructions = [
        {"role": "system", "content": one.content}
        for one in run.messages
        if is_first and isinstance(one, ui.SystemMessage | ui.DeveloperMessage)
    ]
    props = run.forwarded_props if isinstance(run.forwarded_props, dict) else {}
    try:
        return NewTurn(
            message=[*instructions, {"role": "user", "content": _content(message)}],
            session_id=run.thread_id,
            **{name: value for name, value in props.items() if name in _FORWARDED},
        )
    except ValidationError as error:
        faults = [{**fault, "loc": ("body", "forwardedProps", *fault["loc"])} for fault in error.errors()]
        raise RequestValidationError(faults) from None


def _content(message: ui.UserMessage) -> Content:
    return message.content if isinstance(message.content, str) else [*map(_block, message.content)]


def _block(part: Any) -> Json:
    if isinstance(part, ui.TextPart):
        return {"type": "text", "text": part.text}
    if part.type not in _BLOCK_TYPES or not isinstance(part.source, ui.DataSource):
        raise UsageError(
            "A message takes text, and images, sounds and documents as data. Send the file itself."
        )
    return {"type": _BLOCK_TYPES[part.type], "base64": part.source.value, "mime_type": part.source.mime_type}


async def _encoded(events: AsyncGenerator[ui.BaseEvent | None]) -> AsyncGenerator[str | None]:
    async with aclosing(events):
        try:
            async for event in events:
                yield event.model_dump_json(by_alias=True) if event else None
        except Exception as error:  # Clients take a stream that just closes for a success.
            refusal = refusal_for(error)
            yield ui.RunErrorEvent(message=refusal.message, code=refusal.type).model_dump_json(by_alias=True)


async def _events(
    acting: Acting, run: ui.RunAgentInput, turn_ids: list[str]
) -> AsyncGenerator[ui.BaseEvent | None]:
    ids: dict[str, Any] = {"thread_id": run.thread_id, "run_id": run.run_id}
    thread = _Thread(run.messages)
    yield ui.RunStartedEvent(**ids)
    for turn_id in turn_ids:
        async with aclosing(follow(acting, turn_id)) as replies:
            async for reply in replies:
                for event in thread.catch_up(reply):
                    yield event
                if reply.approvals and not reply.news:
                    break
                yield None
        for event in thread.close():
            yield event
        if reply.approvals:
            interrupts = [await interrupt_for(acting, approval) for approval in reply.approvals]
            yield ui.RunFinishedEvent(**ids, outcome=ui.RunFinishedInterruptOutcome(interrupts=interrupts))
            return
    if reply.status == "cancelled":
        yield ui.RunFinishedEvent(**ids, outcome=ui.RunFinishedCancelledOutcome())
    elif reply.error:
        yield ui.RunErrorEvent(message=reply.error.message, code=reply.error.type)
    else:
        turn = await acting.state(reply.turn_id)
        result = {"turn_id": turn.turn_id, "output": turn.output, "data": turn.data}
        yield ui.RunFinishedEvent(**ids, result=result, outcome=ui.RunFinishedSuccessOutcome())


class _Thread:
    """The messages that the client holds, and the events that bring them into step with a reply."""

    def __init__(self, messages: list[ui.Message]) -> None:
        self._held = {message.id: message for message in messages}
        self._open: str | None = None

    def catch_up(self, reply: Reply) -> Iterator[ui.BaseEvent]:
        prefix = f"{reply.turn_id}#"
        wanted = {prefix + digest(key, length=8): text for key, text in reply.texts.items()}
        stale = [name for name in self._held if name.startswith(prefix) and not self._leads_to(name, wanted)]
        if stale:  # Only a snapshot can take text back.
            yield from self.close()
            self._held = {name: one for name, one in self._held.items() if name not in stale}
            yield ui.MessagesSnapshotEvent(messages=list(self._held.values()))
        for name, text in wanted.items():
            if name not in self._held:
                yield from self.close()
                self._open = name
                yield ui.TextMessageStartEvent(message_id=name, role="assistant")
            if delta := text.removeprefix(self._text_of(name)):
                self._held[name] = ui.AssistantMessage(id=name, content=text)
                yield ui.TextMessageContentEvent(message_id=name, delta=delta)
        for event in reply.news:
            if event.type in ("wait", "wait_ended", "progress", "custom"):
                yield ui.CustomEvent(name=event.type, value=event.model_dump(mode="json", exclude_none=True))

    def close(self) -> Iterator[ui.BaseEvent]:
        if self._open:
            yield ui.TextMessageEndEvent(message_id=self._open)
            self._open = None

    def _text_of(self, name: str) -> str:
        message = self._held.get(name)
        return message.content or "" if isinstance(message, ui.AssistantMessage) else ""

    def _leads_to(self, name: str, wanted: dict[str, str]) -> bool:
        """Only the message that is open can be added to."""
        held, text = self._text_of(name), wanted.get(name)
        return text is not None and (text.startswith(held) if name == self._open else text == held)
