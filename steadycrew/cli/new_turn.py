"""A turn that `steadycrew run` is to send."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from steadycrew.client.client import Client
    from steadycrew.client.handle import TurnHandle
    from steadycrew.crew.crew import Crew


@dataclass(frozen=True)
class NewTurn:
    """The arguments of `Client.send`, parsed from the command line."""

    content: str | list[Any]
    session_id: str | None
    user_id: str | None
    tenant_id: str | None
    turn_id: str | None
    input: dict[str, Any] | None
    context: dict[str, Any] | None
    max_steps: int | None
    files: Sequence[Path] = ()

    def check(self, crew: Crew) -> None:
        """Make the client's own checks now, so that a bad request is refused before any server starts."""
        from steadycrew.client.requests import build_request
        from steadycrew.client.sending import new_turn_id
        from steadycrew.core.attachments.stored import uploads_of, with_uploads
        from steadycrew.core.requests import check_request

        request = build_request(
            with_uploads(self.content, uploads_of(self.files)),
            session_id=self.session_id,
            user_id=self.user_id,
            tenant_id=self.tenant_id,
            input=self.input,
            context=self.context,
            max_steps=self.max_steps,
        )
        turn_id = new_turn_id() if self.turn_id is None else self.turn_id
        check_request(turn_id, request, takes_input=crew.plan.is_verified_task)

    async def send(self, client: Client, crew: Crew) -> TurnHandle:
        return await client.send(
            crew.name,
            self.content,
            session_id=self.session_id,
            user_id=self.user_id,
            tenant_id=self.tenant_id,
            turn_id=self.turn_id,
            input=self.input,
            context=self.context,
            max_steps=self.max_steps,
            attachments=self.files,
            # Other workers may serve the crew too. The turn is to run on the version that was loaded here.
            crew_version=crew.version,
        )
