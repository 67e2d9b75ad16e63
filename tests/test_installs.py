"""The main job, from an install and not from the checkout."""

import asyncio
import json
import shutil
import signal
import sys
import sysconfig
from pathlib import Path

import aiohttp
import pytest

from tests.support.lab import ROOT, run_command


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.long)])
async def test_an_install_runs_the_main_job_and_serves_the_console_from_another_folder(lab, tmp_path, source):
    uv, venv = shutil.which("uv"), tmp_path / "venv"
    assert uv, "Run the tests with `uv run pytest`."

    async def succeeds(*command):
        finished = await run_command(*command, env=lab.env, cwd=tmp_path)
        assert finished.code == 0, finished.err
        return finished.out

    if source == "wheel":
        await succeeds(uv, "build", "--wheel", "--out-dir", tmp_path, ROOT)
        (package,) = tmp_path.glob("*.whl")
    else:
        await succeeds("git", "clone", "--quiet", ROOT, tmp_path / "clone")
        package = f"git+file://{tmp_path}/clone"
    await succeeds(uv, "venv", "--python", sys.executable, venv)
    await succeeds(uv, "pip", "install", "--python", venv, "--no-deps", "--no-config", package)
    # Its dependencies are borrowed from this environment, to save minutes.
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    imported = await succeeds(venv / "bin/python", "-c", "import steadycrew; print(steadycrew.__file__)")
    assert Path(imported.strip()).is_relative_to(venv) and (packages / "steadycrew/py.typed").exists()

    await succeeds(venv / "bin/steadycrew", "init", lab.name)
    answer = await succeeds(
        venv / "bin/steadycrew", "run", lab.name, "Refund order 1042", "--scripted", "--approve"
    )
    assert "refunded $129.00" in answer
    pipes = {"env": lab.env, "cwd": tmp_path, "stdout": asyncio.subprocess.PIPE}
    server = await asyncio.create_subprocess_exec(
        venv / "bin/steadycrew", "serve", "--port=0", "--json", **pipes
    )
    try:
        ready = json.loads(await server.stdout.readline())
        async with aiohttp.ClientSession(
            ready["url"], headers={"Authorization": f"Bearer {ready['token']}"}
        ) as http:
            assert "refunded $129.00" in await (await http.get(f"/turns?crew={lab.name}")).text()
            for file in (ROOT / "steadycrew/server/console/static").iterdir():
                assert (await http.get(f"/static/{file.name}")).status == 200, file.name
    finally:
        await lab.kill(server, signal.SIGTERM)
    assert await lab.client.find_token(ready["token"]) is None
    again = await run_command(venv / "bin/steadycrew", "init", lab.name, env=lab.env, cwd=tmp_path)
    assert again.code == 2 and "nothing was written" in again.err
