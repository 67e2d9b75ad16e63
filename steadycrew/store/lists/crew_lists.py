"""All the lists of one crew."""

from __future__ import annotations

from steadycrew.store.connection import Connection
from steadycrew.store.lists.audit import AuditList
from steadycrew.store.lists.inbox import InboxList
from steadycrew.store.lists.sessions import SessionList
from steadycrew.store.lists.turns import TurnList


class CrewLists:
    def __init__(self, connection: Connection, crew: str) -> None:
        self.turns = TurnList(connection, crew)
        self.sessions = SessionList(connection, crew)
        self.inbox = InboxList(connection, crew)
        self.audit = AuditList(connection, crew)

    async def catch_up(self) -> None:
        # The turns go before the sessions, since filing a turn makes its session due.
        for index in (self.inbox, self.turns, self.sessions, self.audit):
            await index.catch_up()
