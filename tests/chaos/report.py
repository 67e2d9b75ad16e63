"""The verdict on a run, and its figures."""

import statistics
from collections import Counter
from dataclasses import dataclass

from tests.chaos import recovery
from tests.chaos.evidence import Evidence, error_type
from tests.chaos.faults import Fault
from tests.chaos.script import turn_of

RECOVERY_TARGET_SECONDS = 10
_PROBLEMS_SHOWN = 10


@dataclass
class Report:
    run: Evidence
    faults: list[Fault]
    problems: dict[str, list[str]]
    seconds: float

    @property
    def struck(self):
        return [fault for fault in self.faults if fault.mended_at]

    @property
    def recoveries(self):
        """For each death of a worker alone, the seconds until the last of the turns had gone on."""
        deaths = [fault.struck_at for fault in self.struck if fault.kind == "kill-worker"]
        return list(filter(None, (recovery.delay_after(self.run, death) for death in deaths)))

    @property
    def passed(self):
        return not any(self.problems.values()) and max(self.recoveries, default=0) <= RECOVERY_TARGET_SECONDS

    def __str__(self):
        lines = self._figures()
        for name, found in self.problems.items():
            lines += [f"{name}: {len(found)}", *(f"    {line}" for line in found[:_PROBLEMS_SHOWN])]
        return "\n".join([*lines, *self._delays(), "PASSED" if self.passed else "FAILED"])

    def _figures(self):
        run = self.run
        made = [attempts for attempts in run.attempts.values() if attempts]
        errors = [seen.result for seen in run.seen.values() if isinstance(seen.result, Exception)]
        unknown = [answer for answer in run.answers if answer.kind == "unknown_outcome"]
        return [
            f"{len(run.completed)} of {len(run.script.turns)} turns completed in {self.seconds:.0f} s",
            f"turns that failed: {_tally(map(error_type, errors))}",
            f"turns that met a rollback: {len(run.rolled_back)}",
            f"faults: {_tally(fault.kind for fault in self.struck)}",
            f"worker deaths: {sum(lapse.kind == 'dead' for lapse in run.ledger.lapses)}",
            f"calls: {_tally(attempts[0].kind for attempts in made)}",
            f"tools: {_tally(attempts[0].tool for attempts in made if attempts[0].tool)}",
            f"made again: {_tally(again.kind for attempts in made for again in attempts[1:])}",
            f"approvals: {_tally(one.choice for one in run.answers if one.kind == 'tool')}",
            f"questions: {_tally(one.choice for one in run.answers if one.kind == 'question')}",
            f"waits: {_tally(run.script.calls[name].delivery or 'sleep' for name in run.wait_events)}",
            f"deliveries: {_tally(map(self._sort_of, run.ledger.deliveries))}",
            f"valid votes: {_tally(vote.action for vote in run.ledger.votes if not vote.trick)}",
            f"invalid votes: {_tally(vote.trick for vote in run.ledger.votes if vote.trick)}",
            "unknown outcomes: "
            + _tally("withdrawn" if one.approval in run.withdrawn else one.choice for one in unknown),
        ]

    def _sort_of(self, delivery):
        if delivery.tenant != self.run.script.turns[turn_of(delivery.call)].tenant:
            return "for another tenant"
        return "refused" if delivery.refusal else "repeated" if delivery.repeated else "first"

    def _delays(self):
        if times := self.recoveries:
            yield (
                f"from a worker's death until all turns had gone on: median {statistics.median(times):.1f} s,"
                f" longest {max(times):.1f} s, of {len(times)} deaths (target: {RECOVERY_TARGET_SECONDS} s)"
            )
        for fault in self.struck:
            # Nothing can go on without a server, but the other workers should not wait for a bad one.
            if fault.kind in ("kill-server", "rollback"):
                moment, since = fault.mended_at, "its end"
            elif fault.kind in ("freeze", "freeze-in-call", "partition", "black-hole"):
                moment, since = fault.struck_at, "its start"
            else:
                continue
            if delay := recovery.delay_after(self.run, moment):
                yield f"{fault}: all went on within {delay:.1f} s of {since}"


def _tally(names):
    return ", ".join(f"{count} {name}" for name, count in sorted(Counter(names).items())) or "none"
