"""One Temporal dev server and one Redis as operating-system processes. Every method blocks."""

from __future__ import annotations

import http.client
import json
import os
import random
import secrets
import signal
import socket
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, ClassVar, Self

from steadycrew.core.errors import ServerError
from steadycrew.worker.local.file_lock import POLL_SECONDS, FileLock, is_locked

HOST = "127.0.0.1"
START_SECONDS = 90
RETENTION_DAYS = 30

# These are below the ephemeral range, so that no outgoing connection takes a port while its server is down.
_PORTS = range(20_000, 32_000)

# Temporal's own rate limits, which are lifted below.
_RATE_LIMITS = (
    "frontend.rps",
    "frontend.namespaceRPS",
    "frontend.namespaceRPS.visibility",
    "frontend.namespaceCount",
    "frontend.persistenceMaxQPS",
    "history.rps",
    "history.persistenceMaxQPS",
    "matching.rps",
    "matching.persistenceMaxQPS",
    "system.visibilityPersistenceMaxReadQPS",
    "system.visibilityPersistenceMaxWriteQPS",
)
_DYNAMIC_CONFIG: dict[str, object] = {
    # The task queues are read 20 times a second by default, which adds 50 ms to each hop of a step.
    "history.transferProcessorMaxPollRPS": 1000,
    "history.timerProcessorMaxPollRPS": 1000,
    "history.visibilityProcessorMaxPollRPS": 1000,
    "system.enableActivityEagerExecution": True,
    # A backlog is served evenly between tenants, but only within each partition of a task queue. All four
    # are still read, since they may hold tasks from before.
    "matching.enableFairness": True,
    "matching.numTaskqueueWritePartitions": 1,
    # By default no timer or retry fires sooner than a second, to allow for clock skew between hosts.
    "history.timerProcessorMaxTimeShift": "10ms",
    **dict.fromkeys(_RATE_LIMITS, 100_000),
}

REDIS_SETTINGS = ("--appendonly", "yes", "--appendfsync", "always", "--maxmemory-policy", "noeviction")


def temporal_tuning() -> list[str]:
    """The `temporal server start-dev` flags that set its speed and limits."""
    return [f"--dynamic-config-value={key}={json.dumps(value)}" for key, value in _DYNAMIC_CONFIG.items()]


def port_is_free(port: int) -> bool:
    with socket.socket() as probe:
        # The servers set this option too, so a port in TIME_WAIT is free for them.
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, port))
        except OSError:
            return False
    return True


def free_ports(count: int) -> list[int]:
    # With the global random generator, processes that seed it alike would pick the same ports.
    candidates = random.SystemRandom().sample(_PORTS, 200 + count)
    found: list[int] = []
    while len(found) < count:
        if not candidates:
            raise ServerError(f"Found no free port on {HOST}. Check that this process may listen there.")
        if port_is_free(port := candidates.pop()):
            found.append(port)
    return found


class ServerProcess(ABC):
    """A server whose data, log and pid file are in `folder`.

    The server itself holds a lock on its pid file. So any process can tell that it is alive and stop it,
    also after its parent has died, and a pid that the system has reused is never signalled.
    """

    name: ClassVar[str]
    # How long the server gets to exit after SIGTERM, before it is killed.
    grace_seconds: ClassVar[float]

    def __init__(self, binary: Path, folder: Path, *ports: int) -> None:
        self.binary = binary
        self.folder = folder.absolute()
        self.ports = ports
        self.log = self.folder / f"{self.name}.log"
        self._pid_file = self.folder / f"{self.name}.pid"
        self._child: subprocess.Popen[bytes] | None = None

    @property
    def running(self) -> bool:
        return self._child_runs() or is_locked(self._pid_file)

    @property
    def pid(self) -> int | None:
        if self._child and self._child_runs():
            return self._child.pid
        with suppress(FileNotFoundError, ValueError):
            return int(self._pid_file.read_text()) if self.running else None
        return None

    def start(self) -> None:
        """Launch the server, unless it is running already, and wait until it answers."""
        self.launch()
        self.wait_ready()

    def launch(self) -> None:
        """Like `start`, without the wait, so that several servers can start at the same time."""
        if self.running:
            return
        for port in self.ports:
            if not port_is_free(port):
                raise ServerError(f"{self.name} can't start: port {port} is taken. Stop what listens there.")
        try:
            self._spawn()
        except OSError as error:
            raise ServerError(
                f"{self.name} can't start: {error}. "
                f"Check that {self.binary} runs and that {self.folder} is writable."
            ) from error

    def wait_ready(self, timeout: float = START_SECONDS) -> None:
        if not _wait_for(lambda: not self.running or self._answers(), timeout):
            self.kill()
            raise self._failure(f"did not answer within {timeout:g} s")
        if not self.running:
            raise self._failure("exited as it started")

    def stop(self) -> None:
        self._signal(signal.SIGTERM)
        if not _wait_for(lambda: not self.running, self.grace_seconds):
            self.kill()

    def kill(self) -> None:
        """`kill -9`. Both servers sync each write before they confirm it, so no confirmed write is lost."""
        self._signal(signal.SIGKILL)
        _wait_for(lambda: not self.running, 10)

    def restart(self) -> None:
        self.stop()
        self.start()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    @abstractmethod
    def _prepare(self) -> list[str]:
        """Write what the server needs in its folder, and return its arguments."""

    @abstractmethod
    def _answers(self) -> bool: ...

    def _spawn(self) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self.log.exists():
            self.log.replace(self.log.with_suffix(".previous.log"))
        with FileLock.open(self._pid_file) as lock, self.log.open("wb") as log:
            if not _wait_for(lock.try_acquire, 2):
                raise ServerError(f"Another {self.name} uses {self.folder}. Stop it, or use another folder.")
            os.ftruncate(lock.fd, 0)
            self._child = subprocess.Popen(
                [self.binary, *self._prepare()],
                cwd=self.folder,
                env={**os.environ, "LC_ALL": "C"},  # Redis exits if the user's locale isn't installed.
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[lock.fd],
                start_new_session=True,  # Ctrl-C in the terminal must not reach the server.
                umask=0o077,
            )
            os.write(lock.fd, str(self._child.pid).encode())

    def _child_runs(self) -> bool:
        return self._child is not None and self._child.poll() is None

    def _signal(self, number: int) -> None:
        if pid := self.pid:
            # Signal the whole process group: the program may be a wrapper script, and Redis forks to
            # compact its file.
            with suppress(ProcessLookupError):
                os.killpg(pid, number)

    def _failure(self, what: str) -> ServerError:
        lines = self.log.read_text(errors="replace").strip().splitlines()[-5:] if self.log.exists() else []
        return ServerError(
            "\n  ".join([f"{self.name} ({self.binary}) {what}. The end of {self.log}:", *lines])
            + f"\nFix that, or move {self.folder} away to start without its data."
        )


class TemporalServer(ServerProcess):
    """Temporal's dev server and its UI, on a SQLite file."""

    name = "temporal"
    # It has synced every write. Given time, it would only wait for its own long polls to end.
    grace_seconds = 0

    def __init__(self, binary: Path, folder: Path, *, port: int, ui_port: int, http_port: int) -> None:
        super().__init__(binary, folder, port, ui_port, http_port)
        self.port = port
        self.ui_port = ui_port
        self.http_port = http_port
        self.address = f"{HOST}:{port}"
        self.ui_url = f"http://{HOST}:{ui_port}"
        self._database = self.folder / "temporal.db"
        # This file exists until the server has answered for the first time on a new database.
        self._unfinished = self.folder / "temporal.unfinished"

    def wait_ready(self, timeout: float = START_SECONDS) -> None:
        super().wait_ready(timeout)
        self._unfinished.unlink(missing_ok=True)

    def _prepare(self) -> list[str]:
        # The server creates its tables only if the database file is absent. If its first start was cut short,
        # the file may lack some, and has to be deleted.
        if self._unfinished.exists():
            for part in self.folder.glob(f"{self._database.name}*"):
                part.unlink()
        if not self._database.exists():
            self._unfinished.touch()
        return [
            "server",
            "start-dev",
            f"--ip={HOST}",
            f"--port={self.port}",
            f"--ui-port={self.ui_port}",
            f"--http-port={self.http_port}",
            f"--db-filename={self._database.name}",
            "--sqlite-pragma=journal_mode=WAL",
            "--sqlite-pragma=synchronous=FULL",
            *temporal_tuning(),
        ]

    def _answers(self) -> bool:
        """Whether the server and its UI answer. This also sets the namespace's retention."""
        namespace = "/api/v1/namespaces/default"
        try:
            retention = _request(self.http_port, namespace)["config"]["workflowExecutionRetentionTtl"]
            # The dev server has no flag for this. Its default of one day is less than the time for which a
            # failed turn can be retried.
            if float(retention.removesuffix("s")) < (seconds := RETENTION_DAYS * 86_400):
                update = {"config": {"workflowExecutionRetentionTtl": f"{seconds}s"}}
                _request(self.http_port, f"{namespace}/update", update)
            socket.create_connection((HOST, self.ui_port), timeout=2).close()
        except (OSError, http.client.HTTPException):
            return False
        return True


class RedisServer(ServerProcess):
    """Redis with a password, an append-only file synced on every write, and no eviction."""

    name = "redis"
    grace_seconds = 10

    def __init__(self, binary: Path, folder: Path, *, port: int) -> None:
        super().__init__(binary, folder, port)
        self.port = port
        # The password goes in a config file, because every user of the machine can read a command line.
        self.password_file = self.folder / "redis-password.conf"

    @property
    def password(self) -> str:
        """The password, which is generated when the server first starts."""
        return self.password_file.read_text().removeprefix("requirepass").strip()

    @property
    def url(self) -> str:
        return f"redis://:{self.password}@{HOST}:{self.port}/0"

    def _prepare(self) -> list[str]:
        self.password_file.touch(mode=0o600)
        self.password_file.chmod(0o600)
        if not self.password:
            self.password_file.write_text(f"requirepass {secrets.token_hex(24)}\n")
        address = ["--bind", HOST, "--port", str(self.port)]
        return [str(self.password_file), *address, "--save", "", *REDIS_SETTINGS]

    def _answers(self) -> bool:
        try:
            with socket.create_connection((HOST, self.port), timeout=2) as link, link.makefile("rb") as lines:
                # Redis accepts AUTH while it still loads its file, but not PING.
                link.sendall(f"AUTH {self.password}\r\nPING\r\n".encode())
                return lines.readline() + lines.readline() == b"+OK\r\n+PONG\r\n"
        except OSError:
            return False


def _request(port: int, path: str, body: object = None) -> Any:
    # This avoids urllib, which would send the request through the user's HTTP proxy.
    with closing(http.client.HTTPConnection(HOST, port, timeout=5)) as connection:
        connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
        response = connection.getresponse()
        if response.status != 200:
            raise http.client.HTTPException(f"{path}: {response.status}")
        return json.load(response)


def _wait_for(condition: Callable[[], bool], timeout: float) -> bool:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(POLL_SECONDS)
    return True
