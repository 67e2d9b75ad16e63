"""What each turn does, and what its approvers and its bank do. All of it follows from the seed."""

import random
from dataclasses import dataclass, replace

AGENTS = ("clerk", "analyst", "teller")
TENANTS = ("north", "south", None)
DELIVERIES = ("before", "racing", "during")
# Votes that must not count. The last one is for the arguments as they were, so it needs an edit.
TRICKS = ("twice", "twice in capitals", "requester", "wrong role", "before the edit")


@dataclass(frozen=True)
class Call:
    """`decision` answers its approval, if it is gated, and `after_crash` answers an unknown outcome.

    The tools `wire` and `export` stand for the newest of that name which the model is offered. With a
    `hesitation`, an unknown outcome is answered only that many seconds after a frozen or cut-off worker has
    come back, so that the answer races with that worker's late result.

    `remit` waits for a `delivery`, which comes before its turn is sent, `seconds` after its start, or during
    its wait. One that is `delivered_again` is followed by the same value and then by another. `pause` sleeps,
    and `ask_user` asks. `disburse` needs two people, and the `tricks` are tried in place of the second.
    """

    id: str
    tool: str
    amount: int
    decision: str = "approve"
    after_crash: str = "again"
    hesitation: float | None = None
    delivery: str | None = None
    seconds: float = 0.0
    delivered_again: bool = False
    also_for_another_tenant: bool = False
    tricks: tuple[str, ...] = ()

    @property
    def is_ruled(self):
        return self.tool == "disburse"

    def args(self, reply):
        if self.tool == "ask_user":
            return {"question": f"{self.id} {reply}?"}
        return {"call": self.id, "amount": self.amount, "reply": reply}

    @property
    def edited_amount(self):
        return self.amount - 1


@dataclass(frozen=True)
class Turn:
    """`rounds` holds the calls of each reply. A `hasty` user sends on without waiting for the answer."""

    id: str
    session: str
    agent: str
    rounds: list[list[Call]]
    hasty: bool = False

    @property
    def user(self):
        return f"user-of-{self.session}"

    @property
    def tenant(self):
        return TENANTS[int(self.session.removeprefix("session-")) % len(TENANTS)]

    @property
    def calls(self):
        return [call for calls in self.rounds for call in calls]

    @property
    def model_calls(self):
        return [f"{self.id}/route", *(f"{self.id}/{number}" for number in range(len(self.rounds) + 1))]

    @property
    def poison(self):
        return self.calls[0].tool == "crash"


class Script:
    def __init__(self, seed, turns, *, waits=True):
        self._dice = random.Random(seed)
        self._wait_dice = random.Random(f"waits {seed}") if waits else None
        self.sessions: dict[str, list[Turn]] = {}
        self.turns: dict[str, Turn] = {}
        self.calls: dict[str, Call] = {}
        while left := turns - len(self.turns):
            session = f"session-{len(self.sessions)}"
            for _ in range(min(left, self._dice.randint(1, 6))):
                self._add(self._ordinary_turn(session))

    def add_poison_turn(self, agent):
        """A turn in a session of its own, whose only call kills the worker that makes it."""
        name = f"turn-{len(self.turns)}"
        turn = Turn(name, f"session-{len(self.sessions)}", agent, [[Call(f"{name}/0.0", "crash", 1)]])
        self._add(turn)
        return turn

    def _add(self, turn):
        self.sessions.setdefault(turn.session, []).append(turn)
        self.turns[turn.id] = turn
        self.calls.update((call.id, call) for call in turn.calls)

    def _ordinary_turn(self, session):
        dice, name = self._dice, f"turn-{len(self.turns)}"
        rounds = [
            [self._call(f"{name}/{number}.{index}") for index in range(dice.choice([1, 1, 2, 3]))]
            for number in range(dice.choice([1, 1, 1, 2]))
        ]
        return Turn(name, session, dice.choice(["clerk", *AGENTS]), rounds, hasty=dice.random() < 0.3)

    def _call(self, name):
        dice = self._dice
        call = Call(
            name,
            tool=dice.choice(["look_up", "export", "pay", "wire", "refund", "refund"]),
            amount=dice.randint(2, 100),
            decision=dice.choice(["approve", "approve", "approve", "edit", "reject"]),
            after_crash=dice.choice(["again", "supply", "refuse"]),
            hesitation=dice.choice([None, None, dice.uniform(0, 0.2), 3.0]),
        )
        return self._waiting(call) if self._wait_dice and self._wait_dice.random() < 0.4 else call

    def _waiting(self, call):
        dice = self._wait_dice
        tool = dice.choice(["remit", "remit", "remit", "disburse", "disburse", "pause", "ask_user"])
        if tool == "remit":
            return replace(
                call,
                tool=tool,
                delivery=dice.choice(DELIVERIES),
                seconds=dice.uniform(0, 0.7),  # Some outlast a quick start.
                delivered_again=dice.random() < 0.5,
                also_for_another_tenant=dice.random() < 0.5,
            )
        if tool == "disburse":
            decision = dice.choice(["approve", "approve", "edit", "edit", "reject"])
            return replace(call, tool=tool, decision=decision, tricks=tuple(dice.sample(TRICKS, 2)))
        if tool == "ask_user":
            return replace(call, tool=tool, decision=dice.choice(["answer", "answer", "decline"]))
        return replace(call, tool=tool)


def call_of(args):
    """The id of the call that has these arguments. `ask_user` has no room for it but in its question."""
    return args["call"] if "call" in args else args["question"].partition(" ")[0]


def turn_of(call):
    return call.partition("/")[0]
