"""Finding one step of a turn, and what its model was sent."""

from __future__ import annotations

from steadycrew.client.connections import Connections
from steadycrew.core.errors import NotFoundError
from steadycrew.core.wire.records import ModelRecord
from steadycrew.core.wire.step_ids import StepId
from steadycrew.core.wire.views import ModelRequest
from steadycrew.store.turn.head import Head
from steadycrew.store.turn.kept import REQUEST
from steadycrew.turns.forks.lineage import original_of
from steadycrew.turns.model_requests import read_request
from steadycrew.turns.transcript import Records, trace

LAST = "last"
_MOST_LISTED = 20


async def find_step(connections: Connections, head: Head, journal: Records, named: str | int) -> StepId:
    """`named` is a step's id, its number from 1, or "last" for the last model call, which may have failed."""
    turn_id, name = head.ticket.turn_id, str(named).strip()
    steps = [StepId(step.id) for step in trace(journal)]
    sent = map(StepId, await connections.store.turn(turn_id).kept.names(REQUEST))
    failed = sorted((call for call in sent if call not in journal), key=lambda call: call.sort_key)
    models = [step for step in steps if isinstance(journal[step], ModelRecord)]
    if name == LAST and (calls := [*models, *failed] if head.status == "failed" else [*failed, *models]):
        return calls[-1]
    if name in (*steps, *failed):
        return StepId(name)
    if numbered := {str(number): step for number, step in enumerate(steps, 1)}.get(name):
        return numbered
    listed = f"Give a number from 1 to {len(steps)}" if steps else "It has recorded none"
    what = "model call" if name == LAST else f'step "{name:.200}"'
    raise NotFoundError(f'Turn "{turn_id}" has no {what}. {listed}: `steadycrew show {turn_id}` lists them.')


async def request(connections: Connections, head: Head, named: str | int) -> ModelRequest:
    store, ticket = connections.store, head.ticket
    journal = (await store.turn(ticket.turn_id).journal.everything()).records
    step = await find_step(connections, head, journal, named)
    record = journal.get(step)
    if record and not isinstance(record, ModelRecord):
        numbers = [str(one.index + 1) for one in trace(journal) if one.kind == "model"][-_MOST_LISTED:]
        hint = f"Model calls are steps {', '.join(numbers)}." if numbers else "The turn made no model call."
        raise NotFoundError(f"Step {named} is a {record.kind} step, so it sent no request. {hint}")
    if record and record.origin == "copied":
        if original := await original_of(store, head):
            return await request(connections, original, step)
        raise NotFoundError(f"Step {named} was copied from a turn that has expired, and its request with it.")
    if found := await read_request(store, head, step):
        return found
    raise NotFoundError(
        f"Step {named} ran on an earlier steadycrew, which kept no requests. Fork the turn to see what is"
        " sent now."
    )
