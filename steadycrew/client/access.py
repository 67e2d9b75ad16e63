"""On whose behalf a request is made, and whose data it may therefore see."""

from __future__ import annotations

from steadycrew.core.errors import AccessError
from steadycrew.core.requests import check_id
from steadycrew.core.wire.data import Approval, AuditEvent, Turn
from steadycrew.core.wire.schedules import ScheduleEntry
from steadycrew.core.wire.stored import Owner, is_fork_session

Owned = Owner | Turn | Approval | AuditEvent | ScheduleEntry


# As the `tenant_id` of a read, this means the data that has no tenant, whereas None may mean all data.
# It is no valid id, so no tenant can have it.
NO_TENANT = "\0no tenant"


class Viewer:
    """The `user_id` and `tenant_id` that were passed to a method of the client.

    With neither, the viewer is an operator, who sees everything. With a tenant alone, it sees all of that
    tenant's data. With a user, it sees only that user's data in exactly that tenant, since the same user id
    in another tenant is another person. Without `forks`, it sees nothing that is in a fork's session.
    """

    def __init__(
        self, user_id: str | None = None, tenant_id: str | None = None, *, forks: bool = True
    ) -> None:
        self._sees_forks = forks
        self.is_operator = user_id is None and tenant_id is None
        self.user_id = user_id
        self.tenant_id = None if tenant_id == NO_TENANT else tenant_id
        # A missing HTTP header often turns into a blank id. That must never grant an operator's access.
        check_id("user id", self.user_id)
        check_id("tenant id", self.tenant_id)

    def is_hidden_fork(self, owned: Owned) -> bool:
        return not (self._sees_forks or isinstance(owned, ScheduleEntry)) and is_fork_session(
            owned.session_id
        )

    def may_see(self, owned: Owned) -> bool:
        if self.is_hidden_fork(owned):
            return False
        if self.is_operator:
            return True
        if owned.tenant_id != self.tenant_id:
            return False
        return self.user_id is None or owned.user_id == self.user_id

    def check_access(self, owned: Owned, what: str) -> None:
        if self.is_hidden_fork(owned):
            raise AccessError(f"{what} is in a fork's session. Pass forks=True to reach it.")
        if not self.may_see(owned):
            raise AccessError(
                f"{what} belongs to another user or tenant. Pass the ids that it was sent with."
            )
