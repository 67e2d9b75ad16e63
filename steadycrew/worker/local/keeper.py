"""The keeper: a detached process that owns the local servers, and stops them when they have no user.

A user is a process that holds `Home.users_lock`. The kernel frees that when the process dies, so the keeper
notices a user that was killed with -9 just as it does one that left in good order.
"""

from __future__ import annotations

import asyncio
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from steadycrew.core.errors import ServerError
from steadycrew.worker.local.binaries import Binaries
from steadycrew.worker.local.file_lock import FileLock
from steadycrew.worker.local.home import Home
from steadycrew.worker.local.processes import ServerProcess

_READY = "[ready]"
_WATCH_SECONDS = 0.1


async def start_keeper(home: Home, binaries: Binaries) -> None:
    """Start a keeper and wait until its servers answer. The caller must hold `Home.gate_lock`."""
    shell = await launch_keeper(home, binaries)
    output, _ = await asyncio.to_thread(shell.communicate)
    report = output.decode(errors="replace").strip()
    if not report.endswith(_READY):
        raise ServerError(report or f"The local servers did not start. The cause is in {home.keeper_log}.")


async def launch_keeper(home: Home, binaries: Binaries) -> subprocess.Popen[bytes]:
    """Like `start_keeper`, without the wait. The keeper reports on the `stdout` of what this returns."""
    home.ready_mark.unlink(missing_ok=True)
    with FileLock.open(home.keeper_lock) as alive, home.keeper_log.open("wb") as log:
        # We take the keeper's lock for it, and it inherits that. Otherwise another command could start a
        # second keeper while this one's Python is still loading.
        await alive.acquire()
        arguments = [str(value) for value in (home.folder, binaries.temporal, binaries.redis, alive.fd)]
        # The shell exits at once, which takes the keeper out of our process tree.
        return subprocess.Popen(
            ["/bin/sh", "-c", '"$@" &', "sh", sys.executable, "-m", __name__, *arguments],
            # From here, `-m` imports this copy of the package, and none of the user's files.
            cwd=Path(__file__).parents[3],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            pass_fds=[alive.fd],
            start_new_session=True,
        )


def stop_servers(home: Home, servers: Sequence[ServerProcess]) -> None:
    with suppress(OSError):
        home.ready_mark.unlink()
    for server in servers:
        server.stop()


def _start_servers(servers: Sequence[ServerProcess]) -> None:
    for server in servers:
        # A server that is running already was left by a keeper that was killed. It may have users, so it is
        # adopted. If it doesn't answer, `wait_ready` kills it, and a new one is launched.
        if server.running:
            with suppress(ServerError):
                server.wait_ready(timeout=10)
        server.launch()
    for server in servers:
        server.wait_ready()


def _watch(servers: Sequence[ServerProcess], gate: FileLock, users: FileLock) -> None:
    """Restart any server that crashes, and return when the last user has gone.

    It returns with the gate still held, so that nobody can join while the servers are being stopped.
    """
    while True:
        if gate.try_acquire():
            if users.is_free():
                return
            for server in servers:
                if not server.running:
                    server.start()
            gate.release()
        time.sleep(_WATCH_SECONDS)


def _report(message: str) -> None:
    """Tell the command that started us, if it still lives, and close the pipe that it waits on."""
    with suppress(BrokenPipeError):
        os.write(sys.stdout.fileno(), message.encode(errors="replace"))
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())


def _keep(home: Home, binaries: Binaries, alive: FileLock) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    os.ftruncate(alive.fd, 0)
    os.write(alive.fd, str(os.getpid()).encode())
    # `alive` is listed last so that it is released before the gate. Whoever takes the gate next must see
    # that there is no keeper.
    with FileLock.open(home.gate_lock) as gate, FileLock.open(home.users_lock) as users, alive:
        servers = home.servers(binaries)
        try:
            home.choose_ports()
            servers = home.servers(binaries)
            _start_servers(servers)
            home.ready_mark.touch()
            _report(_READY)
            _watch(servers, gate, users)
        except ServerError as error:
            _report(error.message)
        finally:
            stop_servers(home, servers)
        # Exit with the locks still held, and let the kernel free them. The last user waits for them, and so
        # doesn't return while this process still exists.
        os._exit(0)


if __name__ == "__main__":
    folder, temporal, redis, lock = sys.argv[1:]
    _keep(Home(folder), Binaries(Path(temporal), Path(redis)), FileLock(int(lock)))
