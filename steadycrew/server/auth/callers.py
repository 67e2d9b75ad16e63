"""A caller, and the roles that the server itself gives a meaning."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator
from starlette.requests import Request

from steadycrew.core.requests import check_id


class Caller(BaseModel):
    """Who makes a request. `id` is the `user_id` of their turns, and the `by` of their decisions."""

    # A misspelt `tenant_id` must not make an operator of one tenant the operator of all.
    model_config = ConfigDict(frozen=True, extra="forbid")

    id: str
    tenant_id: str | None = None
    roles: list[str] = []

    @model_validator(mode="after")
    def _check_ids(self) -> Caller:
        check_id("caller's id", self.id)
        check_id("caller's tenant id", self.tenant_id)
        return self


OPERATOR, SERVICE, APPROVER = "operator", "service", "approver"

_Found = Caller | Mapping[str, Any] | None
Authenticate = Callable[[Request], _Found | Awaitable[_Found]]
