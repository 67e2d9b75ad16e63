"""One entry of a crew file's `notify`."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from steadycrew.core.base import digest
from steadycrew.core.settings.sections import Setting

EventType = Literal["approval", "approval_resolved", "done"]


def _variable(name: str) -> str:
    if not name.isidentifier() or name.startswith("whsec_"):
        raise ValueError("give the name of the variable that holds the secret, such as HOOK_SECRET")
    return name


class Webhook(Setting):
    """Where to post notifications. `secret_env` names the environment variable that holds their secret.

    An empty `url`, such as "${HOOK_URL:-}" gives while that is unset, turns the entry off.
    """

    url: str
    secret_env: Annotated[str, AfterValidator(_variable)]
    events: Annotated[list[EventType], Field(min_length=1)] = ["approval", "done"]

    @property
    def id(self) -> str:
        """Stands for the entry in a plan, since a URL may be a secret."""
        return digest(self.url, self.secret_env)
