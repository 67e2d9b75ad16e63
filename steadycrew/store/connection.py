"""A connection to Redis or Redis Cluster that encrypts what it stores, and outlasts outages."""

from __future__ import annotations

import asyncio
import hashlib
import math
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, Protocol
from urllib.parse import urlsplit

import structlog
from redis import exceptions

from steadycrew.core.errors import EncryptionError, ServerError, UsageError
from steadycrew.core.keyring import Keyring
from steadycrew.core.secrets import describe
from steadycrew.store.batches import Request, submit
from steadycrew.store.cancels import keeping_cancels
from steadycrew.store.clients import REPLY_SECONDS, close_idle, for_commands, for_notices
from steadycrew.store.sealing.arguments import Sealer
from steadycrew.store.sealing.replies import gives_names, opened, passes_over_damage
from steadycrew.store.streams.readers import StreamReaders
from steadycrew.store.transient import is_transient, remedy_for

log = structlog.get_logger("steadycrew")

# Lua that many scripts start with. It sets `now` to the server's time, in seconds since the epoch.
NOW = "local clock = redis.call('TIME'); local now = clock[1] + clock[2] / 1e6\n"

_FEW_CONNECTIONS = 8
_FIRST_BACKOFF_SECONDS = 0.05
_MAX_BACKOFF_SECONDS = 1.0
_WARN_AFTER_SECONDS = 1.0
_WARN_EVERY_SECONDS = 15.0
# This long after an outage, every command that it held up, in any process, has been sent again.
_RECOVERY_SECONDS = 3 * _MAX_BACKOFF_SECONDS

_low_priority_after_outage: ContextVar[bool] = ContextVar(
    "steadycrew_low_priority_after_outage", default=False
)
_on_few_connections: ContextVar[bool] = ContextVar("steadycrew_on_few_connections", default=False)


@contextmanager
def low_priority_after_outage() -> Iterator[None]:
    """After an outage, commands in this block wait until the commands that it held up have gone through.

    Leases run out during an outage, even those of attempts that are alive. This gives such an attempt the
    time to renew its lease before a new attempt asks for it.
    """
    token = _low_priority_after_outage.set(True)
    try:
        yield
    finally:
        _low_priority_after_outage.reset(token)


@contextmanager
def on_few_connections() -> Iterator[None]:
    """Commands in this block take turns on a few connections, with those of all other such blocks.

    It is for what readers of events look up. A thousand of them may join at once, as after a restart.
    """
    token = _on_few_connections.set(True)
    try:
        yield
    finally:
        _on_few_connections.reset(token)


@cache
def _sha(script: str) -> str:
    return hashlib.sha1(script.encode(), usedforsecurity=False).hexdigest()


class KeyChecks(Protocol):
    """See `KeyUse`, which makes these checks over the connection itself."""

    async def check(self) -> object: ...

    async def before_writing(self) -> None: ...


class Connection:
    """Any command may be sent more than once, since a lost reply looks the same as a lost request.

    Each value that is sent is encrypted unless it is marked as `Clear`, and each that comes back is opened.
    """

    # The `Store` that has this connection sets it.
    key_checks: KeyChecks | None = None

    def __init__(self, url: str, keyring: Keyring, *, cluster: bool, outage_timeout: float | None) -> None:
        self.keyring = keyring
        # The host and port without the password, for messages.
        self.address = urlsplit(url).netloc.rpartition("@")[2]
        # This rises whenever Redis may have restarted or failed over, and so may have lost its newest
        # writes. Compare it before and after a series of writes to learn whether to repeat them.
        self.interruptions = 0
        self.url = url
        self.is_cluster = cluster
        self._outage_timeout = outage_timeout
        self._redis = for_commands(url, cluster=cluster)
        self._few_connections = asyncio.Semaphore(_FEW_CONNECTIONS)
        self.streams = StreamReaders(self._read_streams, for_notices(url))
        self._scripts_run: set[str] = set()
        self._in_outage = False
        self._outage_ended_at = -math.inf
        self._warned_at = -math.inf

    @classmethod
    async def open(cls, url: str, *, outage_timeout: float | None) -> Connection:
        keyring = Keyring.from_environment()
        try:
            probe = cls(url, keyring, cluster=False, outage_timeout=0)
        except ValueError as error:
            raise UsageError(f"REDIS_URL must look like redis://host:6379/0 ({describe(error)}).") from None
        try:
            cluster = await probe._is_cluster()
        finally:
            await probe.close()
        try:
            return cls(url, keyring, cluster=cluster, outage_timeout=outage_timeout)
        except exceptions.RedisClusterException as error:
            raise UsageError(
                f"REDIS_URL is a Redis Cluster, so it must look like redis://host:6379/0 ({describe(error)})."
            ) from None

    async def _is_cluster(self) -> bool:
        if info := await self.report("INFO", "cluster"):
            return bool(info.get("cluster_enabled"))
        try:  # Some hosts refuse INFO.
            return bool(await self.do("CLUSTER", "SLOTS"))
        except exceptions.ResponseError:
            return False

    def clone(self) -> Connection:
        """A new connection to the same server, with pools of its own. Another event loop needs one."""
        timeout = self._outage_timeout
        return Connection(self.url, self.keyring, cluster=self.is_cluster, outage_timeout=timeout)

    async def close(self) -> None:
        await self.streams.close()
        await self._redis.aclose()

    async def do(self, *command: Any) -> Any:
        return (await self.many([command]))[0]

    async def many(self, commands: Sequence[Sequence[Any]]) -> list[Any]:
        """Send the commands in one pipeline. They are not a transaction."""
        if not commands:
            return []
        sealer = Sealer(self.keyring)
        sealed = [sealer.command(command) for command in commands]
        answers = await submit(Request(sealed, sealer.has_content), self._send)
        return [await self._opened(*pair) for pair in zip(answers, commands, strict=True)]

    async def lua(self, script: str, keys: Sequence[str], *args: Any) -> Any:
        sealer = Sealer(self.keyring)
        command = ("EVALSHA", _sha(script), len(keys), *keys, *map(sealer.argument, args))
        (answer,) = await submit(Request([command], sealer.has_content, script), self._send)
        self._scripts_run.add(script)
        return await self._opened(answer, ("EVAL", f"{keys[0].partition('}')[0]}}}:*"))

    async def as_stored(self, *command: Any) -> Any:
        """Nothing is encrypted or opened. Only the code of encryption itself may use this."""
        return await self._with_retries(lambda: self._redis.execute_command(*command), self._outage_timeout)

    async def report(self, *command: str) -> dict[str, Any]:
        """The answer to INFO or CONFIG GET. It is empty if the host refuses the command."""
        try:
            answer = await self.do(*command)
        except exceptions.ResponseError:
            return {}
        # A cluster may give one answer for each node. The first then stands for all.
        if self.is_cluster and answer and all(isinstance(value, dict) for value in answer.values()):
            return dict(next(iter(answer.values())))
        return dict(answer)

    def note_outage(self) -> None:
        """Note the end of an outage that another connection saw. This one may have been idle during it."""
        self._outage_ended_at = time.monotonic()

    async def _send(self, requests: Sequence[Request]) -> list[list[Any]]:
        """In one pipeline. If any command in it fails, all the requests are sent again, one after another."""
        if self.key_checks and any(request.has_content for request in requests):
            await self.key_checks.before_writing()
        if len(requests) > 1:
            commands = [command for request in requests for command in request.commands]
            # A cluster's pipeline would send a redirected command again by itself, and so out of order.
            options = {"allow_redirections": False} if self.is_cluster else {}
            answers = await self._answers_or_errors(commands, self._outage_timeout, **options)
            if not any(isinstance(answer, Exception) for answer in answers):
                return [[answers.pop(0) for _ in request.commands] for request in requests]
        return [await self._send_alone(request) for request in requests]

    async def _send_alone(self, request: Request) -> list[Any]:
        first, *others = commands = request.commands
        if others:
            return list(await self._with_retries(lambda: self._pipeline(commands), self._outage_timeout))
        try:
            return [await self.as_stored(*first)]
        except exceptions.NoScriptError:
            if request.script in self._scripts_run:  # Redis has forgotten it, as it does when it restarts.
                self.interruptions += 1
            return [await self.as_stored("EVAL", request.script, *first[2:])]

    async def _opened(self, answer: Any, command: Sequence[Any]) -> Any:
        if gives_names(command[0]):
            return answer
        try:
            return opened(self.keyring, answer)
        except EncryptionError as error:
            cause = error.message
        if self.key_checks:  # If a key that is in use is missing, that is the true cause.
            await self.key_checks.check()
        message = f"Redis has a value under {command[1]} that can't be read. {cause}"
        if not passes_over_damage.get():
            raise EncryptionError(message)
        log.error("passed over a value", error=message)
        return opened(self.keyring, answer, skip_damaged=True)

    async def _pipeline(self, commands: Sequence[Sequence[Any]], **options: bool) -> Any:
        pipeline = self._redis.pipeline(transaction=False)
        for command in commands:
            pipeline.execute_command(*command)
        return await pipeline.execute(**options)

    async def _answers_or_errors(
        self, commands: Sequence[Sequence[Any]], timeout: float | None, **options: bool
    ) -> list[Any]:
        async def send() -> Any:
            answers = await self._pipeline(commands, raise_on_error=False, **options)
            for answer in answers:
                if isinstance(answer, Exception) and is_transient(answer):
                    raise answer
            return answers

        return list(await self._with_retries(send, timeout))

    async def _read_streams(self, commands: Sequence[Sequence[Any]]) -> list[Any]:
        """Like `many`, but it outlasts any outage, and returns the exception of a command that fails."""

        async def open_page(page: Any, command: Sequence[Any]) -> Any:
            try:
                return await self._opened(page, command)
            except EncryptionError as error:
                return error

        pages = await self._answers_or_errors(commands, None) if commands else []
        return [await open_page(*pair) for pair in zip(pages, commands, strict=True)]

    async def _send_in_turn(self, send: Callable[[], Awaitable[Any]]) -> Any:
        # The time limit covers the wait in line, which a silent server would make very long.
        async with asyncio.timeout(REPLY_SECONDS), self._few_connections:
            return await send()

    async def _with_retries(self, send: Callable[[], Awaitable[Any]], timeout: float | None) -> Any:
        """Retry transient errors with exponential backoff, and raise `ServerError` after `timeout`."""
        began = time.monotonic()
        backoff = 0.0  # The first retry is immediate.
        while True:
            try:
                with keeping_cancels():
                    if _low_priority_after_outage.get():
                        await self._wait_for_delayed_commands()
                    answer = await (self._send_in_turn(send) if _on_few_connections.get() else send())
            except Exception as error:
                if not is_transient(error):
                    raise
                cause = describe(error)
                if isinstance(error, exceptions.ReadOnlyError) or "READONLY " in cause:
                    # After a failover the address leads to the new primary, but the connections that are
                    # open still lead to the old one, which is now a replica.
                    await close_idle(self._redis)
            else:
                self._note_answer()
                return answer
            self._note_failure(cause, began)
            if timeout is not None and time.monotonic() - began >= timeout:
                raise ServerError(f"Can't use Redis at {self.address} ({cause}). {remedy_for(cause)}")
            await asyncio.sleep(backoff)
            backoff = min(2 * backoff, _MAX_BACKOFF_SECONDS) if backoff else _FIRST_BACKOFF_SECONDS

    async def _wait_for_delayed_commands(self) -> None:
        while self._in_outage or time.monotonic() < self._outage_ended_at + _RECOVERY_SECONDS:
            await self._redis.ping()
            self._note_answer()
            await asyncio.sleep(self._outage_ended_at + _RECOVERY_SECONDS - time.monotonic())

    def _note_failure(self, cause: str, first_sent_at: float) -> None:
        self._in_outage = True
        self.interruptions += 1
        now = time.monotonic()
        if now - first_sent_at > _WARN_AFTER_SECONDS and now - self._warned_at > _WARN_EVERY_SECONDS:
            self._warned_at = now
            log.warning("waiting for Redis", address=self.address, cause=cause)

    def _note_answer(self) -> None:
        if self._in_outage:
            self._in_outage = False
            self._outage_ended_at = time.monotonic()
