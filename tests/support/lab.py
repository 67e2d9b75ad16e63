"""One test's crew, workers and client, on real servers.

    await lab.serve(yaml, {"tools.py": source})     write the crew, and serve it in this process
    lab.write(yaml, files); await lab.spawn()       or serve it in a process that can be killed
    turn = await lab.send("Hello")                  or `await lab.run("Hello")` for the result

A crew's code can `from ledger import note`, and `lab.ledger()` reads what any process has noted. A crew
file with no `model` or `retry` gets the mock provider, and quick retries.
"""

import asyncio
import json
import os
import re
import secrets
import signal
import textwrap
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import redis.asyncio
import temporalio.client

from steadycrew import Client, Worker, load_crew
from tests.support.forks import start_python, start_steadycrew

ROOT = Path(__file__).parents[2]
CALLS = ("call_model", "call_tool", "step_graph")

LEDGER = """
import json, pathlib, time

FILE = pathlib.Path(__file__).with_name("ledger.jsonl")

def note(what, **fields):
    with FILE.open("a") as file:
        file.write(json.dumps({"what": what, **fields}) + "\\n")

def count(what):
    lines = FILE.read_text().splitlines() if FILE.exists() else []
    return sum(json.loads(line)["what"] == what for line in lines)

def is_open(gate):
    return FILE.with_name(gate).exists()

def wait_for(gate):
    while not is_open(gate):
        time.sleep(0.02)
"""


async def eventually(check, seconds=30):
    """The first true value of `check()`, which may be async."""
    deadline = time.monotonic() + seconds
    while True:
        value = check()
        if value := await value if asyncio.iscoroutine(value) else value:
            return value
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        await asyncio.sleep(0.05)


async def health(port):
    """What a worker's health endpoint says."""
    async with aiohttp.request("GET", f"http://127.0.0.1:{port}/healthz") as response:
        checks = await response.json()
    assert response.status == (200 if all(checks.values()) else 503)
    return checks


@dataclass
class Finished:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


async def run_command(*command, env, cwd=ROOT, stdin=b"", start=asyncio.create_subprocess_exec):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
    process = await start(*map(str, command), env=env, cwd=cwd, **pipes)
    try:
        out, err = await process.communicate(stdin)
    finally:
        if process.returncode is None:
            process.kill()
    finished = Finished(process.returncode, out.decode(), err.decode())
    assert "Traceback (most recent call last)" not in finished.err, finished.err
    return finished


async def run_python(*arguments, **options):
    """Like `run_command` for `python`, but without the seconds that its imports take."""
    return await run_command(*arguments, start=start_python, **options)


async def run_steadycrew(*arguments, **options):
    return await run_python("-m", "steadycrew", *arguments, **options)


def clean_environment(**variables):
    hidden = re.compile("TEMPORAL_|REDIS_URL|STEADYCREW_|OPENAI_|ANTHROPIC_|SUPPORT_DB")
    return {name: value for name, value in os.environ.items() if not hidden.match(name)} | variables


class Lab:
    def __init__(self, temporal_address, redis_url, provider, tmp_path):
        self.addresses = {"temporal": temporal_address, "redis": redis_url}
        self.provider = provider
        self.name = f"crew-{secrets.token_hex(4)}"
        self.folder = tmp_path / self.name
        self.env = clean_environment(
            TEMPORAL_ADDRESS=temporal_address, REDIS_URL=redis_url, STEADYCREW_HOME=str(tmp_path / "home")
        )
        self._stack, self._workers, self._processes = AsyncExitStack(), AsyncExitStack(), []

    async def __aenter__(self):
        self.temporal = await temporalio.client.Client.connect(self.addresses["temporal"])
        self.client = await self._stack.enter_async_context(
            await Client.connect(self.temporal, self.addresses["redis"])
        )
        self.redis = await self._stack.enter_async_context(
            redis.asyncio.from_url(self.addresses["redis"], decode_responses=True)
        )
        return self

    async def __aexit__(self, *_):
        for process in self._processes:
            await self.kill(process)
        await self.stop()
        await self._stack.aclose()

    def write(self, yaml, files=None):
        text = textwrap.dedent(yaml).strip() + "\n"
        defaults = {
            "model": f"{{name: 'openai:gpt-5-mini', base_url: '{self.provider.url}'}}",
            "retry": "{initial_interval: 0.05, max_attempts: 3}",
        }
        text += "".join(
            f"{key}: {value}\n" for key, value in defaults.items() if not re.search(f"^{key}:", text, re.M)
        )
        for name, content in {"crew.yaml": text, "ledger.py": LEDGER, **(files or {})}.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(textwrap.dedent(content))
        return self.folder

    async def serve(self, yaml=None, files=None, *, worker=None, **load):
        """`worker` holds arguments for `Worker`, and `load` for `load_crew`. `yaml` may be left out."""
        crew = load_crew(self.write(yaml, files) if yaml else self.folder, **load)
        await self._workers.enter_async_context(
            Worker(crew, **self.addresses, **{"drain_seconds": 1, **(worker or {})})
        )
        return crew

    async def stop(self):
        """Stop the workers in this process."""
        await self._workers.aclose()

    async def spawn(self, *options, env=None):
        """A worker process, once it serves. Its log is in `lab.worker_log()`."""
        command = ["worker", self.folder, "--json", *options]
        with (self.folder / "worker.log").open("a") as log:
            process = await start_steadycrew(
                *command, env=self.env | (env or {}), stdout=asyncio.subprocess.PIPE, stderr=log
            )
        self._processes.append(process)
        assert b"crews" in await process.stdout.readline(), self.worker_log()
        return process

    async def kill(self, process, how=signal.SIGKILL):
        if process.returncode is None:
            process.send_signal(how)
        return await process.wait()

    def worker_log(self):
        return (self.folder / "worker.log").read_text()

    async def cli(self, *arguments, stdin=b"", env=None, cwd=ROOT):
        return await run_steadycrew(*arguments, env=self.env | (env or {}), cwd=cwd, stdin=stdin)

    async def send(self, message="Hello", **options):
        return await self.client.send(self.name, message, **options)

    async def run(self, message="Hello", **options):
        return await (await self.send(message, **options)).result()

    async def approvals(self, turn, count=1):
        """The turn's pending approvals, once there are `count` of them."""

        async def pending():
            state = await turn.state()
            assert state.ended_at is None, f"the turn is {state.status}: {state.error or state.output}"
            return len(state.approvals) == count and state.approvals

        return await eventually(pending)

    async def approval(self, turn):
        return (await self.approvals(turn))[0]

    async def events(self, turn, *types):
        return [event async for event in turn.events() if not types or event.type in types]

    def ledger(self, what=None):
        path = self.folder / "ledger.jsonl"
        entries = map(json.loads, path.read_text().splitlines() if path.exists() else [])
        return [entry for entry in entries if what in (None, entry["what"])]

    def open_gate(self, gate):
        (self.folder / gate).touch()

    async def histories(self, turn):
        """The history of each of the turn's runs since it was last started, oldest first."""
        found, run_id = [], None
        while True:
            history = await self.temporal.get_workflow_handle(turn.turn_id, run_id=run_id).fetch_history()
            found.insert(0, history)
            run_id = history.events[0].workflow_execution_started_event_attributes.continued_execution_run_id
            if not run_id:
                return found

    async def entries(self, turn):
        """(activity, summary, whether it is local) for each activity that the Temporal UI shows."""
        found = []
        for history in await self.histories(turn):
            for event in history.events:
                marker = event.marker_recorded_event_attributes
                if marker.marker_name == "core_local_activity":
                    name = json.loads(marker.details["data"].payloads[0].data)["activity_type"]
                    found.append((name, json.loads(event.user_metadata.summary.data), True))
                elif name := event.activity_task_scheduled_event_attributes.activity_type.name:
                    found.append((name, json.loads(event.user_metadata.summary.data), False))
        return found

    async def activities(self, turn):
        """(activity, summary) for each model call, tool call and graph step, however it was started."""
        entries = [one for one in await self.entries(turn) if one[0] in CALLS]
        return [
            (name, summary)
            for (name, summary, is_local), after in zip(entries, [*entries[1:], None], strict=True)
            if not (is_local and after == (name, summary, False))
        ]

    async def history_bytes(self, turn):
        return b"".join(
            event.SerializeToString() for history in await self.histories(turn) for event in history.events
        )

    async def redis_contents(self, pattern="*"):
        """Each matching key, with its whole value as text."""
        readers = {
            "string": self.redis.get,
            "hash": self.redis.hgetall,
            "set": self.redis.smembers,
            "stream": self.redis.xrange,
            "list": lambda key: self.redis.lrange(key, 0, -1),
            "zset": lambda key: self.redis.zrange(key, 0, -1),
        }
        kinds = {key: await self.redis.type(key) async for key in self.redis.scan_iter(pattern, 1000)}
        return {key: str(await readers[kind](key)) for key, kind in kinds.items() if kind != "none"}
