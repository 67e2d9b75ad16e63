"""The worker processes of a run. Each reaches each server through a proxy of its own."""

import asyncio
import itertools
import signal
import time
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass

from tests.chaos import versions
from tests.chaos.ledger import Lapse
from tests.support.forks import start_steadycrew
from tests.support.lab import clean_environment
from tests.support.proxy import HOST, Proxy


@dataclass
class _Worker:
    process: asyncio.subprocess.Process
    proxies: dict[str, Proxy]
    serving: bool = False


class Workers:
    """`code` is the checkout that they import steadycrew from, or None to fork them with this one imported.

    One that dies by itself is replaced.
    """

    def __init__(self, temporal, redis, folder, ledger, code, variables):
        self.version = 1
        self._temporal = temporal
        self._redis = redis
        self._folder = folder
        self._ledger = ledger
        self._code = code
        self._variables = variables
        self._numbers = itertools.count()
        self._live: dict[str, _Worker] = {}
        self._processes = []
        self._watchers = []
        self._proxies = AsyncExitStack()

    @property
    def names(self):
        return list(self._live)

    async def add(self):
        """Start a worker of the current version, and wait until it serves."""
        name = f"worker-{next(self._numbers)}"
        worker = self._live[name] = await self._launch(name)
        if b"crews" not in await worker.process.stdout.readline():
            # A poison turn can kill a worker before it has said that it serves. Nothing else should.
            poisoned = any(attempt.worker == name for attempt in self._ledger.attempts())
            assert poisoned, (self._folder / f"{name}.log").read_text()
        worker.serving = True
        self._watchers.append(asyncio.create_task(self._replace_if_it_dies(name, worker)))

    async def kill(self, name):
        process = self._live.pop(name).process
        process.kill()
        self._note_death(name, None)
        await process.wait()

    async def drain(self, name):
        """SIGTERM, as in a deploy. It is no lapse: the worker has time to finish what it began."""
        process = self._live.pop(name).process
        process.terminate()
        self._ledger.exits[name] = (time.time(), None)
        await process.wait()

    @contextmanager
    def frozen(self, name, *, by_itself=False):
        """A worker that is about to stop itself gets no SIGSTOP, or it would stop again when it wakes."""
        process = self._live[name].process
        with self._lapse(name, "frozen"):
            if not by_itself:
                process.send_signal(signal.SIGSTOP)
            yield
            process.send_signal(signal.SIGCONT)

    @contextmanager
    def cut_off(self, name, server, *, silently):
        proxy = self._live[name].proxies[server]
        with self._lapse(name, f"without {server}"):
            proxy.black_hole() if silently else proxy.cut()
            yield
            proxy.heal()

    async def all_serving(self, count):
        while sum(worker.serving for worker in self._live.values()) < count:
            await asyncio.sleep(0.1)

    async def close(self):
        for watcher in self._watchers:
            watcher.cancel()
        await asyncio.gather(*self._watchers, return_exceptions=True)
        for process in self._processes:
            if process.returncode is None:
                process.kill()
            await process.wait()
        await self._proxies.aclose()

    async def _launch(self, name):
        crew = self._folder / f"crew-{self.version}"
        if not crew.exists():
            versions.write_crew(self.version, crew, waits=bool(self._variables["CHAOS_WAITS"]))
        temporal = await self._proxies.enter_async_context(Proxy(self._temporal.port))
        redis = await self._proxies.enter_async_context(Proxy(self._redis.port))
        env = clean_environment(
            TEMPORAL_ADDRESS=f"{HOST}:{temporal.port}",
            REDIS_URL=self._redis.url.replace(f":{self._redis.port}/", f":{redis.port}/"),
            CHAOS_WORKER=name,
            CHAOS_VERSION=str(self.version),
            **self._variables,
        )
        if self._code:  # This also makes it start from cold.
            env["PYTHONPATH"] = str(self._code)
        with (self._folder / f"{name}.log").open("w") as log:
            process = await start_steadycrew(
                "worker",
                crew,
                "--json",
                cwd=self._folder,
                env=env,
                stdout=asyncio.subprocess.PIPE,
                stderr=log,
            )
        self._processes.append(process)
        return _Worker(process, {"temporal": temporal, "redis": redis})

    async def _replace_if_it_dies(self, name, worker):
        code = await worker.process.wait()
        if self._live.pop(name, None):
            self._note_death(name, code)
            await self.add()

    def _note_death(self, name, code):
        now = time.time()
        self._ledger.lapses.append(Lapse(name, "dead", now, now))
        self._ledger.exits[name] = (now, code)

    @contextmanager
    def _lapse(self, name, kind):
        self._ledger.lapses.append(lapse := Lapse(name, kind, time.time()))
        yield
        lapse.ended = time.time()
