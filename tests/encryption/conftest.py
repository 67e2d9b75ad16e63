import os

import pytest

from steadycrew.core.keyring import VARIABLE


@pytest.fixture(autouse=True)
def _keys_end_with_the_test():
    yield
    os.environ.pop(VARIABLE, None)


@pytest.fixture
async def lab(lab):
    yield lab
    await lab.stop()
    await lab.redis.flushall()  # Or the next test, which has no key, would be refused.
