"""What the command line and the server need from the client beyond its public API.

Every public method of `Client` and `TurnHandle` is a promise to users, and these few needs don't deserve
one. So they are functions here. No other module of the package uses those classes' private attributes.
"""

from __future__ import annotations

from datetime import UTC, datetime

from google.protobuf import json_format
from temporalio.api.common.v1 import Payloads

from steadycrew.client.client import Client
from steadycrew.client.handle import TurnHandle
from steadycrew.core.base import Json
from steadycrew.core.errors import UsageError
from steadycrew.core.secrets import describe
from steadycrew.core.wire.data import Approval, OpenWait
from steadycrew.store.turn.head import Head
from steadycrew.turns.reading import open_waits
from steadycrew.turns.versions import newest_plan, rule_entries, with_current_approvers


def uses_local_servers(client: Client) -> bool:
    return client._connections.backends.local


def ui_address(client: Client) -> str | None:
    return client._connections.backends.ui_url


async def convert_payloads(client: Client, direction: str, payloads: Json) -> Json:
    """Pass Temporal's payloads, in their JSON form, through the client's codec."""
    try:
        parsed = json_format.ParseDict(payloads, Payloads(), ignore_unknown_fields=True)
    except json_format.ParseError as error:
        raise UsageError(f'The body must be {{"payloads": [...]}} ({describe(error):.200}).') from None
    await client._connections.store.key_use.before_reading()
    if codec := client._connections.temporal.data_converter.payload_codec:
        await (codec.encode_wrapper if direction == "encode" else codec.decode_wrapper)(parsed)
    return {"payloads": [], **json_format.MessageToDict(parsed)}


async def as_it_stands(client: Client, approval: Approval) -> Approval | None:
    """The approval with its latest votes and edits. None once it is decided, or its turn has ended."""
    store = client._connections.store
    turn = store.turn(approval.turn_id)
    pending, decision = await turn.approvals.find(approval.id)
    head = await turn.find()
    if pending is None or decision or head is None or head.ended:
        return None
    return with_current_approvers(pending.approval, await newest_plan(store, approval.crew))


async def may_have_rules(client: Client, approval: Approval) -> bool:
    """The rules of a version that has only just been deployed don't show in its `needs` yet."""
    newest = await newest_plan(client._connections.store, approval.crew)
    return bool(approval.needs or rule_entries(approval, [newest]))


async def wait_is_open(client: Client, turn_id: str, wait: OpenWait) -> bool:
    """One whose time is up counts as over, though a worker has yet to record that."""
    store = client._connections.store
    head = await store.turn(turn_id).find()
    return head is not None and wait.expires_at > datetime.now(UTC) and wait in await open_waits(store, head)


async def roles_in_rules(client: Client, crew: str | None) -> set[str]:
    return {role for one in (await client.crews()).items if crew in (None, one.name) for role in one.roles}


async def current_head(turn: TurnHandle) -> Head:
    """The turn's crew, owner and status. Unlike `turn.state()`, this doesn't read its whole journal."""
    return await turn._current_head()


async def status_of(client: Client, turn_id: str) -> str | None:
    """None if no worker has opened the turn yet, or it has expired."""
    head = await client._connections.store.turn(turn_id).find()
    return head.status if head else None


async def turn_ahead(client: Client, head: Head) -> str | None:
    """The id of the turn that holds this one's session, if that is another turn."""
    queue = await client._connections.store.session(head.ticket).queue()
    return queue[0] if queue and queue[0] != head.ticket.turn_id else None


async def catch_up(turn: TurnHandle) -> None:
    """Wait until the turn's workflow has handled the signals sent so far, if it has a worker."""
    await turn._catch_up()
