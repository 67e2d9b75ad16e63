"""Telling the Redis errors that go away with time, and are worth retrying, from those that don't."""

from __future__ import annotations

import re

from redis import exceptions

_TRANSIENT_ERRORS = (
    exceptions.ConnectionError,
    exceptions.TimeoutError,
    exceptions.ReadOnlyError,
    exceptions.OutOfMemoryError,
    exceptions.TryAgainError,
    exceptions.ClusterError,
    exceptions.RedisClusterException,
    OSError,
)

# Some temporary refusals arrive as a plain `ResponseError`, and are known only by the code in their text.
# The code is not always the first word: redis-py puts its own words before it in a pipeline, and before
# version 7 Redis puts the script's line number there.
#
# It is safe to retry a script that was refused. Redis refuses only a script's first write, so no script is
# left half done.
_TRANSIENT_REPLY = re.compile(
    r"(^|caused error: \W*|@user_script: ?\d+: -)(BUSY|MISCONF|MASTERDOWN|NOREPLICAS|OOM|READONLY) "
)


def is_transient(error: Exception) -> bool:
    if isinstance(error, exceptions.ResponseError) and _TRANSIENT_REPLY.search(str(error)):
        return True
    return isinstance(error, _TRANSIENT_ERRORS)


def remedy_for(cause: str) -> str:
    """What to tell a user whose command has given up on a transient error."""
    if "maxmemory" in cause:
        return "It is full: raise its maxmemory, or delete sessions that you no longer need."
    return "Start it, or correct REDIS_URL. `steadycrew up` runs local servers."
