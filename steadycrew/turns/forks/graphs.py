"""The state that each run of a graph began with. The session keeps only the state that the last one left.

A state is mostly the session's messages, so it is compressed against those. How is stored data.
"""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

from steadycrew.core.packing import as_bytes, pack, unpack
from steadycrew.core.wire.step_ids import StepId
from steadycrew.store import Store
from steadycrew.store.turn.head import Head
from steadycrew.turns.model_requests import last_exchanges

Graphs = dict[str, dict[str, str]]

_TURNS_KNOWN = 200
# Checkpoints are in base 64, which hides what they share with other text. Whole groups decode without loss.
_ENCODED = re.compile(r"((?:[A-Za-z0-9+/]{4}){32,}+)")


async def keep_first_state(store: Store, head: Head, agent: str, frame: StepId, *, is_empty: bool) -> None:
    state = {} if is_empty else await store.session(head.ticket).graphs.get(agent)
    texts = _ENCODED.split(json.dumps(state))
    parts = [base64.b64decode(text) if index % 2 else text.encode() for index, text in enumerate(texts)]
    data = b"".join([json.dumps([*map(len, parts)]).encode(), b"\n", *parts])
    packed = await pack(data, await _known(store, head)) if state else ""
    await store.turn(head.ticket.turn_id).kept.keep_graph(agent, frame, packed)


async def _first_state(store: Store, head: Head, agent: str, frame: StepId) -> dict[str, str]:
    if not (packed := await store.turn(head.ticket.turn_id).kept.graph(agent, frame)):
        return {}
    lengths, _, data = unpack(packed, await _known(store, head)).partition(b"\n")
    parts = [data[start:stop] for start, stop in pairwise(accumulate(json.loads(lengths), initial=0))]
    text = b"".join(base64.b64encode(part) if index % 2 else part for index, part in enumerate(parts))
    return dict(json.loads(text))


async def _known(store: Store, head: Head) -> bytes:
    texts = [
        text
        for exchange in await last_exchanges(store, head, _TURNS_KNOWN, whole=True)
        for message in exchange.messages
        for text in _texts_in([message.content, *(call.args for call in message.tool_calls)])
    ]
    return as_bytes("\n".join(texts))


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)


async def states_at(store: Store, head: Head, cut: StepId, later_turns: list[str]) -> Graphs:
    """Each graph's state when the turn reached `cut`. Raises ValueError if the session has been replaced.

    That is the state that the graph's next run began with. If it hasn't run since, the session has it.
    """
    session, own = store.session(head.ticket), head.ticket.turn_id
    # This is read first, since a run keeps its first state before it changes it.
    current, found = await session.graphs.all(), Graphs()
    for turn_id in dict.fromkeys([own, *later_turns, *await session.queue()]):
        if turn_id != own and current.keys() <= found.keys():
            break
        turn = store.turn(turn_id)
        other = await turn.find()
        if other is None or (other.pin and not other.pin.keeps_past):
            return found  # Without a state, a graph is given the session's messages.
        for agent, frame in await turn.kept.graph_runs():
            if agent not in found and (turn_id != own or frame.sort_key >= cut.sort_key):
                found[agent] = await _first_state(store, other, agent, frame)
    return current | found
