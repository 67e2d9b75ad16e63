"""The worker's side: starting the deputy, and telling it which leases are held."""

from __future__ import annotations

import json
import os
import secrets
import subprocess
import sys
import time
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import structlog

from steadycrew.core.secrets import describe
from steadycrew.store.connection import Connection

log = structlog.get_logger("steadycrew")

# How long a worker may be too busy to renew a lease. After that it counts as stuck for good.
BUSY_SECONDS = 30.0
_RESTART_SECONDS = 3.0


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
        _deputy_of(os.getpid()).tell([self._id, self._lease])

    def end(self) -> None:
        _deputy_of(os.getpid()).tell([self._id, None])


class _Deputy:
    """One serves all the workers of a process, and ends with that process."""

    def __init__(self, worker: int) -> None:
        # It is run by its path, since importing this package would take far more time and memory.
        self._command = [sys.executable, "-P", str(Path(__file__).with_name("process.py")), str(worker)]
        self._process: subprocess.Popen[bytes] | None = None
        self._next_start_at = 0.0

    def tell(self, message: object) -> None:
        """Each touch has the whole lease, so a deputy that replaces another soon knows them all."""
        try:
            if self._process is None and time.monotonic() >= self._next_start_at:
                self._next_start_at = time.monotonic() + _RESTART_SECONDS
                self._process = self._start()
            if self._process and self._process.stdin:
                self._process.stdin.write(json.dumps(message).encode() + b"\n")
        except OSError as error:
            self._process = None
            log.warning("no deputy for now, so a busy worker counts as dead", error=describe(error))

    def _start(self) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            self._command,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C in the terminal must not reach it.
        )


# By the id of the process, since a fork needs a deputy of its own.
_deputy_of = cache(_Deputy)
