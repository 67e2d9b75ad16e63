"""The processes of a run: Temporal, Redis and the workers."""

import asyncio
import sys
import time
from contextlib import asynccontextmanager
from pathlib import Path

from steadycrew.worker.binaries import find_binaries
from steadycrew.worker.processes import RedisServer, TemporalServer, free_ports
from tests.support.lab import clean_environment

CREW = Path(__file__).with_name("crew")


class Stage:
    def __init__(self, binaries, folder, variables):
        port, ui_port, http_port, redis_port = free_ports(4)
        self.temporal = TemporalServer(
            binaries.temporal, folder / "temporal", port=port, ui_port=ui_port, http_port=http_port
        )
        self.redis = RedisServer(binaries.redis, folder / "redis", port=redis_port)
        self.workers = {}
        self.deaths = {}
        self._folder = folder
        self._variables = variables

    async def add_worker(self):
        name = f"worker-{len(self.workers) + len(self.deaths)}"
        env = clean_environment(
            TEMPORAL_ADDRESS=self.temporal.address,
            REDIS_URL=self.redis.url,
            CHAOS_WORKER=name,
            **self._variables,
        )
        log = self._folder / f"{name}.log"
        with log.open("w") as file:
            command = [sys.executable, "-m", "steadycrew", "worker", str(CREW), "--json"]
            self.workers[name] = process = await asyncio.create_subprocess_exec(
                *command, env=env, stdout=asyncio.subprocess.PIPE, stderr=file
            )
        assert b"crews" in await process.stdout.readline(), log.read_text()

    async def kill_worker(self, name):
        process = self.workers.pop(name)
        assert process.returncode is None, f"{name} had exited by itself: see {self._folder}/{name}.log"
        process.kill()
        self.deaths[name] = time.time()
        await process.wait()

    async def close(self):
        for process in self.workers.values():
            if process.returncode is None:
                process.kill()
            await process.wait()
        self.temporal.kill()
        self.redis.kill()


@asynccontextmanager
async def staged(folder, workers, **variables):
    stage = Stage(await find_binaries(), folder, variables)
    try:
        await asyncio.gather(asyncio.to_thread(stage.temporal.start), asyncio.to_thread(stage.redis.start))
        for _ in range(workers):
            await stage.add_worker()
        yield stage
    finally:
        await stage.close()
