"""What a forked command finds imported."""

import gc
import importlib

gc.disable()
for name in (
    "steadycrew.cli",
    "steadycrew.client.client",
    "steadycrew.worker.worker",
    "tests.support.lab",
    "tests.support.provider",
    "anyio.abc",
    "genai_prices.data",
    "httpcore2",
    "langchain.agents",
    "langchain_openai",
    "openai.resources.chat",
    "pytest",
):
    importlib.import_module(name)
# A collection that went through all of this would have to copy its memory in each fork.
gc.freeze()
gc.enable()
