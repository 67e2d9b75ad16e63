"""The only code that speaks to Redis.

Keys are grouped by what they belong to: a turn, a session, a user or a crew. The keys of one group share a
hash tag, so that one Lua script can change them atomically, in a cluster too. Nothing is atomic across
groups. Instead every write is safe to repeat, so work that was cut off halfway is simply done again.
"""

from __future__ import annotations

import asyncio
from functools import lru_cache, partial

from steadycrew.core.wire.stored import Owner, Ticket
from steadycrew.store.batches import one_request
from steadycrew.store.connection import Connection
from steadycrew.store.crew.audit import AuditLog
from steadycrew.store.crew.breakers import Breakers
from steadycrew.store.crew.crews import Crews
from steadycrew.store.crew.deliveries import Deliveries
from steadycrew.store.crew.ledger import Ledger
from steadycrew.store.crew.permits import Permits
from steadycrew.store.crew.reports import Reports
from steadycrew.store.crew.schedules import ScheduleIndex
from steadycrew.store.crew.tenant_limits import TenantLimits
from steadycrew.store.crew.workers import Workers
from steadycrew.store.encryption.key_use import KeyUse
from steadycrew.store.leftovers import Leftovers
from steadycrew.store.lists.crew_lists import CrewLists
from steadycrew.store.session.memories import Memories
from steadycrew.store.session.sessions import SessionData
from steadycrew.store.session.turn_index import TurnIndex
from steadycrew.store.session.users import UserData
from steadycrew.store.tokens import Tokens
from steadycrew.store.turn.head import TurnData


class Store:
    """The way in to each kind of stored data, over one connection."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        connection.key_checks = self.key_use = KeyUse(connection)
        self.crews = Crews(connection)
        self.tokens = Tokens(connection)
        self.permits = Permits(connection)
        self.breakers = Breakers(connection)
        # `store.turn(turn_id)` is cached, because a step calls it many times. A `TurnData` holds only key
        # names, so it can't be stale.
        self.turn = lru_cache(maxsize=1024)(partial(TurnData, connection))
        # `store.lists(crew)` is cached so that all readers of a list share its lock.
        self.lists = lru_cache(maxsize=1024)(partial(CrewLists, connection))
        # `store.tenant_limits(crew)` is cached so that all calls share its list of tenants.
        self.tenant_limits = lru_cache(maxsize=1024)(partial(TenantLimits, connection))

    @classmethod
    async def connect(cls, url: str, *, outage_timeout: float | None) -> Store:
        """During an outage, a command is retried for `outage_timeout` seconds. None means for ever."""
        return cls(await Connection.open(url, outage_timeout=outage_timeout))

    async def close(self) -> None:
        await self.connection.close()

    async def index_turn(self, ticket: Ticket) -> None:
        """List the turn under its crew and its session, and the session under its user."""
        with one_request():
            await asyncio.gather(self.crews.add_turn(ticket), self.turn_index(ticket).add(ticket))
        if ticket.user_id:  # Last, since trimming takes a session that has no turn out of this index.
            await self.user(ticket.crew, ticket.tenant_id, ticket.user_id).add_session(ticket.session_id)

    def session(self, owner: Owner) -> SessionData:
        return SessionData(self.connection, owner)

    def turn_index(self, owner: Owner) -> TurnIndex:
        return TurnIndex(self.connection, owner)

    def user(self, crew: str, tenant_id: str | None, user_id: str) -> UserData:
        return UserData(self.connection, crew, tenant_id, user_id)

    def leftovers(self, crew: str) -> Leftovers:
        return Leftovers(self.connection, crew)

    def memories(self, owner: Owner) -> Memories:
        return Memories(self.connection, owner)

    def workers(self, crew: str) -> Workers:
        return Workers(self.connection, crew)

    def ledger(self, crew: str) -> Ledger:
        return Ledger(self.connection, crew)

    def reports(self, crew: str) -> Reports:
        return Reports(self.connection, crew)

    def deliveries(self, crew: str) -> Deliveries:
        return Deliveries(self.connection, crew)

    def schedules(self, crew: str) -> ScheduleIndex:
        return ScheduleIndex(self.connection, crew)

    def audit(self, crew: str) -> AuditLog:
        return AuditLog(self.connection, crew)
