"""Python processes that start at once.

A new Python spends seconds on imports. So a command is forked from a process that has imported steadycrew and
the slowest libraries once. It is still a process of its own, to signal or kill. A test of what a command
imports, or of how it starts from cold, must start a new Python instead.
"""

import asyncio
import contextlib
import multiprocessing
import os
import runpy
import signal
import sys
from multiprocessing.connection import Connection

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.support.forks.preloaded"])

# Where a new Python would look for modules. Tests that load projects add to this process's own list.
_PATH = list(sys.path)


async def start_steadycrew(*arguments, **options):
    return await start_python("-m", "steadycrew", *arguments, **options)


async def start_python(*arguments, env, cwd=None, stdin=None, stdout=None, stderr=None):
    """`python -m MODULE ...` or `python FILE ...`, as `asyncio.create_subprocess_exec` would start it."""
    arguments, streams = [str(one) for one in arguments], (stdin, stdout, stderr)
    if _python_settings(env) != _python_settings(os.environ):  # These are read only when Python starts.
        return await asyncio.create_subprocess_exec(
            sys.executable, *arguments, env=env, cwd=cwd, stdin=stdin, stdout=stdout, stderr=stderr
        )
    ours, theirs = zip(*(_ends(number, stream) for number, stream in enumerate(streams)), strict=True)
    process = FORKS.Process(target=_become, args=(arguments, env, str(cwd or os.getcwd()), _PATH, theirs))
    await asyncio.to_thread(process.start)
    for end in theirs:
        end.close()
    return Forked(process, ours[0], await _reader(ours[1]), await _reader(ours[2]))


class Forked:
    """The part of `asyncio.subprocess.Process` that the tests use."""

    def __init__(self, process, stdin, stdout, stderr):
        self.pid, self.returncode = process.pid, None
        self.stdout, self.stderr = stdout, stderr
        self._stdin, self._process, self._ended = stdin, process, asyncio.Event()
        asyncio.get_running_loop().add_reader(process.sentinel, self._note_exit)

    def _note_exit(self):
        asyncio.get_running_loop().remove_reader(self._process.sentinel)
        self.returncode = self._process.exitcode
        self._ended.set()

    async def wait(self):
        await self._ended.wait()
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    async def communicate(self, stdin=b""):
        if self._stdin:
            pipe, _ = await asyncio.get_running_loop().connect_write_pipe(asyncio.Protocol, self._stdin)
            pipe.write(stdin)
            pipe.close()
        out, err = await asyncio.gather(*(_read_all(stream) for stream in (self.stdout, self.stderr)))
        await self.wait()
        return out, err


def _python_settings(env):
    return {name: value for name, value in env.items() if name.startswith("PYTHON")}


def _ends(number, stream):
    """Our end of a standard stream, if it is a pipe, and the command's. A `Connection` can be sent to it."""
    if stream == asyncio.subprocess.PIPE:
        reading, writing = os.pipe()
        if number == 0:
            return open(writing, "wb", 0), Connection(reading)
        return open(reading, "rb", 0), Connection(writing)
    if stream is None:
        return None, Connection(os.dup(number))
    return None, Connection(os.dup(stream if isinstance(stream, int) else stream.fileno()))


async def _reader(pipe):
    if pipe is None:
        return None
    reader = asyncio.StreamReader()
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), pipe)
    return reader


async def _read_all(reader):
    return reader and await reader.read()


def _become(arguments, env, cwd, path, streams):
    """Runs in the forked process."""
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for number, stream in enumerate(streams):
        os.dup2(stream.fileno(), number)
        stream.close()
    # They are opened anew, since how they buffer depends on whether they are terminals.
    sys.stdin = sys.__stdin__ = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = sys.__stdout__ = open(1, "w", closefd=False)  # noqa: SIM115
    sys.stderr = sys.__stderr__ = open(2, "w", 1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    if arguments[0] == "-m":
        sys.argv, sys.path[:] = arguments[1:], [cwd, *path]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[:] = arguments, [os.path.dirname(os.path.abspath(arguments[0])), *path]
        runpy.run_path(arguments[0], run_name="__main__")
