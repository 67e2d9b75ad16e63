"""`run` on a machine so slow that its worker's entry in Redis lapses."""

from tests.support.provider import call, say

# The entry is removed, which is quicker than holding the event loop up until it lapses.
TOOLS = '''
import os, time, redis
from steadycrew.store import keys

def lapse():
    """Stay unlisted for longer than `run` leaves between two looks."""
    with redis.from_url(os.environ["REDIS_URL"]) as client:
        removed = 0
        for _ in range(250):
            removed += client.delete(keys.crew(os.environ["CREW"]) + "workers")
            time.sleep(0.01)
    return bool(removed)
'''


async def test_run_never_says_that_its_own_worker_is_missing(lab, provider):
    folder = lab.write("agents: {a: {tools: ['tools:lapse']}}", {"tools.py": TOOLS})
    provider.queue(call("lapse"), say("Done"))
    done = await lab.cli("run", folder, "Hello", env={"CREW": lab.name})
    assert (done.code, provider.requests[-1].last) == (0, "true")
    assert "Waiting for a worker" not in done.err
