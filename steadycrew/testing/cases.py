"""A file of cases as pytest tests."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from steadycrew.core.errors import UsageError
from steadycrew.core.limits import CASE_SECONDS

if TYPE_CHECKING:
    from steadycrew.cases.reading import CaseInFile
    from steadycrew.crew.crew import Crew
    from steadycrew.evals.running import Lifespan
    from steadycrew.worker.local.servers import Servers


def case_tests(
    crew: Crew | str | Path,
    cases: str | Path,
    *,
    repeat: int = 1,
    timeout: float = CASE_SECONDS,
    lifespan: Lifespan | None = None,
    **options: Any,
) -> Callable[..., None]:
    """Use it as `test_shop = case_tests("shop", "shop/cases.yaml", scripted=True)`. Each case is a test.

    It takes a `Crew`, or the arguments of `load_crew`.
    """
    # A worker imports this package for its in-memory plug-ins, and may have no pytest.
    import pytest

    from steadycrew.cases.reading import read_cases
    from steadycrew.evals.running import Eval
    from steadycrew.worker.worker import load_for_worker

    if options and not isinstance(crew, str | Path):
        raise UsageError(f"The crew is loaded already. Pass {', '.join(options)} to load_crew.")
    if repeat < 1 or timeout <= 0:
        raise UsageError("repeat must be at least 1, and timeout over 0.")

    @pytest.mark.parametrize("case", read_cases(cases), ids=lambda one: one.case.name)
    def test(case: CaseInFile, steadycrew_servers: Servers) -> None:
        loaded = load_for_worker(crew, **options) if isinstance(crew, str | Path) else crew
        run = Eval(loaded, [case], repeat=repeat, jobs=repeat, timeout=timeout, lifespan=lifespan)
        # With a factory, the thread's current loop is left as an async plugin may have set it.
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            (result,) = runner.run(run.run(steadycrew_servers))
        if not result.passed:
            pytest.fail(result.failure(), pytrace=False)

    return test
