"""The only code that speaks to Redis. Each write is atomic within one hash tag, and safe to repeat."""

from __future__ import annotations

import asyncio
from functools import lru_cache, partial

from steadycrew.core.wire.records import Owner, Ticket
from steadycrew.store.connection import Connection
from steadycrew.store.crew.audit import AuditLog
from steadycrew.store.crew.breakers import Breakers
from steadycrew.store.crew.crews import Crews
from steadycrew.store.crew.ledger import Ledger
from steadycrew.store.crew.permits import Permits
from steadycrew.store.crew.workers import Workers
from steadycrew.store.session.memories import Memories
from steadycrew.store.session.sessions import SessionData
from steadycrew.store.session.trails import Trail
from steadycrew.store.session.users import UserData
from steadycrew.store.turn.head import TurnData


class Store:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.crews = Crews(connection)
        self.permits = Permits(connection)
        self.breakers = Breakers(connection)
        # A step asks for its turn many times. What is kept is key names, and no data.
        self.turn = lru_cache(maxsize=1024)(partial(TurnData, connection))

    @classmethod
    async def connect(cls, url: str, *, patience: float | None) -> Store:
        """`patience` is how long a command waits out an outage, in seconds. None is for ever."""
        return cls(await Connection.open(url, patience=patience))

    async def close(self) -> None:
        await self.connection.close()

    async def index_turn(self, ticket: Ticket) -> None:
        """List the turn under its crew, and its session under its user."""
        writes = [self.crews.add_turn(ticket), Trail(self.connection, ticket).add(ticket)]
        if ticket.user_id:
            writes.append(
                self.user(ticket.crew, ticket.tenant_id, ticket.user_id).add_session(ticket.session_id)
            )
        await asyncio.gather(*writes)

    def session(self, owner: Owner) -> SessionData:
        return SessionData(self.connection, owner)

    def user(self, crew: str, tenant_id: str | None, user_id: str) -> UserData:
        return UserData(self.connection, crew, tenant_id, user_id)

    def memories(self, owner: Owner) -> Memories:
        return Memories(self.connection, owner)

    def workers(self, crew: str) -> Workers:
        return Workers(self.connection, crew)

    def ledger(self, crew: str) -> Ledger:
        return Ledger(self.connection, crew)

    def audit(self, crew: str) -> AuditLog:
        return AuditLog(self.connection, crew)
