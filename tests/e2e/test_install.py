import os
import subprocess
import sys
import sysconfig

import pytest

from tests.support.commands import QUICK
from tests.support.programs import ROOT, program


@pytest.mark.slow
def test_a_wheel_built_from_a_git_url_runs_outside_the_checkout(tmp_path):
    program("git")
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, f"git+{ROOT.as_uri()}"], check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    python = tmp_path / "env/bin/python"
    subprocess.run(
        [*pip, "--python", python, "install", "--no-index", "--no-deps", *tmp_path.glob("*.whl")], check=True
    )
    # The dependencies are borrowed. PYTHONPATH reads no .pth file, so the checkout is not.
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": sysconfig.get_path("purelib")}, "text": True}
    assert subprocess.check_output([python, "-c", "import pairing; print(pairing.__file__)"], **outside).startswith(
        str(tmp_path)
    )
    assert subprocess.check_output([tmp_path / "env/bin/pairing", "run", *QUICK, "--steps", "2"], **outside).startswith(
        "MATCH"
    )
