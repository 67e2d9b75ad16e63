"""A worker wraps LangChain only where it must, and won't serve unless the wrapping works."""

import logging
import sys

import pytest

from steadycrew.activities.langgraph.self_check import check_interception
from steadycrew.worker.local.processes import free_ports
from tests.support.lab import run_command, run_python

TOOL = 'def pay() -> str:\n    "Pay."\n'
# The wrapping is for the whole process, so this runs in one of its own. It prints a line for each worker.
PROGRAM = """
import asyncio, sys
from unittest.mock import patch
import langgraph._internal._constants
from langchain_core.language_models import BaseChatModel
from langchain_core.tools import BaseTool
from steadycrew import SteadycrewError, Worker

async def serve(folder):
    try:
        async with Worker(folder, drain_seconds=0):
            print("RESULT serves, wrapped:", BaseTool.arun is not arun)
    except SteadycrewError as error:
        print("RESULT", type(error).__name__, error)

async def main(plain, with_code):
    await serve(plain)
    await serve(with_code)
    for breakage in BREAKAGES:
        with breakage:
            await serve(with_code)

async def straight_to_the_body(tool, given, *args, **options):
    return tool.func(amount=1)

arun, generate = BaseTool.arun, BaseChatModel._agenerate_with_cache
BREAKAGES = [
    patch.object(BaseTool, "__getattribute__", lambda tool, name: (
        straight_to_the_body.__get__(tool) if name == "arun" else object.__getattribute__(tool, name))),
    patch.object(BaseChatModel, "_agenerate_with_cache", generate),
    patch.object(langgraph._internal._constants, "ERROR_SOURCE_NODE", "__renamed__"),
    patch.object(BaseChatModel, "_get_ls_params", None),
]
asyncio.run(main(*sys.argv[1:]))
"""
CHECK_ALONE = """
import asyncio, logging, os
from steadycrew.activities.langgraph.self_check import check_interception
logging.disable()  # Nothing listens for the traces.
asyncio.run(check_interception())
os._exit(0)
"""
MISSING_NAME = """
import sys
from langchain_core.language_models import BaseChatModel
from steadycrew.cli import main
del BaseChatModel._generate_with_cache
sys.argv[0] = "steadycrew"
main()
"""


@pytest.fixture
def with_code(lab):
    return lab.write("agents: {a: {tools: [tools:pay]}}", {"tools.py": TOOL})


async def test_a_worker_proves_refusing_and_recording_before_it_serves(lab, with_code, tmp_path):
    (plain := tmp_path / f"{lab.name}-plain").mkdir()
    (plain / "crew.yaml").write_text((with_code / "crew.yaml").read_text().replace("tools:pay", "read_file"))
    (program := tmp_path / "program.py").write_text(PROGRAM)
    finished = await run_python(program, plain, with_code, env=lab.env)
    results = [
        line.removeprefix("RESULT ") for line in finished.out.splitlines() if line.startswith("RESULT")
    ]

    assert results[:2] == ["serves, wrapped: False", "serves, wrapped: True"]
    causes = ["a refused tool ran", "a model call was not intercepted", "LangGraph has renamed", "TypeError"]
    for result, cause in zip(results[2:], causes, strict=True):
        assert result.startswith("UsageError This worker won't serve") and cause in result
        assert "langgraph 1." in result and "Install the versions" in result


async def test_the_check_passes_with_langchains_old_tracing_variable(lab):
    (port,) = free_ports(1)
    env = lab.env | {"LANGCHAIN_TRACING": "true", "LANGSMITH_ENDPOINT": f"http://127.0.0.1:{port}"}
    assert (await run_command(sys.executable, "-c", CHECK_ALONE, env=env)).code == 0


async def test_the_check_logs_nothing(caplog):
    with caplog.at_level(logging.INFO):
        await check_interception()
    assert [record for record in caplog.records if record.name.startswith(("lang", "steadycrew"))] == []


async def test_a_private_name_that_has_gone_is_a_clear_error(lab, with_code):
    finished = await run_command(sys.executable, "-c", MISSING_NAME, "worker", with_code, env=lab.env)
    assert finished.code == 2 and "won't serve" in finished.err and "_generate_with_cache" in finished.err
    assert "tools.py" not in finished.err
