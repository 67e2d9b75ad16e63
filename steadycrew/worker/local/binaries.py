"""The `temporal` and `redis-server` programs: from PATH, or else installed once from conda-forge."""

from __future__ import annotations

import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from steadycrew.core.errors import ServerError
from steadycrew.worker.local.file_lock import FileLock

CHANNEL = "conda-forge"
# The package that provides each program.
PACKAGES = {"temporal": "temporalio-cli", "redis-server": "redis-server"}


@dataclass(frozen=True)
class Binaries:
    temporal: Path
    redis: Path


async def find_binaries(cache: Path | None = None) -> Binaries:
    """Locate both programs, installing into `cache` (default: the user's) any that PATH lacks."""
    cache = (cache or _users_cache()).absolute()
    if missing := _missing(cache):
        try:
            await _install_missing(cache)
        except Exception as error:  # The errors of rattler have no common base class.
            raise ServerError(
                f"Could not install {' and '.join(missing)} from {CHANNEL} into {cache}: {error}\n"
                "Check the network and that folder, or put `temporal` and `redis-server` on PATH, "
                "or set TEMPORAL_ADDRESS and REDIS_URL to servers that are already running."
            ) from error
    return _located(cache)


def installed_binaries() -> Binaries | None:
    return None if _missing(_users_cache()) else _located(_users_cache())


def _users_cache() -> Path:
    return (platformdirs.user_cache_path("steadycrew") / "servers").absolute()


def _located(cache: Path) -> Binaries:
    return Binaries(temporal=_location("temporal", cache), redis=_location("redis-server", cache))


def _location(program: str, cache: Path) -> Path:
    on_path = shutil.which(program)
    return Path(on_path).absolute() if on_path else cache / program / "bin" / program


def _missing(cache: Path) -> list[str]:
    return [program for program in PACKAGES if not _location(program, cache).exists()]


async def _install_missing(cache: Path) -> None:
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock.open(cache / "install.lock") as lock:
        if not lock.try_acquire():
            _notify("Waiting for another steadycrew command to install the local servers...")
            await lock.acquire()
        if not (missing := _missing(cache)):
            return
        _notify(f"Installing {' and '.join(missing)} from {CHANNEL} into {cache} (first run only)...")
        scratch = cache / "partial"
        shutil.rmtree(scratch, ignore_errors=True)
        try:
            for program in missing:
                await _install(program, cache / program, scratch)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


async def _install(program: str, prefix: Path, scratch: Path) -> None:
    """Build in `scratch` and rename, so that a killed install never looks like a finished one."""
    import rattler  # This is a large native library, and only the first run needs it.

    records = await rattler.solve(
        [CHANNEL],
        [PACKAGES[program]],
        gateway=rattler.Gateway(cache_dir=scratch / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(
        records,
        scratch / program,
        cache_dir=scratch / "packages",
        alternative_target_prefix=prefix,
        execute_link_scripts=False,
        show_progress=False,
    )
    shutil.rmtree(prefix, ignore_errors=True)
    (scratch / program).rename(prefix)


def _notify(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
