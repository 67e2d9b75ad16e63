"""Keeping what each model call was sent, without storing any text a second time.

A request is a list of *pieces* of JSON: its settings, its tools, and then each message. An agent's requests
mostly repeat the one before, so each frame numbers its pieces as they first appear, and a request stores only
its new ones. Even those are mostly in the plan, the journal or the session already. So they are compressed
against those texts, and reading them back needs the same texts. How `_known` joins them is therefore stored
data.
"""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

from steadycrew.core.base import changed, once_each
from steadycrew.core.errors import NotFoundError, StateLostError
from steadycrew.core.packing import as_bytes, pack, unpack
from steadycrew.core.wire.data import Message
from steadycrew.core.wire.plan import Node, agent_of
from steadycrew.core.wire.records import Record
from steadycrew.core.wire.step_ids import StepId
from steadycrew.core.wire.stored import Exchange, KeptRequest
from steadycrew.core.wire.views import ModelRequest
from steadycrew.store import Store
from steadycrew.store.turn.head import Head
from steadycrew.store.turn.journal import Journal
from steadycrew.store.turn.kept import PIECES, REQUEST

_DIGEST_CHARS = 12
# For less new text than this, looking for it elsewhere costs more than it saves.
_WORTH_A_READ = 400
_FROM_USER = '{"role":"user"'
_COMMON_WORDS = (
    '{"role":"system","content":"{"role":"user","content":"{"role":"assistant","content":"","tool_calls":'
    '[{"id":"call_","name":"","args":{}}]}\n{"role":"tool","content":"","tool_call_id":"call_'
)
_as_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class Piece(NamedTuple):
    text: str
    digest: str

    @classmethod
    def of(cls, value: Any) -> Piece:
        text = _as_json(value)
        summed = hashlib.sha256(text.encode(errors="surrogatepass")).digest()
        return cls(text, base64.b64encode(summed[: _DIGEST_CHARS * 3 // 4]).decode())


@dataclass(frozen=True)
class Sources:
    """Where a request's new text may be stored already."""

    node: str
    records: Sequence[StepId]
    # How many of the session's turns it may quote.
    turns: int
    # Whether its frame may have made requests before.
    has_earlier: bool
    # The session's last exchanges, as far back as the step has read them already.
    exchanges: Sequence[Exchange] = ()


@dataclass(frozen=True)
class Packed:
    """Fields of the turn's `Kept`. Later requests can refer to this one once `appended` is written too."""

    fields: dict[str, str]
    appended: dict[str, str]


async def pack_request(
    store: Store, head: Head, journal: Journal, call: StepId, pieces: list[Piece], sources: Sources
) -> Packed:
    frame = call.visit.body
    table = _parse_table(await journal.kept(PIECES + frame) if sources.has_earlier else None)
    numbers = {digest: number for number, (digest, _, _) in enumerate(table)}
    digests = [piece.digest for piece in pieces]
    new = {piece.digest: piece.text for piece in pieces if piece.digest not in numbers}
    numbers |= {digest: len(table) + index for index, digest in enumerate(new)}
    order = [numbers[digest] for digest in digests]
    # Differences between neighbours are nearly all 1, and so compress to nothing.
    steps = [number - before for before, number in zip([0, *order], order, strict=False)]
    text = "\n".join([_as_json([len(table), *steps]), *new.values()])

    kept, known = KeptRequest(node=sources.node), _known(None, [], [])
    if len(text) > _WORTH_A_READ:
        node = await _node(store, head, sources.node)
        # Earlier turns lie between the user's first message and the last.
        asked = [index for index, piece in enumerate(pieces) if piece.text.startswith(_FROM_USER)]
        has_history = bool(asked) and not new.keys().isdisjoint(digests[asked[0] : asked[-1]])
        records = await journal.find(sources.records, shared=True)
        exchanges = await _quoted(store, head, sources, whole=_is_graph(node)) if has_history else []
        kept = changed(kept, uses_plan=True, records=list(records), turns=len(exchanges))
        known = _known(node, list(records.values()), exchanges)
    kept = changed(kept, packed=await pack(as_bytes(text), known))
    line = f"{''.join(new)} {call.removeprefix(frame)}\n"
    return Packed({REQUEST + call: kept.dumps()}, {PIECES + frame: line})


async def _quoted(store: Store, head: Head, sources: Sources, *, whole: bool) -> Sequence[Exchange]:
    if whole or not sources.exchanges:
        return await last_exchanges(store, head, sources.turns, whole=whole)
    return sources.exchanges[-sources.turns :] if sources.turns else []


async def read_request(store: Store, head: Head, call: StepId) -> ModelRequest | None:
    turn, frame = store.turn(head.ticket.turn_id), call.visit.body
    if not (own := (await turn.kept.requests([call])).get(call)):
        return None
    first, *new = await _unpacked(store, head, own)
    known, *steps = json.loads(first)
    order = list(accumulate(steps))
    table = _parse_table(await turn.kept.get(PIECES + frame))[:known]
    holders = list({frame.child(table[number][1]) for number in order if number < known})
    held = {
        name: await _unpacked(store, head, one) for name, one in (await turn.kept.requests(holders)).items()
    }

    def piece(number: int) -> Any:
        if number >= known:
            return json.loads(new[number - known])
        _, holder, index = table[number]
        return json.loads(held[frame.child(holder)][1 + index])

    settings, tools, *messages = map(piece, order)
    agent = agent_of(own.node)
    return ModelRequest(turn_id=turn.id, step=call, agent=agent, **settings, tools=tools, messages=messages)


async def _unpacked(store: Store, head: Head, kept: KeptRequest) -> list[str]:
    records = await store.turn(head.ticket.turn_id).journal.read(kept.records, shared=True)
    node = await _node(store, head, kept.node) if kept.uses_plan else None
    try:
        exchanges = await last_exchanges(store, head, kept.turns, whole=_is_graph(node))
        known = _known(node, [records[one] for one in kept.records], exchanges)
        return unpack(kept.packed, known).decode().split("\n")
    except (StateLostError, ValueError):
        raise NotFoundError(
            f'The request quotes earlier turns of session "{head.ticket.session_id}", and has expired with'
            " them. To keep requests for as long as their turns, raise session.ttl_seconds to"
            " limits.retention_seconds."
        ) from None


async def last_exchanges(store: Store, head: Head, count: int, *, whole: bool) -> list[Exchange]:
    """Those before the turn. A graph's state has the `whole` of each result, and an `llm` agent the start."""
    session, position = store.session(head.ticket), head.pin.position if head.pin else 0
    exchanges = await session.exchanges(max(0, position - count), position)
    return [await session.with_full_texts(one) for one in exchanges] if whole else exchanges


async def _node(store: Store, head: Head, key: str) -> Node | None:
    return (await store.crews.plan(head.ticket.crew, head.plan or "")).nodes.get(key)


def _is_graph(node: Node | None) -> bool:
    return node is not None and node.kind == "graph"


def _parse_table(text: str | None) -> list[tuple[str, str, int]]:
    """For each of a frame's pieces: its digest, the call that holds it, and its place among that call's."""
    return [
        (digests[start : start + _DIGEST_CHARS], call, start // _DIGEST_CHARS)
        for digests, call in (line.split(" ", 1) for line in (text or "").splitlines())
        for start in range(0, len(digests), _DIGEST_CHARS)
    ]


def _known(node: Node | None, records: Sequence[Record], exchanges: Sequence[Exchange]) -> bytes:
    """One JSON list of all their texts, which is put together from parts."""
    texts: list[Any] = []
    if node:
        texts += [node.prompt, *([module.description, module.text] for module in node.knowledge.values())]
        texts += [[tool.name, tool.description, tool.parameters] for tool in node.tools]
    for record in records:
        texts.append(_said(record.message) if record.message else None)
        texts.append(json.dumps(record.data, ensure_ascii=False))
    parts = filter(None, [*map(_said_in, exchanges), _as_json(texts)[1:-1]])
    return as_bytes(f"[{','.join(parts)}]{_COMMON_WORDS}")


@once_each
def _said_in(exchange: Exchange) -> str:
    return _as_json([*map(_said, exchange.messages)])[1:-1]


def _said(message: Message) -> list[Any]:
    return [
        message.content,
        message.native,
        *([call.id, call.name, call.args] for call in message.tool_calls),
    ]
