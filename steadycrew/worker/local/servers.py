"""A real Temporal and a real Redis on this machine, shared by all who use the same home folder."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar

from steadycrew.core.errors import ServerError
from steadycrew.worker.local.binaries import Binaries, find_binaries, installed_binaries
from steadycrew.worker.local.file_lock import POLL_SECONDS, FileLock, is_locked
from steadycrew.worker.local.home import Home
from steadycrew.worker.local.keeper import launch_keeper, start_keeper, stop_servers

T = TypeVar("T")


@dataclass(frozen=True)
class Servers:
    """Where the servers listen. `redis_url` holds the password, so it is left out of the repr."""

    temporal_address: str
    ui_url: str
    redis_url: str = field(repr=False)


@asynccontextmanager
async def local_servers(home: str | Path | None = None) -> AsyncIterator[Servers]:
    """Start the local servers, or join them if they are up. They stop when their last user leaves.

    Their data is kept in `home`, by default `$STEADYCREW_HOME` or else the user's data folder.
    """
    if sys.platform == "win32":
        raise ServerError(
            "The local servers need Linux, macOS or WSL. Set TEMPORAL_ADDRESS and REDIS_URL to use others."
        )
    async with _as_user(Home(home), _start_or_join) as servers:
        yield servers


@asynccontextmanager
async def head_start() -> AsyncIterator[None]:
    """Have the local servers start in the background, for a block that has slow imports to do first.

    It isn't sure yet that they will be needed. So it does nothing if they have never run here, installs
    nothing, and leaves any error for `local_servers` to run into.
    """
    async with AsyncExitStack() as stack:
        if (home := Home()).has_been_used and (binaries := installed_binaries()):
            with suppress(ServerError):
                await stack.enter_async_context(_as_user(home, partial(_launch, binaries)))
        yield


@asynccontextmanager
async def _as_user(home: Home, start: Callable[[Home], Awaitable[T]]) -> AsyncIterator[T]:
    with ExitStack() as files:
        with _explaining_file_errors(home):
            home.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            gate = files.enter_context(FileLock.open(home.gate_lock))
            users = files.enter_context(FileLock.open(home.users_lock))
        await gate.acquire()
        try:
            await users.acquire(shared=True)
            with _explaining_file_errors(home):
                started = await start(home)
            gate.release()
            yield started
        finally:
            await _leave(home, gate, users)


def running_servers(home: str | Path | None = None) -> Servers | None:
    """The local servers if they are up. This neither starts them nor keeps them running."""
    local_home = Home(home)
    with _explaining_file_errors(local_home):
        temporal, redis = local_home.servers()
        if local_home.ready_mark.exists() and temporal.running and redis.running:
            return Servers(temporal.address, temporal.ui_url, redis.url)
    return None


async def _launch(binaries: Binaries, home: Home) -> None:
    """If this keeper fails, `_start_or_join` starts another, and tells the user why that one does."""
    if not is_locked(home.keeper_lock):
        with await launch_keeper(home, binaries):
            pass


async def _start_or_join(home: Home) -> Servers:
    while True:
        if not is_locked(home.keeper_lock):
            await start_keeper(home, await find_binaries())
        # A keeper can be alive and not ready yet, if the command that started it was killed meanwhile.
        if home.ready_mark.exists():
            temporal, redis = home.servers()
            return Servers(temporal.address, temporal.ui_url, redis.url)
        await asyncio.sleep(POLL_SECONDS)


async def _leave(home: Home, gate: FileLock, users: FileLock) -> None:
    """Return once the servers have another user, or have stopped."""
    users.release()
    while True:
        async with gate.held():
            if not users.is_free():
                return
            if not is_locked(home.keeper_lock):
                # The keeper has stopped the servers by now, unless it was killed. Then it falls to us.
                await asyncio.to_thread(stop_servers, home, home.servers())
                return
        await asyncio.sleep(POLL_SECONDS)


@contextmanager
def _explaining_file_errors(home: Home) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ServerError(
            f"Can't keep the local servers' data in {home.folder}: {error}. "
            "Set STEADYCREW_HOME to a folder that you can write to."
        ) from error
