"""A graph's state from earlier turns, as a case's `graph_states`, and back.

A graph with no state is given the text of the session's messages. A case keeps a state only if it has more.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence

from steadycrew.cases.format import EarlierTurn
from steadycrew.cases.history import as_exchange
from steadycrew.cases.sealing import StoredMessage, peek, seal, unseal
from steadycrew.core.base import Json
from steadycrew.core.settings.sections import SessionSettings
from steadycrew.core.wire.forks import Past

_ROLES = {"HumanMessage": "user", "AIMessage": "assistant"}
_EDITED = (
    "`history` has been edited, and this state still holds the conversation that was recorded. Remove it to"
    " have the graph begin with the text of `history` alone, or undo the edit."
)


def sealed_states(
    past: Past, history: list[Json], agents: Collection[str], session: SessionSettings
) -> dict[str, str]:
    turns = [EarlierTurn.model_validate(one) for one in history]
    turn_ids = [one.turn_id for one in past.exchanges]
    return {
        agent: seal([state, turn_ids], _conversation(turns))
        for agent, state in past.graphs.items()
        if state and agent in agents and not _follows_from_history(state, past, agent, session)
    }


def unsealed_state(text: str, history: Sequence[EarlierTurn]) -> tuple[dict[str, str], list[str]]:
    """The checkpoints, and the ids by which they know the turns of `history`."""
    state, turn_ids = unseal(text, _conversation(history), _EDITED)
    return state, turn_ids


def _conversation(history: Sequence[EarlierTurn]) -> list[Json]:
    return [as_exchange(turn, position).wire() for position, turn in enumerate(history)]


def _follows_from_history(state: dict[str, str], past: Past, agent: str, session: SessionSettings) -> bool:
    said = [
        (one.role, one.content)
        for exchange in past.exchanges
        for one in exchange.messages
        if one.final or one.agent in (None, agent)
    ]
    # A character is taken for a token, which errs on the side of keeping the state.
    fits = len(past.exchanges) <= session.max_turns and len(str(said)) <= session.max_tokens
    if past.summary or not fits or len(state) != 1:
        return False
    checkpoint = peek(json.loads(next(iter(state.values())))["checkpoint"])
    values = checkpoint["channel_values"] if isinstance(checkpoint, dict) else {}
    values = {key: value for key, value in values.items() if not (key.startswith("__") and value == [])}
    chat = values.get("messages")
    if values.keys() != {"messages"} or not isinstance(chat, list):
        return False
    if not all(isinstance(one, StoredMessage) for one in chat):
        return False
    return said == [(_ROLES.get(one.kind), one.fields.get("content")) for one in chat]
