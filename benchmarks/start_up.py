"""How long `steadycrew run --scripted` takes, from the command to its exit."""

import asyncio
import io
import os
import subprocess
import sys
import tarfile
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from benchmarks.measures import Bench, interleaved, show, verdict

_RELEASE = "6d3c74d"
_CLONE = Path(__file__).parents[1]
_COMMAND = ["-m", "steadycrew", "run", "configs/support", "Where is order 1042?", "--scripted"]
_UNSET = ("TEMPORAL_ADDRESS", "REDIS_URL", "PYTHONDONTWRITEBYTECODE")


async def start_up(bench: Bench) -> None:
    """run --scripted, which starts and stops its own servers, against the first release"""
    archive = subprocess.run(["git", "archive", _RELEASE], cwd=_CLONE, capture_output=True)
    if archive.returncode:
        print(f"  This copy lacks the commit {_RELEASE}, so there is nothing to compare with.")
        return
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(bench.folder / "release", filter="data")

    async def prepare(source: Path) -> Callable[[], Awaitable[object]]:
        environment = {name: value for name, value in os.environ.items() if name not in _UNSET}
        environment |= {
            "PYTHONPATH": str(source),
            "STEADYCREW_HOME": str(bench.folder / f"{source.name}-home"),
        }
        run = partial(subprocess.run, cwd=source, env=environment, check=True, capture_output=True)
        return partial(asyncio.to_thread, run, [sys.executable, *_COMMAND], stdin=subprocess.DEVNULL)

    sources = {"steadycrew": _CLONE, "the first release": bench.folder / "release"}
    figures = await interleaved({name: partial(prepare, one) for name, one in sources.items()}, bench.size(7))
    show(figures, "ms")
    verdict("steadycrew / the first release", figures["steadycrew"] / figures["the first release"], 0.65)
