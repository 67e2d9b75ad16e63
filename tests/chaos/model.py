"""The model behind the mock provider. It follows the script, and never gives the same reply twice."""

import re
import secrets
import threading
import time
from contextlib import contextmanager

from tests.chaos.ledger import Attempt
from tests.support.provider import call, calls, say


class Model:
    def __init__(self, script, ledger):
        self._script = script
        self._ledger = ledger
        self._held = {}

    @contextmanager
    def holding(self, turn):
        """Within this block the turn gets no reply, and so can't end."""
        self._held[turn] = released = threading.Event()
        try:
            yield
        finally:
            released.set()

    def __call__(self, request):
        turn = self._script.turns[re.findall(r"(?:Please|Handle) (turn-\d+)", request.text)[-1]]
        token = secrets.token_hex(6)
        if "finish" in request.tools:
            self._ledger.histories.append((turn.id, re.findall(r"(?:Please|All of) turn-\d+", request.text)))
            name, reply = "route", call(f"transfer_to_{turn.agent}", task=f"Handle {turn.id}")
        else:
            name = sum(bool(re.search(f'"{made[0].id}[" ]', request.text)) for made in turn.rounds)
            reply = self._work(turn, name, token, request.tools)
        worker = request.headers["Authorization"].removeprefix("Bearer ")
        self._ledger.add(Attempt("model", f"{turn.id}/{name}", worker, time.time(), token))
        if turn.id in self._held:
            self._held[turn.id].wait()
        return reply.but(delay=0.05)

    def _work(self, turn, number, token, offered):
        if number == len(turn.rounds):
            return say(f"All of {turn.id} is done: {token}", chunk_delay=0.02)
        return calls(*((_newest(one.tool, offered), one.args(token)) for one in turn.rounds[number]))


def _newest(tool, offered):
    """`wire_3` for `wire`, if that is the last version of it on offer. Most tools have only one name."""
    versions = [int(name.removeprefix(f"{tool}_")) for name in offered if name.startswith(f"{tool}_")]
    return f"{tool}_{max(versions)}" if versions else tool
