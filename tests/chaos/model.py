"""The model behind the mock provider. It follows the script, and never gives the same reply twice."""

import re
import secrets
import time

from tests.chaos.ledger import Attempt
from tests.support.provider import call, calls, say


class Model:
    def __init__(self, script, ledger):
        self._script = script
        self._ledger = ledger
        self.problems = []

    def __call__(self, request):
        turn = self._script.turns[re.findall(r"(?:Please|Handle) (turn-\d+)", request.text)[-1]]
        token = secrets.token_hex(6)
        if "finish" in request.tools:
            self._check_history(turn, request)
            name, reply = "route", call(f"transfer_to_{turn.agent}", task=f"Handle {turn.id}")
        else:
            name = sum(f'"{made[0].id}"' in request.text for made in turn.rounds)
            reply = self._work(turn, name, token)
        worker = request.headers["Authorization"].removeprefix("Bearer ")
        self._ledger.add(Attempt("model", f"{turn.id}/{name}", worker, time.time(), token))
        return reply.but(delay=0.05)

    def _work(self, turn, number, token):
        if number == len(turn.rounds):
            return say(f"All of {turn.id} is done: {token}", chunk_delay=0.02)
        made = turn.rounds[number]
        return calls(*((one.tool, {"call": one.id, "amount": one.amount, "reply": token}) for one in made))

    def _check_history(self, turn, request):
        session = [one.id for one in self._script.sessions[turn.session]]
        earlier = session[: session.index(turn.id)]
        expected = [part for name in earlier for part in (f"Please {name}", f"All of {name}")]
        seen = re.findall(r"(?:Please|All of) turn-\d+", request.text)
        if seen != [*expected, f"Please {turn.id}"]:
            self.problems.append(f"{turn.id}: the model was shown {seen}")
