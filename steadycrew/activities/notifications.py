"""`post_notification`: one attempt at posting a notification, in the Standard Webhooks format."""

from __future__ import annotations

import asyncio
import json
import logging
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

import httpx2
import structlog
from standardwebhooks.webhooks import EmptyWebhookSecretError, Webhook
from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from steadycrew.activities.runtime import Runtime
from steadycrew.core.base import Json
from steadycrew.core.errors import MissingKeyError
from steadycrew.core.links import path_of, public_url
from steadycrew.core.wire.notifications import ACTIVITY, ATTEMPT_SECONDS, Notification
from steadycrew.crew.crew import Crew
from steadycrew.turns.workflows import ui_url_of

log = structlog.get_logger("steadycrew")
# The pause after a failure is this part of the notification's age, within these bounds.
_BACKOFF, _SHORTEST_PAUSE, _LONGEST_PAUSE = 0.2, 1.0, 600.0
_GONE = 410


# The HTTP library logs the URL of each request, and a webhook's may be a secret.
_is_posting: ContextVar[bool] = ContextVar("steadycrew_is_posting", default=False)
logging.getLogger("httpx2").addFilter(lambda _: not _is_posting.get())


@dataclass(frozen=True)
class Receiver:
    url: str
    signer: Webhook


def receivers_of(crew: Crew) -> dict[str, Receiver]:
    """By `Webhook.id`. Raises `MissingKeyError` if a secret is unset or malformed."""
    receivers = {}
    for webhook in crew.file.notify:
        if webhook.id in crew.plan.notify:
            secret = crew.environment.key(webhook.secret_env)
            try:
                signer = Webhook(secret or "")
            except (ValueError, EmptyWebhookSecretError):
                fault = "is not base64" if secret else "is not set"
                raise MissingKeyError(
                    f'{webhook.secret_env} {fault}, and crew "{crew.name}"'
                    " signs its notifications with it. Set it to what this prints, and give the receiver the"
                    " same: echo whsec_$(openssl rand -base64 32)"
                ) from None
            receivers[webhook.id] = Receiver(crew.environment.expand_secrets(webhook.url).strip(), signer)
    return receivers


class Poster:
    def __init__(
        self, runtime: Runtime, receivers: dict[str, Receiver], http: httpx2.AsyncClient, ui_url: str | None
    ) -> None:
        self._runtime = runtime
        self._receivers = receivers
        self._http = http
        self._ui_url = ui_url
        self._console_url = public_url()

    @activity.defn(name=ACTIVITY)
    async def post(self, given: Any) -> str:
        notification = Notification.model_validate(given)
        receiver = self._receivers.get(notification.webhook)
        if receiver is None:
            raise _failure(notification, "this worker's crew file lacks the webhook")
        _is_posting.set(True)  # An activity has a context of its own.
        try:
            async with asyncio.timeout(ATTEMPT_SECONDS):
                status = await self._send(receiver, notification)
        except (httpx2.HTTPError, TimeoutError) as error:
            # The error's text may hold the URL, which may be a secret.
            raise _failure(notification, f"its receiver didn't answer ({type(error).__name__})") from None
        if not 200 <= status < 300:
            hint = ". No redirect is followed, so give the final address" if 300 <= status < 400 else ""
            raise _failure(notification, f"its receiver answered {status}{hint}", for_good=status == _GONE)
        return f"The receiver answered {status}."

    async def _send(self, receiver: Receiver, notification: Notification) -> int:
        body, now = json.dumps(await self._body(notification)), datetime.now(UTC)
        headers = {
            "content-type": "application/json",
            "webhook-id": notification.id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": receiver.signer.sign(notification.id, now, body),
        }
        # As a stream, so that an answer of any size is left unread.
        async with self._http.stream(
            "POST", receiver.url, content=body, headers=headers, follow_redirects=False
        ) as response:
            return response.status_code

    async def _body(self, notification: Notification) -> Json:
        """The user's and the session's ids are read only now, so that a deletion leaves none in Temporal."""
        head = await self._runtime.store.turn(notification.turn_id).find()
        ticket = head.ticket if head and head.ticket.created_at == notification.sent_at else None
        data = {
            "crew": notification.crew,
            "turn_id": notification.turn_id,
            "session_id": ticket and ticket.session_id,
            "user_id": ticket and ticket.user_id,
            **notification.data,
            "link": self._link(notification),
        }
        return {"type": notification.type, "timestamp": notification.time.isoformat(), "data": data}

    def _link(self, notification: Notification) -> str | None:
        """To the console if its address is known, and otherwise to the Temporal UI."""
        if self._console_url is None:
            return ui_url_of(self._ui_url, self._runtime.namespaces.name, notification.turn_id)
        approval_id = notification.data.get("approval_id")
        page = ("inbox", approval_id) if approval_id else ("turns", notification.turn_id)
        return self._console_url + path_of(*page)


def _failure(notification: Notification, cause: str, *, for_good: bool = False) -> ApplicationError:
    log.warning("a notification failed", request_id=notification.turn_id, id=notification.id, cause=cause)
    age = (datetime.now(UTC) - notification.time).total_seconds()
    return ApplicationError(
        cause,
        type="NotDelivered",
        non_retryable=for_good,
        next_retry_delay=timedelta(seconds=min(max(age * _BACKOFF, _SHORTEST_PAUSE), _LONGEST_PAUSE)),
        category=ApplicationErrorCategory.BENIGN,
    )
