"""Locks between processes. The kernel frees one when its holder dies, so none is ever stale."""

from __future__ import annotations

import asyncio
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Self

# The package must import on Windows, where only the local servers are unavailable.
if sys.platform != "win32":
    import fcntl

POLL_SECONDS = 0.02


class FileLock:
    """A `flock`. A child that inherits `fd` shares the lock, and keeps it after we `close`."""

    def __init__(self, fd: int) -> None:
        self.fd = fd

    @classmethod
    def open(cls, path: Path) -> Self:
        return cls(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))

    def try_acquire(self, *, shared: bool = False) -> bool:
        try:
            fcntl.flock(self.fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    async def acquire(self, *, shared: bool = False) -> None:
        # This polls, because a thread that is blocked in flock() could not be cancelled.
        while not self.try_acquire(shared=shared):
            await asyncio.sleep(POLL_SECONDS)

    def release(self) -> None:
        fcntl.flock(self.fd, fcntl.LOCK_UN)

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        await self.acquire()
        try:
            yield
        finally:
            self.release()

    def is_free(self) -> bool:
        """Whether nobody else holds the lock. Don't call this while holding it, since it releases it."""
        free = self.try_acquire()
        self.release()
        return free

    def close(self) -> None:
        os.close(self.fd)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def is_locked(path: Path) -> bool:
    """Whether a process holds `path` exclusively. It doesn't create the file.

    It tests with a shared lock, so that two processes that ask at once don't take each other for the holder.
    """
    try:
        lock = FileLock(os.open(path, os.O_RDONLY))
    except (FileNotFoundError, NotADirectoryError):
        return False
    with lock:
        return not lock.try_acquire(shared=True)
