"""The main job, from an install and not from the checkout."""

import shutil
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.lab import ROOT, run_command


@pytest.mark.parametrize("source", ["wheel", "git"])
async def test_an_install_runs_the_main_job_from_another_folder(lab, tmp_path, source):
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
    again = await run_command(venv / "bin/steadycrew", "init", lab.name, env=lab.env, cwd=tmp_path)
    assert again.code == 2 and "nothing was written" in again.err
