"""Checking a request before it becomes a turn."""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from itertools import chain

from steadycrew.core import limits
from steadycrew.core.base import Json, digest, jsonable, text_of
from steadycrew.core.errors import LimitError, UsageError
from steadycrew.core.wire.data import Message
from steadycrew.core.wire.protocol import Request
from steadycrew.core.wire.records import InputDetails, InputRecord
from steadycrew.core.wire.stored import AttachmentInfo, Ticket, default_session


def check_id(kind: str, value: object) -> None:
    if value is None:
        return
    if not isinstance(value, str) or not value.strip() or not value.isprintable():
        raise UsageError(f"The {kind} must be printable text and not blank; got {value!r:.80}.")
    if len(value) > limits.ID_CHARS:
        raise LimitError(f"The {kind} has {len(value):,} characters. Use at most {limits.ID_CHARS}.")


def check_request(turn_id: str, request: Request, *, takes_input: bool) -> None:
    """A crew that `takes_input` is a verified task, which can run with no message at all."""
    check_id("turn id", turn_id)
    for kind in ("session", "user", "tenant"):
        check_id(f"{kind} id", getattr(request, f"{kind}_id"))
    blocks = [] if isinstance(request.message, str) else request.message
    earlier = [one["content"] for one in request.transcript if isinstance(one.get("content"), list)]
    if not all(
        isinstance(one, str) or isinstance(one, dict) and "type" in one for one in chain(blocks, *earlier)
    ):
        raise UsageError('Each content block must be text, or a mapping with a "type".')
    attached = any(isinstance(block, dict) and block["type"] != "text" for block in blocks)
    if not (text_of(request.message).strip() or attached or request.input is not None or takes_input):
        raise UsageError("The message is empty. Give some text, an attachment or an input.")
    if request.max_steps is not None and request.max_steps < 1:
        raise UsageError("max_steps must be at least 1.")
    size = len(request.dumps().encode())
    if size > limits.MESSAGE_BYTES:
        raise LimitError(
            f"The message is {size / limits.MB:.1f} MB, and the limit is {limits.MESSAGE_BYTES // limits.MB}"
            " MB. Send large content in `attachments`, or put it where a tool can read it."
        )
    if len(json.dumps(request.context)) > limits.CONTEXT_BYTES:
        raise LimitError(f"The context is over {limits.CONTEXT_BYTES // 1024} kB. Send ids, not documents.")


def unstored_request(fields: Json) -> Request:
    """A request that reaches its workflow through Temporal alone, and so has to be small."""
    try:
        request = Request.model_validate(jsonable(fields))
    except ValueError as error:
        raise UsageError(f"The request must be text and JSON values: {error}") from None
    if len(json.dumps(request.wire())) > limits.UNSTORED_REQUEST_BYTES:
        raise LimitError(
            f"The message, input and context are over {limits.UNSTORED_REQUEST_BYTES // 1024} kB together."
            " Put the content where a tool can read it, and send its name."
        )
    return request


def ticket_for(
    turn_id: str, crew: str, request: Request, attachments: Sequence[AttachmentInfo] = ()
) -> Ticket:
    session_id = request.session_id or default_session(turn_id)
    content = request.model_dump(
        exclude={"session_id", "crew_version", "stored", "resume", "retries", "max_steps"}
    )
    files = [(one.name, one.sha256) for one in attachments]
    return Ticket(
        turn_id=turn_id,
        crew=crew,
        session_id=session_id,
        user_id=request.user_id,
        tenant_id=request.tenant_id,
        context=request.context,
        fingerprint=digest(crew, session_id, content, *files, length=32),
        created_at=time.time(),
        attachments=[*attachments],
    )


def input_record(request: Request) -> InputRecord:
    return InputRecord(
        message=Message(role="user", content=request.message),
        data=request.input,
        details=InputDetails(transcript=request.transcript),
    )
