"""Naming the calls that a node makes, so that a node which runs again finds their records."""

from __future__ import annotations

import asyncio
import json
import re
from collections import Counter
from operator import ne
from typing import Any

from steadycrew.activities.context import StepContext
from steadycrew.activities.langgraph.recording.tasks import Task
from steadycrew.activities.postponing import WaitForTimer
from steadycrew.core.base import UUID_PATTERN, digest
from steadycrew.core.errors import AgentError
from steadycrew.core.wire import facts
from steadycrew.core.wire.facts import Drift, Fingerprint
from steadycrew.core.wire.step_ids import NO_STEP, StepId
from steadycrew.core.wire.steps import Step
from steadycrew.store.turn.journal import call_fields, fact_field
from steadycrew.store.turn.kept import PIECES
from steadycrew.store.turn.new_facts import remember_if_new
from steadycrew.store.turn.read_ahead import Field, Wanted

# What may be a timestamp or a random id. Each is looked for in what the ones before it have left.
_VOLATILE = (
    re.compile(r"(\d{1,4}[/-]\d\d?[/-]\d{1,4}[T ])?\d\d?:\d\d[\d:.]*"),  # A time, with any date before it.
    UUID_PATTERN,
    re.compile(r"(?<![\w-])(?=[\w-]*[A-Z])[\w-]{20,}"),  # A token, such as a ULID or base 64.
    re.compile(r"[0-9a-f][0-9a-f-]{5,}(\.\d+)?", re.IGNORECASE),  # Digits or hex, as in a Unix time.
)
_CLOCK_TICK_SECONDS = 1.1
_SIBLINGS_SECONDS = 1.0

# A task's path, which try of its node this is, and the subject of the calls.
_Series = tuple[str, int, str]


class CallNames:
    """Gives each call that a step's code makes the id of its record.

    The id is a digest of where the call is made, its subject (a tool, or the model), its arguments, and how
    often the same call has been made there already. So a node that runs again gets the same ids.

    But arguments may hold the time or a random id, and then differ on every run. A call whose id is new
    therefore takes the id of the call that was made at the same position last time, unless:

    - that one ran beside others, so that its position was down to chance;
    - that one has already been matched on this run; or
    - the policy has a rule on the tool, and more than times and random ids have changed.

    A call that has returned a `Wait` has had its effect, and is sure to see its node run again. So until it
    has been matched, the node makes no new call of that tool.
    """

    def __init__(self, context: StepContext[Step], frame: StepId) -> None:
        self._context = context
        self._frame = frame
        self._repeats: Counter[tuple[_Series, str]] = Counter()
        self._positions: Counter[_Series] = Counter()
        self._being_named: Counter[_Series] = Counter()
        self._matched: set[tuple[int, StepId]] = set()

    async def name(
        self, task: Task, subject: str, arguments: Any, *, exact: bool, governed: bool = False
    ) -> StepId:
        """With `exact`, the arguments are known to be the same on every run."""
        series, content = (task.path, task.attempt, subject), digest(arguments)
        self._repeats[series, content] += 1
        label, repeat = subject.partition(":")[0], self._repeats[series, content]
        name = self._frame.child(f"{label}-{digest(task.path, subject, content, repeat)}")
        if exact or self._context.is_nested:
            return name
        if (task.attempt, name) in self._matched:
            raise AgentError(
                f'Node "{task.node}" ran again and made its calls to {subject} in another order, so they'
                " can't be matched with their records. Make the calls in a fixed order."
            )
        self._matched.add((task.attempt, name))
        # Only a tool's arguments are ever compared. A model's are a whole conversation, and slow to search.
        fingerprint = _fingerprint(arguments) if label == "tool" else None
        return await self._by_position(task, subject, name, fingerprint, governed)

    async def _by_position(
        self, task: Task, subject: str, name: StepId, fingerprint: Fingerprint | None, governed: bool
    ) -> StepId:
        journal, series = self._context.journal, (task.path, task.attempt, subject)
        self._positions[series] += 1
        number, overlaps = self._positions[series], self._being_named[series]
        arguments = facts.call_arguments(name)
        position = facts.call_at_position(self._frame, task.path, subject, number)
        connection = self._context.store.connection
        interruptions = connection.interruptions
        self._being_named[series] += 1
        try:
            is_new = await remember_if_new(
                connection,
                self._context.lease,
                [(arguments, fingerprint or 1), *([] if overlaps else [(position, name)])],
                absent=[arguments, position, facts.calls_with_waits(self._frame, task.path, subject)],
                wanted=self._first_reads(name),
            )
        finally:
            self._being_named[series] -= 1
        alone = not overlaps and self._positions[series] == number
        seen_before, earlier = (None, None) if is_new else await journal.recall_both(arguments, position)
        if is_new or seen_before:
            # A request that is sent twice finds what it wrote the first time.
            took_position = is_new or (earlier == name and connection.interruptions != interruptions)
            if took_position and not (alone or overlaps):  # Another call has come to run beside it meanwhile.
                await journal.remember(position, NO_STEP)
            return name
        may_match = alone and (task.attempt, earlier) not in self._matched
        if earlier and may_match and governed and fingerprint:
            may_match = await self._is_same_call(earlier, name, fingerprint)
        if earlier and may_match:
            self._matched.add((task.attempt, earlier))
            await self._warn(task, subject, earlier)
            return earlier
        if fingerprint and (waited := await self._waited_call(task, subject, fingerprint)):
            await self._warn(task, subject, waited)
            return waited
        await journal.remember(arguments, fingerprint or 1)
        if alone:
            await journal.remember(position, name)
        return name

    def _first_reads(self, call: StepId) -> Wanted:
        """What is read between naming a call and recording it."""
        left_out = facts.left_out(self._frame, self._context.step.epoch)
        failure = [fact_field(facts.model_exception(call)), fact_field(facts.ended_the_step(call))]
        return Wanted(
            [*call_fields(call), *failure, fact_field(left_out), Field("whole", PIECES + call.visit.body)]
        )

    async def note_wait(self, task: Task, subject: str, name: StepId) -> None:
        await self._context.journal.append(facts.calls_with_waits(self._frame, task.path, subject), [name])

    async def _waited_call(self, task: Task, subject: str, now: Fingerprint) -> StepId | None:
        """The call with a wait that this new one stands for, or None if all of those are accounted for."""
        journal = self._context.journal
        waited = set(await journal.recall(facts.calls_with_waits(self._frame, task.path, subject)) or ())

        def unmatched() -> list[StepId]:
            return [call for call in waited if (task.attempt, call) not in self._matched]

        if unmatched():  # Its own repeat may be running beside this call, a little behind.
            await asyncio.sleep(_SIBLINGS_SECONDS)
        first = {call: await journal.recall(facts.call_arguments(call)) for call in unmatched()}
        if not unmatched():
            return None
        changes = sorted(
            (sum(map(ne, then.volatile, now.volatile)), call)
            for call in unmatched()
            if isinstance(then := first[call], Fingerprint) and then.stable == now.stable
        )
        if not changes or (len(changes) > 1 and changes[0][0] == changes[1][0]):
            raise AgentError(
                f'Node "{task.node}" ran again after a wait, and called {subject.partition(":")[2]} with'
                " other arguments than before. The earlier call was made, and this one was not. Have the node"
                " pass the same arguments on every run: get what changes from a tool, or in an earlier node."
            )
        self._matched.add((task.attempt, changes[0][1]))
        return changes[0][1]

    async def _is_same_call(self, earlier: StepId, name: StepId, now: Fingerprint) -> bool:
        """Whether this call is the earlier one, with only new times or random ids in its arguments.

        An order's number can look like either. To tell, the node is run once more, a clock's tick later. What
        a clock or a random source gives changes again, and a value that the node really means holds still.
        """
        journal, drift_fact = self._context.journal, facts.argument_drift(earlier)
        first, drift = await journal.recall_both(facts.call_arguments(earlier), drift_fact)
        if first == 1:  # Its arguments weren't kept, so they count as one volatile part.
            first, now = Fingerprint("", [earlier]), Fingerprint("", [name])
        if first is None or first.stable != now.stable:
            return False
        last_seen, always_changing = drift or Drift(first.volatile, [])
        undecided = False
        for index, (original, last, current) in enumerate(
            zip(first.volatile, last_seen, now.volatile, strict=True)
        ):
            if current == original or index in always_changing:
                continue
            if current == last:  # It changed once and then held still, so the node means another call.
                return False
            if last == original:  # It has changed for the first time.
                undecided = True
            else:
                always_changing.append(index)
        await journal.remember(drift_fact, Drift(now.volatile, always_changing))
        if undecided:
            raise WaitForTimer(_CLOCK_TICK_SECONDS)
        return True

    async def _warn(self, task: Task, subject: str, call: StepId) -> None:
        kind, _, tool = subject.partition(":")
        if kind == "tool":
            text = (
                f'Node "{task.node}" ran again and called {tool} with other arguments. It was taken for the'
                " call that the node had made at that point before."
            )
            await self._context.warn(call, text)


def _fingerprint(arguments: Any) -> Fingerprint:
    text, volatile = json.dumps(arguments, sort_keys=True, default=repr), []
    for pattern in _VOLATILE:
        volatile += [digest(found[0]) for found in pattern.finditer(text)]
        text = pattern.sub("\0", text)
    return Fingerprint(digest(text), volatile)
