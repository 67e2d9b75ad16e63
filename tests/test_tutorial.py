"""docs/tutorial.md, followed as a reader would: its files are written, and its commands are typed."""

import asyncio
import contextlib
import os
import pty
import re
import runpy
import shlex
import signal
import socket
import sys

import pytest

from steadycrew import Client, local_servers
from tests.support.docs import example
from tests.support.forks import FORKS
from tests.support.lab import clean_environment, eventually
from tests.support.provider import call, say


def block(name):
    return example("tutorial.md", name)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


def assert_shows(output, shown):
    """Each line of `shown` is in `output`, in order. "…" stands for any text, and spacing is ignored."""
    rest = " ".join(output.split())
    for line in shown:
        found = re.search(".*?".join(map(re.escape, " ".join(line.split()).split("…"))), rest)
        assert found, f"The tutorial shows\n{line}\nbut the command printed\n{output}"
        rest = rest[found.end() :]


def become_command(words, answers, folder, env, log):
    """Runs in the forked process. Standard input is a terminal, so that the command asks about approvals."""
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    while "=" in words[0]:
        os.environ.update([words.pop(0).split("=")])

    keyboard, terminal = pty.openpty()
    os.write(keyboard, "".join(f"{answer}\n" for answer in answers).encode())
    sys.stdin = os.fdopen(terminal)
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)

    if ">" in words:
        *words, _, target = words
        os.dup2(os.open(target, os.O_WRONLY | os.O_CREAT), 1)
    if words[0] == "python":
        runpy.run_path(words[1], run_name="__main__")
    elif words[0] in ("steadycrew", "pytest"):
        sys.argv = words
        runpy.run_module(words[0], run_name="__main__")
    else:
        os.execvp(words[0], words)


class Reader:
    """Someone who follows the tutorial in an empty folder."""

    def __init__(self, folder, env):
        self.folder, self.env = folder, env
        self.placeholders = {"8080": free_port(), "8081": free_port()}
        self.processes = []
        self.workers = {}  # By the shell variable that holds the worker's process id.

    def write(self, path, name):
        (self.folder / path).write_text(block(name))

    def edit(self, path, pattern, name):
        """Put the block `name` in place of the first match of `pattern`."""
        text, count = re.subn(pattern, lambda _: block(name), (self.folder / path).read_text(), count=1)
        assert count, f"{path} has no {pattern}"
        (self.folder / path).write_text(text)

    async def follow(self, name, exit_code=0):
        """Type each command of a console block, and check that it prints what the block shows."""
        for part in re.split(r"^\$ ", block(name), flags=re.M)[1:]:
            command, *shown = part.splitlines()
            if command == "OLD=$!":
                self.workers["$OLD"] = self.workers["$!"]
            elif command.startswith("kill"):
                await self.stop(command.split()[-1], signal.SIGKILL if "-9" in command else signal.SIGTERM)
            elif "steadycrew worker" in command:
                await self.start_worker(command.removesuffix("&"))
            else:
                await self.run(command, shown, 0 if command.startswith("grep") else exit_code)

    def start(self, command, answers=()):
        words = [self.placeholders.get(word, word) for word in shlex.split(command)]
        log = self.folder / f"command-{len(self.processes)}.log"
        log.touch()
        process = FORKS.Process(target=become_command, args=(words, answers, self.folder, self.env, log))
        process.start()
        self.processes.append(process)
        return process, log

    async def run(self, command, shown, exit_code):
        # What follows the question "Approve?" is the reader's answer, and not the command's output.
        answers = [line[-1] for line in shown if line.startswith("Approve?")]
        process, log = self.start(command, answers)
        await asyncio.to_thread(process.join, 90)
        assert process.exitcode == exit_code, f"{command}\n{log.read_text()}"
        assert_shows(log.read_text(), [line[:-1] if line.startswith("Approve?") else line for line in shown])

    async def start_worker(self, command):
        worker, log = self.start(command)
        await eventually(lambda: "serving" in log.read_text() or not worker.is_alive(), seconds=90)
        assert worker.is_alive(), log.read_text()
        self.workers["$!"], self.worker_log = worker, log

    @contextlib.asynccontextmanager
    async def reloading(self):
        """Waits until the worker has picked up the edit that is made inside."""
        before = self.worker_log.read_text().count("Reloaded")
        yield
        await eventually(lambda: self.worker_log.read_text().count("Reloaded") > before)

    async def promise(self, days):
        crew = self.folder / "shop/crew.yaml"
        async with self.reloading():
            crew.write_text(re.sub(r"takes \d+ days", f"takes {days} days", crew.read_text()))

    async def stop(self, variable, how):
        os.kill(self.workers[variable].pid, how)
        await eventually(lambda: not self.workers[variable].is_alive())


def real_model(request):
    """The mock provider's part: send a replacement for the order that the message names."""
    if "transfer_to_shipping" in request.tools:
        return call("transfer_to_shipping", task=request.last)
    if re.search("booked|not made|rejected", request.last):
        return say(" ".join([request.last, *re.findall(r"parcel takes \d+ days", request.system)]))
    return call("send_replacement", order=int(re.search(r"order (\d+)", request.last)[1]))


@pytest.fixture
async def servers(tmp_path):
    """What `steadycrew up` starts. They aren't shared, since `doctor` reports on every crew in Redis."""
    async with local_servers(tmp_path / "home") as started:
        yield started


@pytest.fixture
def reader(servers, tmp_path, provider):
    provider.respond = real_model
    env = clean_environment(
        STEADYCREW_HOME=str(tmp_path / "home"),
        OPENAI_API_KEY="unused",
        OPENAI_BASE_URL=provider.url,
        PYTEST_DEBUG_TEMPROOT=str(tmp_path),
    )
    (tmp_path / "project").mkdir()
    reader = Reader(tmp_path / "project", env)
    yield reader
    for process in reader.processes:
        process.kill()
        process.join()
    assert not provider.violations


async def test_the_tutorial_works_as_written(reader, servers):
    # Steps 1 and 2: make a crew, run it and read it.
    await reader.follow("first-run")
    assert_shows((reader.folder / "shop/crew.yaml").read_text(), block("excerpt").splitlines())

    # Steps 3 and 4: add a tool and an agent, and gate the tool.
    reader.write("shop/shipping.py", "tool")
    reader.edit("shop/crew.yaml", r"(?=\npolicy:)", "agent")
    reader.edit("shop/script.yaml", r"(?<=\nsupervisor:\n)", "supervisor-rule")
    reader.edit("shop/script.yaml", r"\Z", "shipping-rules")
    await reader.follow("second-run")
    reader.edit("shop/crew.yaml", r"\Z", "gate")

    # Steps 5 and 6: approve, and look at the turn.
    await reader.follow("worker")
    await reader.follow("send", exit_code=3)
    async with await Client.connect(servers.temporal_address, servers.redis_url) as client:
        reader.placeholders["ID"] = (await client.approvals("shop")).items[0].id
    await reader.follow("approve")
    reader.write("approve.py", "client")
    await reader.follow("run-client")
    await reader.follow("show")

    # Steps 7 and 8: use the idempotency key, and kill a worker.
    reader.write("shop/shipping.py", "safe-tool")
    await reader.stop("$!", signal.SIGINT)
    await reader.follow("slow-worker")
    await eventually(lambda: "order 1045" in (reader.folder / "shop/parcels.txt").read_text())
    await reader.follow("kill")

    # Steps 9 and 10: a test, and a real model.
    reader.write("conftest.py", "conftest")
    reader.write("test_shipping.py", "test")
    await reader.follow("pytest")
    await reader.follow("real-model")

    # Step 11: a wrong answer, its fork and its case.
    reader.edit("shop/crew.yaml", r"    system_prompt: You send.*\n", "wrong-prompt")
    await reader.follow("reloading-worker")
    await reader.follow("wrong-answer")
    await reader.promise(days=3)
    await reader.follow("fork")
    reader.edit("shop/delivery.yaml", r"(?ms)^    text: .*", "expectation")
    await reader.follow("eval-passes")
    await reader.promise(days=30)
    await reader.follow("eval-fails", exit_code=1)

    # Step 12: a budget.
    async with reader.reloading():
        reader.edit("shop/crew.yaml", r"(?s)policy:.*", "budget")
    await reader.follow("spend")

    # Step 13: production, rehearsed on the local servers.
    await reader.stop("$!", signal.SIGINT)
    reader.env |= {"TEMPORAL_ADDRESS": servers.temporal_address, "REDIS_URL": servers.redis_url}
    await reader.follow("validate")
    await reader.follow("production")
    reader.edit("shop/crew.yaml", r"    send_replacement: .*\n", "tighter-gate")
    await reader.follow("upgrade")
