"""What the command line needs from the client beyond its public API.

Every public method of `Client` and `TurnHandle` is a promise to users, and these few needs don't deserve
one. So they are functions here. No other module of the package uses those classes' private attributes.
"""

from __future__ import annotations

from steadycrew.client.client import Client
from steadycrew.client.handle import TurnHandle
from steadycrew.core.wire.data import Approval
from steadycrew.store.turn.head import Head


def uses_local_servers(client: Client) -> bool:
    return client._connections.backends.local


async def approval_is_open(client: Client, approval: Approval) -> bool:
    """Whether the approval has no decision yet, and its turn has not ended."""
    turn = client._connections.store.turn(approval.turn_id)
    pending, decision = await turn.approvals.find(approval.id)
    head = await turn.find()
    return pending is not None and decision is None and head is not None and not head.ended


async def current_head(turn: TurnHandle) -> Head:
    """The turn's crew, owner and status. Unlike `turn.state()`, this doesn't read its whole journal."""
    return await turn._current_head()


async def turn_ahead(client: Client, head: Head) -> str | None:
    """The id of the turn that holds this one's session, if that is another turn."""
    queue = await client._connections.store.session(head.ticket).queue()
    return queue[0] if queue and queue[0] != head.ticket.turn_id else None


async def catch_up(turn: TurnHandle) -> None:
    """Wait until the turn's workflow has handled the signals sent so far, if it has a worker."""
    await turn._catch_up()
