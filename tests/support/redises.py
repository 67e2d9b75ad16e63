"""Redis servers of a test's own, to break: one node, a cluster, and a proxy that loses replies."""

import asyncio
import os
import re
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import redis.asyncio

from steadycrew.worker.local.binaries import find_binaries
from steadycrew.worker.local.processes import HOST, RedisServer, free_ports
from tests.support.lab import eventually

_SLOTS = 16384
_WRITE = re.compile(rb"\r\n(EVAL|EVALSHA|SET|HSET|HSETNX|HDEL|SADD|SREM|ZADD|ZREM|XADD|RPUSH|DEL)\r\n")


class OwnRedis(RedisServer):
    def __init__(self, binary, folder, port, settings):
        super().__init__(binary, folder, port=port)
        self._settings = [str(part) for part in settings]
        folder.mkdir(parents=True)
        # The nodes of a cluster must share their password.
        self.password_file.write_text("requirepass for-tests\n")

    def _prepare(self):
        return [*super()._prepare(), *self._settings]

    @property
    def _log(self):
        return next(self.folder.glob("appendonlydir/*.incr.aof"))

    def moment(self):
        """A point in time to go back to."""
        return self._log.stat().st_size

    async def go_back_to(self, moment):
        """Crash, and come back without the writes since then, as after a failover to a replica that lags."""
        self.kill()
        os.truncate(self._log, moment)
        await asyncio.to_thread(self.start)

    async def do(self, *command):
        async with redis.asyncio.from_url(self.url, decode_responses=True, protocol=2) as client:
            return await client.execute_command(*command)


@asynccontextmanager
async def own_redis(folder, *settings):
    server = OwnRedis((await find_binaries()).redis, folder, free_ports(1)[0], settings)
    try:
        await asyncio.to_thread(server.start)
        yield server
    finally:
        server.kill()


@asynccontextmanager
async def redis_cluster(folder, size=3):
    async with AsyncExitStack() as stack:
        nodes = []
        for number in range(size):
            (bus,) = free_ports(1)
            settings = ("--cluster-enabled", "yes", "--cluster-port", bus)
            node = await stack.enter_async_context(own_redis(folder / f"node-{number}", *settings))
            slots = (_SLOTS * number // size, _SLOTS * (number + 1) // size - 1)
            await node.do("CLUSTER", "ADDSLOTSRANGE", *slots)
            for other in nodes:
                await other.do("CLUSTER", "MEET", HOST, node.port, bus)
            nodes.append(node)

        async def formed():
            return all(["cluster_state:ok" in await node.do("CLUSTER", "INFO") for node in nodes])

        await eventually(formed)
        yield nodes


async def subscriptions(nodes, count):
    """Whether that many streams of events are being followed."""
    return sum([len(await node.do("PUBSUB", "CHANNELS", "*:events")) for node in nodes]) == count


async def most_connections(nodes):
    """The highest number of clients that any of the nodes has, besides the one that asks."""
    return max([(await node.do("INFO", "clients"))["connected_clients"] for node in nodes]) - 1


class LossyProxy:
    """Lets Redis carry out every write, and hangs up instead of passing on its first reply.

    New connections go to `server`, which a test may change.
    """

    def __init__(self, server):
        self.lost = 0
        self.server = server
        self._unanswered = set()

    async def __aenter__(self):
        self._listener = await asyncio.start_server(self._serve, HOST, 0)
        port = self._listener.sockets[0].getsockname()[1]
        self.url = self.server.url.replace(f":{self.server.port}/", f":{port}/")
        return self

    async def __aexit__(self, *_):
        self._listener.close()

    async def _serve(self, from_client, to_client):
        from_redis, to_redis = await asyncio.open_connection(HOST, self.server.port)
        losing = False

        async def requests():
            nonlocal losing
            while request := await from_client.read(2**20):
                if _WRITE.search(request):
                    self._unanswered ^= {request}
                    losing = request in self._unanswered
                to_redis.write(request)

        async def replies():
            while reply := await from_redis.read(2**20):
                if losing:
                    self.lost += 1
                    return
                to_client.write(reply)

        async def until_closed(direction):
            with suppress(ConnectionError):
                await direction
            to_client.close()
            to_redis.close()

        await asyncio.gather(until_closed(requests()), until_closed(replies()))
