"""All that the checks look at, and the allowances that each fault earns."""

from collections import defaultdict

from tests.chaos.script import turn_of

# An attempt takes under a second from its start to its record. This leaves room for a loaded machine.
_UNRECORDED_SECONDS = 5
# How long after it is back a worker may still be finishing what it had begun before.
_CATCH_UP_SECONDS = 3
# The time between a look at the policy and the first line of the tool, on a loaded machine.
_POLICY_SECONDS = 2


class Evidence:
    """The `ledger` and `script` come from outside the product. `seen` and `records` are what it says."""

    def __init__(self, script, ledger, seen, records):
        self.script = script
        self.ledger = ledger
        self.seen = seen
        self.records = records
        self.attempts = ledger.by_call()
        self.answers = ledger.answers
        self.completed = {name: one for name, one in seen.items() if is_completed(one.result)}
        # The turns that were under way at some moment of a stretch that Redis lost.
        self.rolled_back = {
            name
            for name, one in seen.items()
            if any(one.sent_at <= lost.ended and one.ended_at >= lost.began for lost in ledger.rollbacks)
        }
        # The turns whose every record must be whole.
        self.intact = {name: one for name, one in self.completed.items() if name not in self.rolled_back}
        self.withdrawn = {
            event.approval.id
            for one in seen.values()
            for event in one.events
            if event.type == "approval_resolved" and event.decision == "withdraw"
        }
        # For each call, the decisions that took effect. Around a rollback, a refused one may have too.
        self.decisions = defaultdict(list)
        for answer in self.answers:
            refused = answer.refusal and turn_of(answer.call) not in self.rolled_back
            if not refused and answer.approval not in self.withdrawn:
                self.decisions[answer.call].append(answer)
        self.votes = defaultdict(list)
        for vote in ledger.votes:
            self.votes[vote.call].append(vote)
        # For each call that returned a `Wait`, the events of that wait. Its note begins with the call's id.
        self.wait_events = defaultdict(list)
        for one in seen.values():
            for event in one.events:
                if event.type in ("wait", "wait_ended"):
                    self.wait_events[event.wait.note.partition(" ")[0]].append(event)

    def deliveries_for(self, call):
        """Those for the call's own tenant, in order."""
        tenant = self.script.turns[turn_of(call)].tenant
        return [one for one in self.ledger.deliveries if (one.call, one.tenant) == (call, tenant)]

    def lapses_around(self, attempt):
        """What may have kept the attempt from being recorded, or made it late.

        Losing Temporal alone is no such thing: the worker keeps its lease, which is in Redis.
        """
        return [
            lapse
            for lapse in self.ledger.lapses
            if lapse.worker == attempt.worker
            and lapse.kind != "without temporal"
            and lapse.began - _UNRECORDED_SECONDS <= attempt.at <= lapse.ended + _CATCH_UP_SECONDS
        ]

    def was_cut_off(self, attempt, before):
        """Whether its worker died, froze or lost Redis during the attempt, and before that time."""
        return any(lapse.began <= before for lapse in self.lapses_around(attempt))

    def was_away_at(self, attempt, moment):
        """Whether its worker was frozen or without Redis both around the attempt and at that moment."""
        return any(
            lapse.kind != "dead" and lapse.began <= moment <= lapse.ended + _CATCH_UP_SECONDS
            for lapse in self.lapses_around(attempt)
        )

    def version_surely_live(self, moment):
        """The newest version whose bans and gates a call that ran at that moment must have met."""
        live = [one.version for one in self.ledger.deploys if one.live + _POLICY_SECONDS < moment]
        return max(live, default=1)

    def version_maybe_live(self, moment):
        return max((one.version for one in self.ledger.deploys if one.launched < moment), default=1)


def is_completed(outcome):
    return getattr(outcome, "status", "") == "completed"


def error_type(outcome):
    """By name, since a client and a worker from different commits may not know the same types."""
    error = getattr(getattr(outcome, "turn", None), "error", None)
    return error.type if error else type(outcome).__name__


def calls_and_results(messages):
    """Each tool call among the messages, with the text of its result."""
    results = {message.tool_call_id: message.text for message in messages if message.role == "tool"}
    return [(call, results.get(call.id, "")) for message in messages for call in message.tool_calls]
