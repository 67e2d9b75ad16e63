"""The worker's side: starting the deputy, and telling it which leases are held."""

from __future__ import annotations

import json
import os
import secrets
import subprocess
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import structlog

from steadycrew.core.secrets import describe
from steadycrew.store.connection import Connection

log = structlog.get_logger("steadycrew")

# How long a worker may be too busy to renew a lease. After that it counts as stuck for good.
BUSY_SECONDS = 30.0


class Cover:
    """Has the deputy renew one lease whenever `touch` is overdue, for up to `busy_seconds`.

    `script` is Lua with one key. It gets `arguments`, and then the seconds for which the lease is to last.
    """

    def __init__(
        self,
        connection: Connection,
        script: str,
        key: str,
        arguments: Sequence[str],
        *,
        seconds: float,
        busy_seconds: float,
    ) -> None:
        self._id = secrets.token_hex(6)
        self._lease = {
            "url": connection.url,
            "is_cluster": connection.is_cluster,
            "call": [script, 1, key, *arguments],
            "seconds": seconds,
            "busy_seconds": busy_seconds,
        }
        self.touch()

    def touch(self) -> None:
        """Say that the worker is about to renew the lease itself."""
        _tell([self._id, self._lease])

    def end(self) -> None:
        _tell([self._id, None])


def _tell(message: object) -> None:
    if deputy := _deputy(os.getpid()):
        assert deputy.stdin is not None
        try:
            deputy.stdin.write(json.dumps(message).encode() + b"\n")
        except OSError:  # It was killed. Each touch has the whole lease, so a new one soon knows them all.
            _deputy.cache_clear()


@cache
def _deputy(worker: int) -> subprocess.Popen[bytes] | None:
    """One serves all the workers of a process, and ends with that process."""
    try:
        return subprocess.Popen(
            # It is run by its path, since importing this package would take far more time and memory.
            [sys.executable, "-P", Path(__file__).with_name("process.py"), str(worker)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C in the terminal must not reach it.
        )
    except OSError as error:
        log.warning("can't start the deputy, so a busy worker will count as dead", error=describe(error))
        return None
