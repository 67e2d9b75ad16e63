"""Committing a turn. It needs only what Redis holds, so anyone can close a turn that was terminated."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from steadycrew.core.base import Json, changed
from steadycrew.core.errors import EncryptionError, StateLostError
from steadycrew.core.eviction import EvictionStrategy, live_slots
from steadycrew.core.settings.sections import Limits
from steadycrew.core.wire.data import ErrorInfo, Event, Slot
from steadycrew.core.wire.facts import FINAL_SLOTS
from steadycrew.core.wire.plan import Plan
from steadycrew.core.wire.protocol import CommitRequest
from steadycrew.core.wire.stored import Exchange, SlotWrite, Ticket, is_fork_session
from steadycrew.store import Store
from steadycrew.store.batches import one_request
from steadycrew.store.sealing.replies import passing_over_damage
from steadycrew.store.session.attachments import LISTED, as_listed
from steadycrew.store.turn.events import Emission
from steadycrew.store.turn.head import Head, TurnData
from steadycrew.store.turn.journal import Contents, rolled_back
from steadycrew.turns.transcript import closing_note, is_withheld, last_shown, transcript
from steadycrew.turns.versions import newest_plan


def slot_values(slots: Sequence[Slot]) -> Json:
    """A slot that is private to an agent is shown as `agent:key`."""
    return {slot.name.removeprefix(":"): slot.value for slot in slots}


async def plan_of(store: Store, head: Head) -> Plan | None:
    try:
        return await store.crews.plan(head.ticket.crew, head.plan) if head.plan else None
    except StateLostError:
        return None


class Committed(NamedTuple):
    # The turn that is next in the session.
    following: str | None = None
    # The head as the commit left it. None if the turn is gone, or if there was nothing to do.
    head: Head | None = None
    contents: Contents | None = None
    has_yielded: bool = False


class _Work(NamedTuple):
    """What the turn's steps have written."""

    contents: Contents
    slots: list[SlotWrite]


async def commit(
    store: Store,
    request: CommitRequest,
    strategy_of: Callable[[Ticket], EvictionStrategy | None] = lambda _: None,
    export: Callable[[Ticket], Awaitable[None]] | None = None,
) -> Committed:
    """End the turn, unless it has ended.

    `export` runs once the session is saved. A turn whose writes Redis has lost ends in `StateLostError`.
    """
    following, is_repeat = None, False
    while True:
        interruptions = store.connection.interruptions
        head, work = await _begin(store.turn(request.turn), request)
        if head is None or (head.ended and not is_repeat):
            return Committed(following)
        if request.yields_to_cancel and head.is_being_cancelled and not is_repeat:
            return Committed(has_yielded=True)
        if head.rolled_back:
            error = ErrorInfo.of(rolled_back(request.turn))
            request = CommitRequest(turn=request.turn, status="failed", error=error, epoch=request.epoch)
        try:
            following = await _commit_session(store, head, request, strategy_of(head.ticket), work)
        except EncryptionError as damage:  # It must not hold its session until somebody restores the data.
            request = changed(request, status="failed", error=ErrorInfo.of(damage), output=None)
            following = await _leave_session(store, head, head.pin.position if head.pin else None)
        if export:
            await export(head.ticket)
        has_all_writes, head = await _end_turn(store, head, request)
        # The session and the turn are written separately. If Redis restarted in between, it may have lost
        # the first write and kept the second. Both are safe to repeat, so the commit then runs once more.
        if has_all_writes and (is_repeat or store.connection.interruptions == interruptions):
            return Committed(following, head, work.contents if work else None)
        is_repeat = True


async def _begin(turn: TurnData, request: CommitRequest) -> tuple[Head | None, _Work | None]:
    """The work is None if any of it is damaged."""
    try:
        with one_request():
            head, contents, slots = await asyncio.gather(
                turn.begin_commit(request), turn.journal.everything(), turn.journal.slots()
            )
    except EncryptionError:
        return await turn.begin_commit(request), None
    return head, _Work(contents, slots)


async def _commit_session(
    store: Store,
    head: Head,
    request: CommitRequest,
    strategy: EvictionStrategy | None,
    work: _Work | None = None,
) -> str | None:
    """Save the turn's messages and slots, and leave the session. Returns the turn that is next in it."""
    turn, session, plan = store.turn(request.turn), store.session(head.ticket), await plan_of(store, head)
    if head.pin is None or plan is None:  # It never got to run, or its plan is lost.
        return await _leave_session(store, head, None)
    contents, writes = work or (await turn.journal.everything(), await turn.journal.slots())
    kept = await _commit_user_slots(store, head, plan, strategy, writes)
    saved = await _for_session(store, head, plan, request, contents, kept) if plan.session.enabled else None
    exchange, slots, full_texts = saved or (None, [], {})
    position, ttl = head.pin.position, _session_ttl(head, plan)
    with one_request():
        _, following = await asyncio.gather(
            turn.events.publish(_last_events(request, contents)),
            session.commit(request.turn, position, exchange, slots, full_texts, ttl, head.epoch),
        )
    return following


async def _for_session(
    store: Store, head: Head, plan: Plan, request: CommitRequest, contents: Contents, kept: list[Slot]
) -> tuple[Exchange, list[Slot], dict[str, str]]:
    """The turn's exchange, the slots that stay with the session, and the session's new full texts."""
    turn, session = store.turn(request.turn), store.session(head.ticket)
    exchange, full_texts = await _as_exchange(turn, contents, request, plan)
    # With no user to outlast the session, long-term slots stay with it.
    tiers = ("session",) if head.ticket.long_term_owner.user_id else ("session", "long_term")
    slots = [slot for slot in kept if slot.tier in tiers]
    attached = [one for one in head.ticket.attachments if not one.expires_with_turn]
    if attached and not is_withheld(contents.records, plan.guards_input):
        # Not those of the pin, which has none if a worker of an earlier release opened the turn.
        earlier = [one for one in await session.attachments.listed() if one not in attached]
        full_texts[LISTED] = as_listed([*earlier, *attached])
    return exchange, slots, full_texts


async def _leave_session(store: Store, head: Head, position: int | None) -> str | None:
    """Save nothing there. With its `position`, the turn can be retried until the session moves on."""
    plan = None
    with suppress(StateLostError, EncryptionError):
        plan = await plan_of(store, head) or await newest_plan(store, head.ticket.crew)
    ttl = _session_ttl(head, plan) if plan else None
    return await store.session(head.ticket).commit(head.ticket.turn_id, position, ttl=ttl, epoch=head.epoch)


def _session_ttl(head: Head, plan: Plan) -> float | None:
    ttl, retention = plan.session.ttl_seconds, plan.limits.retention_seconds
    if not plan.session.enabled:
        return retention
    # A fork's is a copy of a customer's, which nobody would think to delete.
    return min(ttl or retention, retention) if is_fork_session(head.ticket.session_id) else ttl


def _last_events(request: CommitRequest, contents: Contents) -> list[Emission]:
    """The workflow's own last events, and the turn's answer if that wasn't streamed."""
    emissions = [Emission(carried.key, carried.event) for carried in request.carried_events]
    output = contents.records.get(request.output) if request.output else None
    if request.status == "completed" and output and output.text and not output.streamed:
        event = Event(type="text", agent=output.agent, step="output", text=output.text, visible=True)
        emissions.append(Emission("output", event))
    return emissions


async def _as_exchange(
    turn: TurnData, contents: Contents, request: CommitRequest, plan: Plan
) -> tuple[Exchange, dict[str, str]]:
    """The turn as its session keeps it, and the whole text of each message that is cut there, by its key."""
    completed = request.status == "completed"
    lines = transcript(
        contents.records,
        contents.marks,
        output=request.output if completed else None,
        ended=True,
        error=request.error,
        guards_input=plan.guards_input,
        map_replies=False,
    )
    messages = [message for _, message in lines]
    if not completed:
        shown = last_shown(await turn.events.everything())
        messages.append(closing_note(messages, request.status, request.error, shown))
    cut = {index: step for index, (step, _) in enumerate(lines) if step and contents.records[step].cut}
    texts = await turn.journal.full_texts(list(cut.values()))
    keys = {index: f"{request.turn}/{step}" for index, step in cut.items()}
    exchange = Exchange(turn_id=request.turn, status=request.status, messages=messages, cut=keys)
    return exchange, {f"{request.turn}/{step}": text for step, text in texts.items()}


async def _commit_user_slots(
    store: Store, head: Head, plan: Plan, strategy: EvictionStrategy | None, writes: list[SlotWrite]
) -> list[Slot]:
    """Save the long-term slots with their user. Returns all the slots that the turn ends with."""
    ticket, turn = head.ticket, store.turn(head.ticket.turn_id)
    if not writes:
        return []
    if any(write.stamp for write in writes):
        await turn.kept.pack_replaced_slots()
    kept = live_slots(writes, plan, strategy)
    await turn.keep_fact(FINAL_SLOTS, slot_values(kept))
    if user_id := ticket.long_term_owner.user_id:
        lasting = {slot.name: slot for slot in kept if slot.tier == "long_term"}
        inherited = {
            write.slot.name for write in writes if not write.stamp and write.slot.tier == "long_term"
        }
        await store.user(ticket.crew, ticket.tenant_id, user_id).merge_slots(
            written=[slot for name, slot in lasting.items() if name not in inherited],
            touched=[slot for name, slot in lasting.items() if name in inherited],
            removed=[
                write.slot for write in writes if write.slot.name not in lasting and _was_lasting(head, write)
            ],
        )
    return kept


def _was_lasting(head: Head, write: SlotWrite) -> bool:
    return head.pin is not None and write.slot.name in head.pin.lasting


async def _end_turn(store: Store, head: Head, request: CommitRequest) -> tuple[bool, Head | None]:
    """The last write of a commit: once the head says that the turn has ended, nothing is left to do.

    Returns whether Redis still had all of the turn's writes, and the head as it now is.
    """
    turn, plan = store.turn(request.turn), await plan_of(store, head)
    retention = (plan.limits if plan else Limits()).retention_seconds
    with passing_over_damage():
        withdrawn = [] if request.status == "completed" else await turn.approvals.undecided()
    if withdrawn and (now := await turn.find()) and now.epoch > head.epoch:
        return True, now  # These are the approvals of a retry that has begun meanwhile.
    await store.crews.end_turn(head.ticket, retention, [pending.approval.id for pending in withdrawn])
    return await turn.end(request, retention, head.epoch)
