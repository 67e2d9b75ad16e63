"""The model and the workers as processes on loopback, and turns that are sent to them."""

import asyncio
import json
import re
import secrets
import socket
import sys
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx2
import psutil
import redis.asyncio

from benchmarks.measures import Bench
from benchmarks.streaming.model import FIRST_TOKEN_SECONDS, TOKEN, asking_for
from benchmarks.streaming.plain import at_once
from benchmarks.waiting import running
from steadycrew import SteadycrewError

AGENTS = {
    "llm": {"system_prompt": "Work", "tools": ["benchmarks.job:fetch"]},
    "graph": {"type": "graph", "graph": "benchmarks.streaming.plain:agent"},
}
_SUPERVISOR = {"type": "supervisor", "system_prompt": "Route"}
_GIVE_UP_SECONDS = 300


@dataclass(frozen=True)
class Outcome:
    turn_id: str
    seconds: float
    is_right: bool


@dataclass(frozen=True)
class WorkerProcess:
    """Its CPU and its memory include those of the processes that it has started."""

    process: psutil.Process
    metrics_url: str

    def cpu_ms(self) -> float:
        return 1000 * sum(one.cpu_times().user + one.cpu_times().system for one in self._family())

    def megabytes(self) -> float:
        return sum(one.memory_info().rss for one in self._family()) / 1e6

    async def heartbeats(self) -> int:
        return await self._metric(r'temporal_request(_total)?\{.*"RecordActivityTaskHeartbeat"')

    async def model_calls(self) -> int:
        return await self._metric("(temporal_)?steadycrew_model_calls")

    def _family(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    async def _metric(self, pattern: str) -> int:
        lines = (await _get(self.metrics_url)).splitlines()
        return sum(int(line.split()[-1]) for line in lines if re.match(pattern, line))


class Rig:
    def __init__(self, bench: Bench, stack: AsyncExitStack, model_url: str) -> None:
        self.workers: list[WorkerProcess] = []
        self._bench = bench
        self._stack = stack
        self._model_url = model_url
        # Crews of its own, since the polls of an earlier rig's dead workers could still take their tasks.
        self._prefix = f"streaming-{secrets.token_hex(3)}"
        self._files: list[Path] = []

    def write_crew(self, kind: str, *, routed: bool = True) -> str:
        """Returns its name. It is served by the workers that start later."""
        name, agents = f"{self._prefix}-{len(self._files)}", {"worker": AGENTS[kind]}
        if routed:
            agents = {"supervisor": _SUPERVISOR, "worker": AGENTS[kind] | {"return_direct": True}}
        model = {"name": "openai:mock", "base_url": self._model_url}
        self._files.append(self._bench.folder / f"{name}.yaml")
        self._files[-1].write_text(json.dumps({"name": name, "model": model, "agents": agents}))
        return name

    async def start_worker(self, *more_crews: Path) -> WorkerProcess:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        command = running(
            self._bench, "worker", *map(str, [*self._files, *more_crews]), f"--metrics={address}"
        )
        process, _ = await self._stack.enter_async_context(command)
        self.workers.append(WorkerProcess(process, f"http://{address}/metrics"))
        return self.workers[-1]

    async def plain_figures(self, count: int, tokens: int) -> Any:
        async with _module("plain", self._model_url, str(count), str(tokens)) as line:
            return json.loads(line)

    async def turns(self, crew: str, count: int, tokens: int) -> list[Outcome]:
        return await at_once(count, lambda: self._turn(crew, tokens))

    async def _turn(self, crew: str, tokens: int) -> Outcome:
        began, output = time.monotonic(), ""
        turn = await self._bench.client.send(crew, asking_for(tokens))
        with suppress(TimeoutError, SteadycrewError):
            output = (await asyncio.wait_for(turn.result(), _GIVE_UP_SECONDS)).output
        return Outcome(turn.turn_id, time.monotonic() - began, output.split() == (TOKEN * tokens).split())

    async def first_token_ms(self, crew: str) -> float:
        """From sending a turn to its first text, less the model's own wait."""
        began = time.monotonic()
        turn = await self._bench.client.send(crew, asking_for(1))
        await anext(event async for event in turn.events() if event.type == "text")
        waited = time.monotonic() - began
        await turn.result()
        return 1000 * (waited - FIRST_TOKEN_SECONDS)

    async def model_calls(self) -> int:
        """As the model counts them."""
        return int(await _get(self._model_url))

    async def redis_requests(self) -> int:
        """Those of every process, idle workers and the client among them."""
        async with redis.asyncio.from_url(self._bench.environment["REDIS_URL"]) as server:
            return int((await server.info("stats"))["total_reads_processed"])


@asynccontextmanager
async def new_rig(bench: Bench) -> AsyncIterator[Rig]:
    async with _module("model") as port, AsyncExitStack() as stack:
        yield Rig(bench, stack, f"http://127.0.0.1:{int(port)}/v1")


@asynccontextmanager
async def _module(name: str, *arguments: str) -> AsyncIterator[bytes]:
    """Runs one of this package's modules, and yields the first line that it prints."""
    command = [sys.executable, "-m", f"{__package__}.{name}", *arguments]
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    try:
        assert process.stdout
        yield await process.stdout.readline()
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def _get(url: str) -> str:
    async with httpx2.AsyncClient(trust_env=False, timeout=60) as http:
        return (await http.get(url)).raise_for_status().text
