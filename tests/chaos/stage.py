"""The processes of a run: Temporal, Redis and the workers."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import dataclass

from steadycrew.worker.local.binaries import find_binaries
from steadycrew.worker.local.processes import RedisServer, TemporalServer, free_ports
from tests.chaos.workers import Workers


@dataclass
class Stage:
    temporal: TemporalServer
    redis: RedisServer
    workers: Workers


@asynccontextmanager
async def staged(folder, ledger, worker_count, code, variables):
    binaries = await find_binaries()
    port, ui_port, http_port, redis_port = free_ports(4)
    temporal = TemporalServer(
        binaries.temporal, folder / "temporal", port=port, ui_port=ui_port, http_port=http_port
    )
    redis = RedisServer(binaries.redis, folder / "redis", port=redis_port)
    workers = Workers(temporal, redis, folder, ledger, code, variables)
    try:
        await asyncio.gather(asyncio.to_thread(temporal.start), asyncio.to_thread(redis.start))
        await asyncio.gather(*(workers.add() for _ in range(worker_count)))
        yield Stage(temporal, redis, workers)
    finally:
        await workers.close()
        temporal.kill()
        redis.kill()
