"""Starting a fork: of a turn, or of a case of an eval."""

from __future__ import annotations

import contextlib
from typing import Any

from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError

from steadycrew.client.connections import Connections
from steadycrew.client.looking_back import find_step
from steadycrew.client.requests import build_request
from steadycrew.client.sending import conflict, for_history, start_workflow
from steadycrew.core.attachments.stored import with_labels
from steadycrew.core.base import changed, digest
from steadycrew.core.errors import TurnConflictError, UsageError
from steadycrew.core.graph_choice import starting_agent
from steadycrew.core.requests import check_id, check_request, input_record, ticket_for
from steadycrew.core.wire.plan import Plan
from steadycrew.core.wire.protocol import Request
from steadycrew.core.wire.records import InputRecord
from steadycrew.core.wire.step_ids import INPUT, NO_STEP, StepId
from steadycrew.core.wire.stored import Fork, Ticket, fork_session
from steadycrew.store.turn.head import Head
from steadycrew.turns import features
from steadycrew.turns.commit import plan_of
from steadycrew.turns.crew_info import info_from_plan
from steadycrew.turns.forks.attachments import files_of
from steadycrew.turns.forks.copying import copied_records, cut_for, why_unfit
from steadycrew.turns.forks.lineage import live_lineage
from steadycrew.turns.forks.past import cannot_rerun, read_past, slot_history
from steadycrew.turns.forks.recording import read_recording
from steadycrew.turns.forks.seeding import Seed, plant


async def fork(
    connections: Connections,
    head: Head,
    turn_id: str,
    *,
    at: str | int | None,
    model: str | None,
    message: Any,
    live: bool,
) -> None:
    store, ticket = connections.store, head.ticket
    check_id("model's name", model)
    await connections.crew_to_send_to(ticket.crew)
    lineage = await live_lineage(store, head) if live else []
    old = await plan_of(store, head)
    contents = await store.turn(ticket.turn_id).journal.everything()
    journal = contents.records
    step = None if at is None else await find_step(connections, head, journal, at)
    cut = cut_for(step, journal) if step else NO_STEP
    history = await slot_history(store, head)
    past, new = await read_past(store, head, history, cut), await _newest(connections, ticket.crew, old)

    copied = copied_records(journal, cut)
    if cut and old is None:
        raise cannot_rerun(head, "Redis has lost the version that it ran on. Fork it from its start.")
    if old and (lack := why_unfit(copied, old, new)):
        raise cannot_rerun(head, f"version {new.version} {lack}. Fork it from an earlier step, or its start.")
    if old and (
        message is not None or new.guardrails != old.guardrails or new.guards_input != old.guards_input
    ):
        copied.pop(StepId.first_visit(starting_agent(old, ticket.context)).entry_step, None)
    writes = [one for one in history if one.by and one.by.own_call in copied]
    recording = await read_recording(store, head, contents, history)
    kept = await store.turn(ticket.turn_id).kept.of_records(copied)
    files = await files_of(store, head)
    if files:
        await features.check_workers_know(store, ticket.crew, features.ATTACHMENTS, "fork again")
    seed = Seed(past, recording, copied, writes, kept, original=ticket, files=files)
    request = _request(ticket, journal[INPUT].of_type(InputRecord), message)
    settings = Fork(of=ticket.turn_id, at=step if cut else None, version=new.version, model=model, live=live)
    for ancestor in lineage:
        await store.turn(ancestor.ticket.turn_id).note_live_fork(turn_id)
    await start_fork(connections, ticket.crew, turn_id, request, settings, seed)


def _request(ticket: Ticket, first: InputRecord, message: Any) -> Request:
    request = build_request(
        (first.message.content if first.message else "") if message is None else message,
        session_id=None,
        user_id=ticket.user_id,
        tenant_id=ticket.tenant_id,
        input=first.data,
        context=ticket.context,
        max_steps=None,
    )
    if message is not None:  # It takes the place of the words, and the files stay.
        request = changed(request, message=with_labels(request.message, ticket.attachments))
    return changed(request, transcript=request.transcript or first.details.transcript)


async def _newest(connections: Connections, crew: str, old: Plan | None) -> Plan:
    """The newest version. A trial's counts if the original was a trial too, or nothing else is served."""
    workers = connections.store.workers(crew)
    await features.check_workers_know(connections.store, crew, features.FORKS, "fork again")
    live = await workers.live()
    if not live:
        raise TurnConflictError(
            f'A fork runs on the newest version that is served, and no worker serves "{crew}". Start one with'
            " `steadycrew worker CREW`, then fork again."
        )
    trials = {report.version for report in live if report.trial}
    version = await workers.newest()
    if trials and ((old and old.trial) or all(report.trial for report in live)):
        version = next(one for one, _ in await workers.versions() if one in trials)
    return await connections.store.crews.plan(crew, version or live[0].version)


async def start_fork(
    connections: Connections, crew: str, turn_id: str, request: Request, settings: Fork, seed: Seed
) -> None:
    """With the same `turn_id` again, this finishes a start that was cut off."""
    store = connections.store
    info = info_from_plan(await store.crews.plan(crew, settings.version))
    request = changed(request, session_id=fork_session(turn_id), crew_version=settings.version)
    check_request(turn_id, request, takes_input=info.takes_input)
    if turn_id == settings.of:
        raise UsageError("A fork needs a turn id of its own.")
    own = seed.files.own if seed.files else ()
    copies = [changed(one, turn_id=turn_id, expires_with_turn=False) for one in own]
    wanted = ticket_for(turn_id, crew, request, copies)
    fingerprint = digest(wanted.fingerprint, settings.model_dump(exclude={"version"}), length=32)
    turn = store.turn(turn_id)
    ticket = await turn.create(changed(wanted, fork=settings, fingerprint=fingerprint), input_record(request))
    if ticket.fingerprint != fingerprint:
        raise conflict(turn_id)
    if (await turn.head()).run is None:
        await store.session(ticket).join(turn_id, "queue")
        await store.index_turn(ticket)
        await plant(store, ticket, seed)
        with contextlib.suppress(WorkflowAlreadyStartedError):
            policy = WorkflowIDReusePolicy.REJECT_DUPLICATE
            await start_workflow(connections, ticket, for_history(request, info), policy)
