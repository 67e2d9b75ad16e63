"""What really happened, kept in a file and in this process, and never in Redis or Temporal."""

import json
from collections import defaultdict
from dataclasses import asdict, dataclass


@dataclass(frozen=True)
class Attempt:
    """One request to the model, or one run of a tool. Its `token` is in its result, and in no other.

    A tool's `reply` is the token of the model's reply that called it.
    """

    kind: str
    call: str
    worker: str
    at: float
    token: str
    tool: str | None = None
    amount: int | None = None
    reply: str | None = None
    key: str | None = None
    approver: str | None = None


@dataclass
class Answer:
    """A decision, noted before it is sent. `refusal` is the error that it got, if any.

    Under rules it stands for all the votes on one approval, and is noted before the last of them.
    """

    approval: str
    call: str
    kind: str
    choice: str
    asked_at: float
    at: float
    refusal: Exception | None = None


@dataclass
class Vote:
    """One person's `approve`, `edit` or `reject` under rules. With a `trick`, it must not count.

    `args` are those that the person agrees to, or None for a result that is supplied in place of a run. With
    no `refusal` it was acknowledged, and it is `confirmed` if a worker had counted it by then.
    """

    approval: str
    call: str
    by: str
    role: str
    action: str
    args: dict | None
    revision: int = 0
    trick: str | None = None
    at: float = 0.0
    confirmed: bool = False
    refusal: Exception | None = None


@dataclass
class Delivery:
    """A value for the key of that call, in its own tenant or another. `repeated` is from the receipt."""

    call: str
    tenant: str | None
    value: str
    at: float
    answered_at: float = float("inf")
    repeated: bool | None = None
    refusal: Exception | None = None

    @property
    def acknowledged(self):
        return self.repeated is not None


@dataclass
class Lapse:
    """A time in which a worker was `dead`, `frozen`, `without redis` or `without temporal`.

    A death ends at the moment that it begins.
    """

    worker: str
    kind: str
    began: float
    ended: float = float("inf")


@dataclass(frozen=True)
class Rollback:
    """Redis lost all that was written between these two times."""

    began: float
    ended: float


@dataclass(frozen=True)
class Deploy:
    """The first worker of a version was launched at one time, and said that it serves at the other."""

    version: int
    launched: float
    live: float


class Ledger:
    def __init__(self, path):
        self.path = path
        self.answers: list[Answer] = []
        self.votes: list[Vote] = []
        self.deliveries: list[Delivery] = []
        self.lapses: list[Lapse] = []
        self.rollbacks: list[Rollback] = []
        self.deploys: list[Deploy] = []
        self.exits: dict[str, tuple[float, int | None]] = {}  # When, and the code if nobody had ended it.
        self.histories: list[tuple[str, list[str]]] = []  # A turn, and what its supervisor was shown.
        self._attempts: list[Attempt] = []
        self._read = 0
        path.touch()

    def add(self, attempt):
        with self.path.open("a") as file:
            file.write(json.dumps(asdict(attempt)) + "\n")

    def attempts(self):
        with self.path.open("rb") as file:
            file.seek(self._read)
            whole_lines = b"".join(file.read().rpartition(b"\n")[:2])
        self._read += len(whole_lines)
        self._attempts += [Attempt(**json.loads(line)) for line in whole_lines.splitlines()]
        return self._attempts

    def may_have_lost(self, delivery):
        return any(
            delivery.at <= lost.ended and delivery.answered_at >= lost.began for lost in self.rollbacks
        )

    def by_call(self):
        calls = defaultdict(list)
        for attempt in sorted(self.attempts(), key=lambda attempt: attempt.at):
            calls[attempt.call].append(attempt)
        return calls
