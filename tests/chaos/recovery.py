"""How long turns stood still after a fault."""

from collections import defaultdict
from itertools import pairwise

from tests.chaos.script import turn_of

# A dead worker can still be sent a turn's next task for a moment, so a later stall may be its doing too.
_REACH_SECONDS = 2.0


def delay_after(run, moment):
    """Seconds from `moment` until the last turn or call that stood still then had gone on, or None."""
    ends = [
        later
        for times in _signs_of_life(run)
        for earlier, later in pairwise(sorted(times))
        if earlier < moment + _REACH_SECONDS and later > moment
    ]
    return max(ends) - moment if ends else None


def _signs_of_life(run):
    """The times at which each turn moved. Each call is followed too, as its siblings would hide a stall."""
    turns, calls = defaultdict(list), defaultdict(list)
    moves = [(attempt.call, attempt.at) for attempts in run.attempts.values() for attempt in attempts]
    for answer in run.answers:
        # Waiting for a slow approver is no stall, so each second of it counts as a move.
        sent = [vote.at for vote in run.votes[answer.call] if vote.approval == answer.approval] or [answer.at]
        waited = [answer.asked_at + second for second in range(int(sent[0] - answer.asked_at) + 1)]
        moves += [(answer.call, at) for at in (*waited, *sent)]
    for name in run.wait_events:
        # The bank delivers as soon as it hears of the wait, so that shows when the wait began.
        if run.script.calls[name].delivery == "during":
            moves += [(name, delivery.at) for delivery in run.deliveries_for(name)[:1]]
    for call, at in moves:
        if not run.script.turns[turn_of(call)].poison:
            turns[turn_of(call)].append(at)
            calls[call].append(at)
    for turns_of_session in run.script.sessions.values():
        free_from = 0.0
        for turn in turns_of_session:
            if (seen := run.completed.get(turn.id)) and seen.result.ended_at:
                ended = seen.result.ended_at.timestamp()
                turns[turn.id] += [max(seen.result.started_at.timestamp(), free_from), ended]
                free_from = ended
    return [*turns.values(), *calls.values()]
