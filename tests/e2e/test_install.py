import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.commands import QUICK
from tests.support.programs import ROOT, program


@pytest.mark.extended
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


@pytest.mark.extended
def test_the_github_action_checks_a_script_and_installs_no_torch(tmp_path):
    variables = {"GITHUB_ACTION_PATH": ROOT, "RUNNER_TEMP": tmp_path, "STEPS": 2, "OPTIONS": "--out run"}
    variables |= {"COMMAND": shlex.join([sys.executable, str(ROOT / "examples/repeatable.py")])}
    variables |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PIP_NO_COMPILE": 0}
    for step in yaml.safe_load((ROOT / "action.yml").read_text())["runs"]["steps"]:
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        subprocess.run(["bash", "-eo", "pipefail", "-c", step["run"]], env=environment, cwd=tmp_path, check=True)
    assert json.loads((tmp_path / "run/result.json").read_text())["verdict"] == "match"
    assert not list(tmp_path.glob("pairing/lib/*/site-packages/torch"))
