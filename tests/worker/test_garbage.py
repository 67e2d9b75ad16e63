"""A worker tunes the garbage collector, and keeps what a program has chosen."""

import gc

import pytest

from steadycrew.worker.garbage import collect_less_often, loading_for_good
from tests.support.lab import run_python


@pytest.fixture(autouse=True)
def restored():
    thresholds = gc.get_threshold()
    yield
    gc.set_threshold(*thresholds)
    gc.unfreeze()


def test_pythons_default_is_raised():
    gc.set_threshold(700, 10, 10)
    collect_less_often()
    assert gc.get_threshold()[0] == 50_000


@pytest.mark.parametrize("own", [(0, 10, 10), (10_000, 10, 10), (700, 50, 1000)])
def test_a_programs_own_thresholds_stay(own):
    gc.set_threshold(*own)
    chosen = gc.get_threshold()
    collect_less_often()
    assert gc.get_threshold() == chosen


def test_code_that_is_loaded_can_scale_the_threshold():
    gc.set_threshold(1000)
    with loading_for_good():
        gc.set_threshold(5 * gc.get_threshold()[0])
    assert (gc.get_threshold()[0], gc.isenabled()) == (5000, True)


@pytest.mark.parametrize("on_warning", ["ignore", "error"])
async def test_a_dropped_model_client_silences_no_other_connection(lab, provider, on_warning):
    provider.queue("Hello")
    folder = lab.write("agents: {a: {}}")
    program = ("-m", "tests.worker.dropped_client", provider.url, folder, on_warning)
    finished = await run_python(*program, env=lab.env)
    assert finished.json == {"heard": True}
