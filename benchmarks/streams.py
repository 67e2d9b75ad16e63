"""What open event streams cost the server, and whether they slow each other down."""

import asyncio
import json
import resource
import time
from dataclasses import dataclass, field
from functools import partial
from statistics import quantiles
from urllib.parse import urlsplit

import aiohttp
import psutil
import redis.asyncio

from benchmarks.measures import Bench, run_all, show
from benchmarks.waiting import running, write_crew

_CREW = "streams"
_FEW = 10
_IDLE_SECONDS = 20


@dataclass
class _Stream:
    turn_id: str
    event_ids: list[str] = field(default_factory=list)
    last_type: str = ""
    is_waiting: asyncio.Event = field(default_factory=asyncio.Event)
    # For each event after the wait, the milliseconds from when Redis stored it until it arrived.
    delays: list[float] = field(default_factory=list)

    async def read(self, http: aiohttp.ClientSession) -> None:
        async with http.get(f"/v1/turns/{self.turn_id}/events", raise_for_status=True) as response:
            async for line in response.content:
                if line.startswith(b"data:"):
                    self._note(json.loads(line.removeprefix(b"data:")), time.time() * 1000)

    def _note(self, event: dict[str, str], arrived_at: float) -> None:
        self.event_ids.append(event["id"])
        self.last_type = event["type"]
        if self.is_waiting.is_set():
            # An id starts with Redis's time, rounded down to the millisecond.
            self.delays.append(arrived_at - (int(event["id"].partition("-")[0]) + 0.5))
        elif event["type"] == "wait":
            self.is_waiting.set()


class _Streams:
    """Streams that are held open, each on a turn of its own that waits for a delivery."""

    def __init__(self, bench: Bench, http: aiohttp.ClientSession, tasks: asyncio.TaskGroup) -> None:
        self._bench, self._http, self._tasks = bench, http, tasks
        self.reading: dict[str, tuple[_Stream, asyncio.Task[None]]] = {}

    async def open(self) -> str:
        stream = _Stream((await self._bench.client.send(_CREW, "Fetch")).turn_id)
        self.reading[stream.turn_id] = stream, self._tasks.create_task(stream.read(self._http))
        await stream.is_waiting.wait()
        return stream.turn_id

    async def finish(self, turn_id: str) -> list[float]:
        """Let the turn end, check that its stream had every event once and in order, and give the delays."""
        stream, task = self.reading.pop(turn_id)
        await self._bench.client.deliver(_CREW, turn_id, "A page")
        await task
        stored = [event.id async for event in self._bench.client.turn(turn_id).events(follow=False)]
        assert (stream.event_ids, stream.last_type) == (stored, "done"), f"{turn_id} lost events"
        return stream.delays

    async def open_up_to(self, count: int) -> None:
        await run_all([self.open] * (count - len(self.reading)))

    async def finish_down_to(self, count: int) -> None:
        await run_all([partial(self.finish, turn_id) for turn_id in list(self.reading)[count:]])

    async def delays(self, turns: int) -> list[float]:
        """Run turns one at a time, beside the streams that are open."""
        found = []
        for _ in range(turns):
            turn_id = await self.open()
            await asyncio.sleep(0.1)
            found += await self.finish(turn_id)
        return found


async def _show_idle_cost(bench: Bench, server: psutil.Process, count: int) -> None:
    url = bench.environment["REDIS_URL"]
    await asyncio.sleep(6)  # By now every stream is due for its check with Temporal.
    async with redis.asyncio.from_url(url) as counter:
        commands = -(await counter.info("stats"))["total_commands_processed"]
        server.cpu_percent()
        await asyncio.sleep(_IDLE_SECONDS)
        cpu = server.cpu_percent()
        commands += (await counter.info("stats"))["total_commands_processed"]
    print(f"  With {count:,} idle streams:")
    show({"server's Redis connections": _connections(server, url)}, "")
    show({"server's memory": server.memory_info().rss / 1e6}, "MB")
    show({"server's CPU": cpu}, "% of a core")
    show({"all commands to Redis": commands / _IDLE_SECONDS}, "a second")


def _connections(process: psutil.Process, url: str) -> int:
    return sum(bool(one.raddr) and one.raddr.port == urlsplit(url).port for one in process.net_connections())


async def streams(bench: Bench) -> None:
    """1,000 open event streams on one server process"""
    many, turns = max(bench.size(1000), _FEW), bench.size(40)
    # Each stream is a socket, here and in the server, which inherits this limit.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4 * many)), hard))
    async with (
        running(bench, "worker", "--scripted", str(write_crew(bench, _CREW, "wait"))),
        running(bench, "serve", "--port", "0", "--rate-limit", "0") as (server, announced),
        aiohttp.ClientSession(
            announced["url"],
            headers={"Authorization": f"Bearer {announced['token']}"},
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(),
        ) as http,
        asyncio.TaskGroup() as tasks,
    ):
        held = _Streams(bench, http, tasks)
        await held.open_up_to(_FEW)
        await held.delays(3)  # To warm up.
        await _show_idle_cost(bench, server, _FEW)
        with_few = await held.delays(turns)

        await held.open_up_to(many)
        await _show_idle_cost(bench, server, many)
        with_many = await held.delays(2 * turns)

        # The few are measured before and after the many, so that a drift of the machine cancels out.
        await held.finish_down_to(_FEW)
        with_few += await held.delays(turns)
        await held.finish_down_to(0)
        print(f"  All {many:,} streams had every event, through `done`.")
        show({"Redis connections at the end": _connections(server, bench.environment["REDIS_URL"])}, "")

    for name, percent in (("median", 50), ("95th percentile", 95)):
        few_ms, many_ms = (quantiles(delays, n=100)[percent - 1] for delays in (with_few, with_many))
        print(f"  An event's delay, {name} of {len(with_many)}:")
        show({f"beside {_FEW} streams": few_ms, f"beside {many:,} streams": many_ms}, "ms")
        print(f"  many / few: {many_ms / few_ms:.3g}")
