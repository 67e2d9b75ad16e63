"""What each turn does, and what its approver says. All of it follows from the seed."""

import random
from dataclasses import dataclass


@dataclass(frozen=True)
class Call:
    """`decision` answers its approval, if it is gated. `after_crash` answers an unknown outcome."""

    id: str
    tool: str
    amount: int
    decision: str
    after_crash: str

    @property
    def gated(self):
        return self.tool == "pay" or (self.tool == "refund" and self.amount > 50)

    @property
    def rejected(self):
        return self.gated and self.decision == "reject"

    @property
    def approved_amount(self):
        return self.amount - 1 if self.gated and self.decision == "edit" else self.amount


@dataclass(frozen=True)
class Turn:
    """`rounds` holds the calls of each reply. A `hasty` user sends on without waiting for the answer."""

    id: str
    session: str
    agent: str
    rounds: list[list[Call]]
    hasty: bool

    @property
    def calls(self):
        return [call for calls in self.rounds for call in calls]

    @property
    def model_calls(self):
        return [f"{self.id}/route", *(f"{self.id}/{number}" for number in range(len(self.rounds) + 1))]


class Script:
    def __init__(self, seed, turns):
        self._dice = random.Random(seed)
        self.sessions: dict[str, list[Turn]] = {}
        self.turns: dict[str, Turn] = {}
        while left := turns - len(self.turns):
            session = f"session-{len(self.sessions)}"
            length = min(left, self._dice.randint(1, 6))
            self.sessions[session] = [self._add_turn(session) for _ in range(length)]
        self.calls = {call.id: call for turn in self.turns.values() for call in turn.calls}

    def _add_turn(self, session):
        dice, name = self._dice, f"turn-{len(self.turns)}"
        rounds = [
            [self._call(f"{name}/{number}.{index}") for index in range(dice.choice([1, 1, 2, 3]))]
            for number in range(dice.choice([1, 1, 1, 2]))
        ]
        agent = dice.choice(["clerk", "clerk", "analyst"])
        self.turns[name] = Turn(name, session, agent, rounds, hasty=dice.random() < 0.3)
        return self.turns[name]

    def _call(self, name):
        return Call(
            name,
            tool=self._dice.choice(["look_up", "pay", "refund"]),
            amount=self._dice.randint(2, 100),
            decision=self._dice.choice(["approve", "approve", "approve", "edit", "reject"]),
            after_crash=self._dice.choice(["again", "supply", "refuse"]),
        )


def turn_of(call):
    return call.partition("/")[0]
