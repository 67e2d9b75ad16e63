"""What a case runs with: its request, and the seed of a fork that has no original."""

from __future__ import annotations

import time
from collections.abc import Callable

from steadycrew.cases.attachments import files_in
from steadycrew.cases.format import Answer, Case, SlotValue
from steadycrew.cases.graph_states import unsealed_state
from steadycrew.cases.history import as_exchange, transcript_of
from steadycrew.cases.results import as_recorded
from steadycrew.core.attachments.stored import with_labels, without_labels
from steadycrew.core.base import as_text, changed, jsonable
from steadycrew.core.wire.data import Slot
from steadycrew.core.wire.forks import Past, RecordedDecision, RecordedWait, Recording
from steadycrew.core.wire.protocol import Request
from steadycrew.core.wire.stored import SlotWrite, Summary
from steadycrew.core.wire.waits import WaitEnd
from steadycrew.turns.forks.seeding import Seed


def request_of(case: Case) -> Request:
    files = files_in(case)
    own = files.own if files else []
    return Request(
        # A case that was recorded without its files has their labels already.
        message=with_labels(without_labels(jsonable(case.message), own), own),
        user_id=case.user,
        tenant_id=case.tenant,
        input=jsonable(case.input),
        context=jsonable(case.context),
        transcript=[message.wire() for message in transcript_of(case.transcript)],
    )


def seed_of(case: Case, count_tokens: Callable[[str], int]) -> Seed:
    now = time.time()

    def slot(given: SlotValue, at: float) -> Slot:
        fields = given.model_dump(include=set(SlotValue.model_fields))
        tokens = count_tokens(as_text(given.value))
        return Slot(**fields, tokens=tokens, created_at=at, updated_at=at, used_at=at)

    exchanges = [as_exchange(turn, position) for position, turn in enumerate(case.history)]
    graphs = {}
    for agent, sealed in case.graph_states.items():
        graphs[agent], turn_ids = unsealed_state(sealed, case.history)
        exchanges = [changed(one, turn_id=name) for one, name in zip(exchanges, turn_ids, strict=True)]
    past = Past(
        exchanges=exchanges,
        summary=Summary(**case.summary.model_dump()) if case.summary else None,
        slots=[slot(one, now - len(case.slots) + index) for index, one in enumerate(case.slots)],
        memories=case.memories,
        graphs=graphs,
    )
    calls = [
        changed(
            as_recorded(entry),
            slots=[SlotWrite(slot=slot(one, now), deleted=one.deleted) for one in entry.slots],
        )
        for entry in case.tools
    ]
    waits = [
        RecordedWait(
            key=one.key,
            end=WaitEnd(how="deliver" if one.key and not one.expired else "expire", value=one.value),
        )
        for one in case.waits
    ]
    recording = Recording(calls=calls, decisions=[*map(_decision, case.decisions)], waits=waits)
    return Seed(past, recording, files=files_in(case))


def _decision(answer: Answer) -> RecordedDecision:
    kind = answer.kind or ("tool" if answer.tool else "interrupt")
    return RecordedDecision(**{**answer.model_dump(exclude_none=True), "kind": kind})
