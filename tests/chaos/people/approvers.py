"""Those who decide approvals, vote under rules, and answer questions."""

import asyncio
import time
from collections import defaultdict
from contextlib import contextmanager, suppress
from functools import partial

from steadycrew.errors import DecisionError, ServerError, SteadycrewError
from tests.chaos.ledger import Answer, Vote
from tests.chaos.people.patience import insist
from tests.chaos.script import call_of, turn_of
from tests.chaos.versions import ROLE

APPROVER = "approver"
SUPPLIED = "supplied by the approver"


def answer_to(call):
    return f"The answer to {call}"


class Approvers:
    def __init__(self, client, script, ledger, before_approval):
        self._client = client
        self._script = script
        self._ledger = ledger
        self._before_approval = before_approval
        self._answers: dict[str, Answer] = {}
        self._locks = defaultdict(asyncio.Lock)
        self._all_well = asyncio.Event()
        self._all_well.set()

    @contextmanager
    def hesitating(self):
        """Within this block, some unknown outcomes are left unanswered."""
        self._all_well.clear()
        yield
        self._all_well.set()

    async def decide(self, approval):
        call = self._script.calls[call_of(approval.args or approval.payload)]
        is_cut_off = approval.kind == "unknown_outcome"
        choice = call.after_crash if is_cut_off else call.decision
        if is_cut_off and call.hesitation is not None and not self._all_well.is_set():
            await self._all_well.wait()
            await asyncio.sleep(call.hesitation)
        async with self._locks[approval.id]:
            if call.is_ruled:
                *earlier, last = self._votes(approval, call, choice)
                for vote in earlier:
                    await self._cast(vote)
                send = partial(self._cast, last)
            else:
                send = partial(self._send_decision, approval, call, choice)
            answer = self._note(approval, call, choice)
            if choice == "approve":
                self._before_approval(call.id)
            answer.refusal = await send() or answer.refusal

    def _note(self, approval, call, choice):
        """After a rollback an approval can be shown again. It is answered again, but is one permission."""
        if approval.id not in self._answers:
            asked_at = approval.created_at.timestamp()
            answer = Answer(approval.id, call.id, approval.kind, choice, asked_at, time.time())
            self._answers[approval.id] = answer
            self._ledger.answers.append(answer)
        return self._answers[approval.id]

    async def _send_decision(self, approval, call, choice):
        """Returns the error that it got, if any."""
        client = self._client
        if choice == "answer":
            request = partial(client.answer, value=answer_to(call.id))
        elif choice == "edit":
            request = partial(client.approve, args=approval.args | {"amount": call.edited_amount})
        elif choice == "supply":
            request = partial(client.approve, value=SUPPLIED)
        else:
            request = client.approve if choice in ("approve", "again") else client.reject
        by = approval.user_id if approval.kind == "question" else APPROVER
        try:
            await _send(partial(request, approval.id, by=by))
        except SteadycrewError as error:
            return error
        return None

    def _votes(self, approval, call, choice):
        """The valid votes, with the tricks before the last. Any trick that counted would settle it."""
        vote = partial(Vote, approval.id, call.id, role=ROLE, action="approve", args=approval.args)
        if choice == "supply":
            votes = [vote("finance-1", action="edit", args=None)]
            vote = partial(vote, args=None, revision=1)
        elif choice == "edit":
            edited = approval.args | {"amount": call.edited_amount}
            votes = [vote("finance-1"), vote("finance-2", action="edit", args=edited)]
            vote = partial(vote, args=edited, revision=1)
        else:
            votes = [vote("finance-1")]
        tricks = {
            "twice": vote(votes[-1].by),
            "twice in capitals": vote(votes[-1].by.upper()),
            "requester": vote(self._script.turns[turn_of(call.id)].user),
            "wrong role": vote("sales-1", role="sales"),
        }
        if choice == "edit":
            tricks["before the edit"] = vote("finance-4", args=approval.args, revision=0)
        for name in call.tricks:
            if name in tricks:
                tricks[name].trick = name
                votes.append(tricks[name])
        return [*votes, vote("finance-3", action="reject" if choice in ("reject", "refuse") else "approve")]

    async def _cast(self, vote):
        """Returns the error that it got, if any."""
        if vote.action == "reject":
            request = self._client.reject
        else:
            change = {"args": vote.args} if vote.args else {"value": SUPPLIED}
            extra = change if vote.action == "edit" else {}
            request = partial(self._client.approve, revision=vote.revision, **extra)
        vote.at = time.time()
        self._ledger.votes.append(vote)
        try:
            receipt = await _send(partial(request, vote.approval, by=vote.by, roles=[vote.role]))
            vote.confirmed = bool(receipt and receipt.confirmed)
        except SteadycrewError as error:
            vote.refusal = error
        return vote.refusal


async def _send(request):
    """Returns the receipt, or None if the decision had to be sent again and that one was refused."""
    try:
        return await request()
    except ServerError:
        with suppress(DecisionError):  # The first one had arrived after all.
            return await insist(request)
    return None
