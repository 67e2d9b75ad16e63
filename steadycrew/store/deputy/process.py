"""The deputy's own program. Its argument is the worker's process id, and its input the lines of `cover.py`.

It is idle nearly always, so it imports its libraries only when it first has to act.
"""

import contextlib
import json
import sys
import threading
import time
from collections.abc import Iterable
from functools import cache
from typing import Any

# A worker touches each of its leases once a second.
_OVERDUE_SECONDS = 1.5
_LOOK_SECONDS = 0.25
_REPLY_SECONDS = 2.0

Lease = dict[str, Any]


def _read(leases: dict[str, Lease]) -> None:
    """Returns when the worker's process has ended."""
    for line in sys.stdin.buffer:
        name, lease = json.loads(line)
        if lease:
            leases[name] = lease | {"touched_at": time.monotonic()}
        else:
            leases.pop(name, None)


@cache
def _client(url: str, is_cluster: bool) -> Any:
    import redis
    from redis.backoff import NoBackoff
    from redis.retry import Retry

    kind: Any = redis.RedisCluster if is_cluster else redis.Redis
    timeouts = {"socket_timeout": _REPLY_SECONDS, "socket_connect_timeout": _REPLY_SECONDS}
    return kind.from_url(url, protocol=2, retry=Retry(NoBackoff(), 1), **timeouts)


def _renew(leases: Iterable[Lease], seconds: float | None = None) -> None:
    """A Redis that fails is passed over. Its leases then run out, as they would with no deputy."""
    failed = set()
    for lease in leases:
        if lease["url"] not in failed:
            try:
                client = _client(lease["url"], lease["is_cluster"])
                client.eval(*lease["call"], lease["seconds"] if seconds is None else seconds)
            except Exception:
                failed.add(lease["url"])


def _is_running(worker: int) -> bool:
    import psutil

    with contextlib.suppress(psutil.Error):
        halted = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_ZOMBIE)
        return psutil.Process(worker).status() not in halted
    return False


def _watch(worker: int) -> None:
    leases: dict[str, Lease] = {}
    reader = threading.Thread(target=_read, args=(leases,))
    reader.start()
    while reader.is_alive():
        now = time.monotonic()
        overdue = [
            lease
            for lease in leases.copy().values()
            if _OVERDUE_SECONDS < now - lease["touched_at"] < lease["busy_seconds"]
        ]
        if overdue and _is_running(worker):
            _renew(overdue)
        reader.join(1 if overdue else _LOOK_SECONDS)
    _renew(leases.values(), 0)


if __name__ == "__main__":
    _watch(int(sys.argv[1]))
