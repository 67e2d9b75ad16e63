"""The first and last steps of a turn: `open_turn`, `commit_turn` and `export_session`."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

import structlog
from temporalio import activity

from steadycrew.activities.metrics import count
from steadycrew.activities.postponing import RetryLater, backoff_seconds
from steadycrew.activities.runtime import Runtime
from steadycrew.activities.sessions.own_store import OwnStore, StoreFailed
from steadycrew.activities.sessions.summaries import overdue
from steadycrew.core import limits
from steadycrew.core.base import as_text, changed, cut
from steadycrew.core.display import preview
from steadycrew.core.errors import EncryptionError, ServerError, TurnConflictError
from steadycrew.core.graph_choice import starting_agent
from steadycrew.core.requests import check_request, input_record, ticket_for
from steadycrew.core.wire.data import Memory, Slot
from steadycrew.core.wire.plan import Plan
from steadycrew.core.wire.protocol import CommitRequest, CommitResult, OpenRequest, OpenResult
from steadycrew.core.wire.stored import Exchange, Pin, SlotWrite, Ticket
from steadycrew.store import Store
from steadycrew.store.batches import one_request
from steadycrew.store.session.sessions import SessionMeta
from steadycrew.store.turn.journal import lost
from steadycrew.turns.commit import commit, plan_of
from steadycrew.turns.notifications import notifying_plan, of_ending
from steadycrew.turns.reading import read_turn

log = structlog.get_logger("steadycrew")
_MEMORY_CHARS = 1000


async def open_turn(runtime: Runtime, opening: OpenRequest) -> OpenResult:
    """Pin the turn to a plan and queue it for its session. The workflow repeats this while it is queued."""
    store, request, crew = runtime.store, opening.request, runtime.crew(opening.crew)
    turn = store.turn(opening.turn)
    if request.resume:
        await turn.reopen(request.retries)
    elif not request.stored:
        await _register(runtime, opening)
    # A trial `run` shares its task queue with the crew's real workers. A turn that names no version must
    # get theirs, even if the trial's worker opens it.
    served = await store.crews.find(crew.name) if crew.plan.trial else None
    version = request.crew_version or (served or crew).version
    head = await turn.claim(opening.run_id, version, runtime.namespaces.name)
    if head.run != opening.run_id:
        raise TurnConflictError(f'Turn "{turn.id}" has already ended. Use a new turn id.')
    ticket, plan = head.ticket, await store.crews.plan(head.ticket.crew, head.plan or "")
    outline = changed(plan.outline, entry=starting_agent(plan, ticket.context))
    if head.status == "queued":
        if request.resume:
            await store.crews.add_turn(ticket, reopened=True)
        # Most turns were queued by their sender, and hold their session by now.
        # In a cluster the user's node could answer before the last turn's commit, and the session's after it.
        is_plain = not (head.epoch or crew.plugins.store or (store.connection.is_cluster and ticket.user_id))
        past = await _read_past(store, ticket, plan) if is_plain else None
        if past is None or past.holder != turn.id:
            how, past = "resume" if head.pin else plan.session.on_busy, None
            if behind := await runtime.session_queue.join(ticket, how, epoch=head.epoch):
                return OpenResult(behind=behind)
        pin, inherited = (head.pin, []) if head.pin else await _inherit(runtime, ticket, plan, past)
        await turn.admit(pin, inherited)
    else:
        pin = head.pin or Pin()
    await store.lists(ticket.crew).turns.note_changed(turn.id)
    due: list[Exchange] = []
    if plan.session.memory == "summary" and pin.position:
        _, due, _ = await overdue(
            store.session(ticket), plan.session, pin.position, crew.plugins.counter.count
        )
    snapshot = await turn.snapshot() if request.resume else None
    return OpenResult(outline=outline, crew_version=plan.version, summarize=bool(due), snapshot=snapshot)


async def _register(runtime: Runtime, opening: OpenRequest) -> None:
    """Do for a turn that was started without our client what the client would have done."""
    check_request(opening.turn, opening.request, takes_input=runtime.crew(opening.crew).plan.is_verified_task)
    ticket = ticket_for(opening.turn, opening.crew, opening.request)
    standing = await runtime.store.turn(opening.turn).create(ticket, input_record(opening.request))
    if standing.fingerprint != ticket.fingerprint:
        raise TurnConflictError(f'The turn id "{opening.turn}" is taken by another request. Use a new one.')
    await runtime.store.index_turn(standing)


class _Past(NamedTuple):
    """What a turn can inherit. It is final once that turn is the `holder` of its session."""

    holder: str | None
    meta: SessionMeta | None
    slots: Sequence[Slot]
    memories: Sequence[Memory]
    # The user's slots.
    lasting: Sequence[Slot]


async def _read_past(store: Store, ticket: Ticket, plan: Plan) -> _Past:
    session, owner = store.session(ticket), ticket.long_term_owner

    async def lasting() -> list[Slot]:
        return await store.user(owner.crew, owner.tenant_id, owner.user_id).slots() if owner.user_id else []

    memories = store.memories(owner).top(plan.session.inject_memories)
    with one_request():
        return _Past(
            *await asyncio.gather(session.holder(), session.meta(), session.slots(), memories, lasting())
        )


async def _inherit(
    runtime: Runtime, ticket: Ticket, plan: Plan, past: _Past | None
) -> tuple[Pin, list[SlotWrite]]:
    """What the turn starts with: its place in the session, the user's memories, and the slots."""
    store, session = runtime.store, runtime.store.session(ticket)
    turn = store.turn(ticket.turn_id)
    try:
        await OwnStore(store, runtime.crew(ticket.crew)).fill(ticket)
    except StoreFailed as failure:
        if activity.info().attempt < plan.retry.max_attempts:
            raise RetryLater(str(failure), backoff_seconds(plan.retry, activity.info().attempt)) from None
        raise ServerError(f"{failure}. Once it is back, retry the turn.") from None
    _, meta, slots, memories, lasting = past or await _read_past(store, ticket, plan)
    if meta is None:
        raise lost(ticket.turn_id, "the session")
    if meta.summary:
        await turn.kept.keep_summary(meta.summary)
    position = meta.length if plan.session.enabled else 0
    files = await session.attachments.listed() if meta.has_attachments and plan.session.enabled else []
    pin = Pin(position=position, keeps_past=True, attachments=files)
    if ticket.fork:  # It was given its slots, and the memories that the original saw.
        return changed(pin, memories=await turn.kept.memories()), []
    # Where both have a slot of one name, the newer stands.
    newest = {slot.name: slot for slot in sorted([*lasting, *slots], key=lambda slot: slot.updated_at)}
    pin = changed(
        pin,
        memories="\n".join(
            f"- {memory.key}: {cut(as_text(memory.value), _MEMORY_CHARS)}" for memory in memories
        ),
        lasting=[slot.name for slot in lasting],
    )
    return pin, [SlotWrite(slot=slot) for slot in newest.values()]


async def commit_turn(runtime: Runtime, request: CommitRequest) -> CommitResult:
    """Save the turn in its session, wake the next turn there, and return the workflow's result."""
    store, unexported = runtime.store, False

    async def export(ticket: Ticket) -> None:
        nonlocal unexported
        try:
            await OwnStore(store, runtime.crew(ticket.crew)).export(ticket)
        except StoreFailed as failure:
            log.warning("the session is not yet in your store", request_id=request.turn, error=str(failure))
            unexported = True

    done = await commit(store, request, lambda ticket: runtime.crew(ticket.crew).plugins.eviction, export)
    if done.has_yielded:
        return CommitResult(has_yielded=True)
    await runtime.workflows.wake(done.following)
    committed = done.head or await store.turn(request.turn).find()
    if committed is None:
        if request.status == "completed":
            raise lost(request.turn, "its state")
        return CommitResult()
    crew = runtime.crew(committed.ticket.crew)
    if committed.ended and not done.head:  # An earlier attempt ended it, and its export may have failed.
        await export(committed.ticket)
    plan = notifying_plan(committed.ticket, await plan_of(store, committed), runtime.newest.get(crew.name))
    if committed.ended and not await runtime.notifier.announce(plan, of_ending(committed)):
        raise RetryLater("Temporal didn't take a notification", 1)
    if committed.error and committed.error.type == EncryptionError.__name__:
        raise committed.error.exception()  # The workflow must fail too, or the turn couldn't be retried.
    turn = await read_turn(store, committed, full=False, contents=done.contents)
    if done.head:
        count("turns", crew=crew.name, status=turn.status)
        error = turn.error and turn.error.type
        log.info("turn ended", crew=crew.name, request_id=request.turn, status=turn.status, error=error)
    data = turn.data if len(as_text(turn.data)) <= limits.INLINE_BYTES else None
    return CommitResult(
        turn=turn.model_copy(update={"output": preview(turn.output), "data": data}), unexported=unexported
    )


async def export_session(runtime: Runtime, turn_id: str) -> None:
    """Runs only after a commit that the user's store missed, and until the store has it."""
    if head := await runtime.store.turn(turn_id).find():
        crew = runtime.crew(head.ticket.crew)
        try:
            await OwnStore(runtime.store, crew).export(head.ticket)
        except StoreFailed as failure:
            raise RetryLater(
                str(failure), backoff_seconds(crew.plan.retry, activity.info().attempt)
            ) from None
