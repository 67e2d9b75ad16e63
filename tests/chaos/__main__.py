"""Run turns while workers, servers and the network fail, and check them against a ledger."""

import argparse
import asyncio
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

from tests.chaos.faults import KINDS
from tests.chaos.run import Options, chaos


def main():
    parser = argparse.ArgumentParser(
        "python -m tests.chaos", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--turns", type=int, help="how many turns to run")
    parser.add_argument("--seed", type=int, help="decides the turns, the decisions and the faults")
    parser.add_argument("--workers", type=int, help="worker processes")
    parser.add_argument("--sessions", type=int, help="sessions under way at once")
    parser.add_argument("--faults", type=int, help="how many faults in all; the kinds take turns")
    parser.add_argument(
        "--kinds", nargs="+", choices=KINDS, metavar="KIND", help="the kinds of fault to choose from"
    )
    parser.add_argument(
        "--outage", type=float, metavar="SECONDS", help="also keep each server down once for this long"
    )
    parser.add_argument("--local-steps", action="store_true", help="set execution.local_steps in the crew")
    parser.add_argument("--encrypted", action="store_true", help="give every process a key")
    parser.add_argument(
        "--no-waits", action="store_true", help="leave out waits and rules, for workers that predate them"
    )
    parser.add_argument(
        "--workers-from", type=Path, metavar="DIR", help="the checkout whose code the workers run"
    )
    parser.set_defaults(**vars(Options()))
    options = Options(**vars(parser.parse_args()))
    if min(options.turns, options.workers, options.sessions) < 1 or min(options.faults, options.outage) < 0:
        parser.error(
            "--turns, --workers and --sessions must be at least 1, and --faults and --outage at least 0"
        )
    if not (options.workers_from / "steadycrew" / "__main__.py").exists():
        parser.error(f"--workers-from: {options.workers_from} is not a checkout of steadycrew")

    folder = Path(tempfile.mkdtemp(prefix="steadycrew-chaos-"))
    print(
        f"{options}\nLogs, data and the ledger are in {folder}, and stay there if the run fails.", flush=True
    )
    report = asyncio.run(chaos(options, folder, partial(print, flush=True)))
    print(report)
    if report.passed:
        shutil.rmtree(folder)
    return 0 if report.passed else 1


if __name__ == "__main__":
    sys.exit(main())
