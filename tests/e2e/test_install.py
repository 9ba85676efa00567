import subprocess
import sys

import pytest

from tests.support.commands import QUICK
from tests.support.programs import ROOT, program


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_wheels_built_from_a_git_url_install_with_no_index_and_run_outside_the_checkout(tmp_path):
    program("git")
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    pip, wheels = [sys.executable, "-m", "pip", "--quiet"], tmp_path / "wheels"
    source = ["--constraint", ROOT / "constraints.txt", f"git+{ROOT.as_uri()}"]
    subprocess.run([*pip, "wheel", "--wheel-dir", wheels, *source], check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    offline = [
        "--isolated",
        "--no-index",
        "--no-compile",
        "--find-links",
        wheels,
        "--constraint",
        ROOT / "constraints.txt",
    ]
    subprocess.run([*pip, "--python", tmp_path / "env/bin/python", "install", *offline, "sdc-pairing"], check=True)

    def installed(*arguments):
        return subprocess.check_output([tmp_path / "env/bin/pairing", *arguments], cwd=tmp_path, text=True)

    assert installed("run", *QUICK, "--steps", "2", "--out", "run").startswith("MATCH")
    assert installed("report", "run").strip() == "run/report.html"
