"""Whose data a caller may reach."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypedDict

from steadycrew.client.access import NO_TENANT
from steadycrew.core.requests import check_id
from steadycrew.core.wire.data import Approval, Need
from steadycrew.core.wire.stored import is_fork_session
from steadycrew.core.wire.views import ApprovalState
from steadycrew.server.auth.callers import APPROVER, OPERATOR, SERVICE, Caller
from steadycrew.server.errors import forbidden, not_found


class Ids(TypedDict):
    """The arguments that limit a read of `Client`."""

    user_id: str | None
    tenant_id: str | None


@dataclass(frozen=True)
class Rights:
    caller: Caller

    @property
    def is_operator(self) -> bool:
        return OPERATOR in self.caller.roles

    @property
    def spans_tenants(self) -> bool:
        return self.is_operator and self.caller.tenant_id is None

    @property
    def acts_for_users(self) -> bool:
        return self.is_operator or SERVICE in self.caller.roles

    @property
    def sees_forks(self) -> bool:
        """A fork has its original's user, but is an operator's experiment. A service sees what users do."""
        return self.is_operator

    def check_session(self, session_id: str | None) -> None:
        if is_fork_session(session_id) and not self.sees_forks:
            raise not_found()

    def need_operator(self) -> None:
        if not self.is_operator:
            raise forbidden("This takes the role operator.")

    def need_all_tenants(self) -> None:
        if not self.spans_tenants:
            raise forbidden("This covers every tenant, so it takes an operator who has no tenant.")

    def need_to_set_limits(self) -> None:
        if not self.spans_tenants:
            raise forbidden("A tenant's limits are set by an operator who has no tenant. Ask one.")

    def tenant(self, asked: str | None = None) -> str | None:
        """The tenant to act in, if the request names `asked`."""
        check_id("tenant id", asked)
        if self.spans_tenants:
            return asked
        if asked not in (None, self.caller.tenant_id):
            raise forbidden("You can act only within your own tenant. Leave tenant_id out.")
        return self.caller.tenant_id

    def user(self, asked: str | None = None) -> str | None:
        """The user to act for, if the request names `asked`. None is any user."""
        check_id("user id", asked)
        if self.acts_for_users:
            return asked
        if asked not in (None, self.caller.id):
            raise forbidden("Acting for another user takes the role service. Leave user_id out.")
        return self.caller.id

    def ids(self, user_id: str | None = None, tenant_id: str | None = None) -> Ids:
        """All that the caller may read, or the part of it that the request names."""
        return Ids(user_id=self.user(user_id), tenant_id=self._read_in(tenant_id))

    def whole_tenant(self, tenant_id: str | None = None) -> Ids:
        """For approvals, which `may_see` then narrows down."""
        return Ids(user_id=None, tenant_id=self._read_in(tenant_id))

    def _read_in(self, asked: str | None) -> str | None:
        return self.tenant(asked) or (None if self.spans_tenants else NO_TENANT)

    @property
    def own_ids(self) -> Ids:
        return Ids(user_id=self.caller.id, tenant_id=self.caller.tenant_id)

    def may_see(self, approval: Approval, rules: list[Need]) -> bool:
        """Whether to show them the approval, which is of their tenant, and pass their decision on."""
        if approval.kind == "question" and is_fork_session(approval.session_id):
            return self.sees_forks
        if approval.kind == "question":
            return self.acts_for_users or approval.user_id == self.caller.id
        roles = self.caller.roles
        return self.is_operator or APPROVER in roles or any(rule.role in roles for rule in rules)

    def has_say(self, state: ApprovalState) -> bool:
        """Whether its rules and its `approvers` let them decide, if only to reject. The worker checks too."""
        caller, approvers = self.caller, state.approval.approvers
        has_role = not state.rules or any(rule.role in (None, *caller.roles) for rule in state.rules)
        return has_role and (not approvers or caller.id in approvers)
