import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.commands import pairing
from tests.support.programs import ROOT, SCRIPTS, program

SECOND_RUN_CRASHES = """import os, torch
torch.nn.ReLU()(torch.ones(1))
1 / (os.environ["PAIRING_RUN"] == "1")
torch.nn.Linear(1, 1)(torch.ones(1))"""


def check(folder, *arguments, env=None):
    return pairing("check", *arguments, out=folder / "run", cwd=folder, env=env)


@pytest.mark.smoke
def test_a_cause_is_confirmed_by_real_launches(tmp_path):
    run = check(tmp_path, "--", sys.executable, SCRIPTS / "flawed.py", "leftover")
    assert (run.code, run.result["cause"]["kind"], run.result["cause"]["confirmed"]) == (10, "leftover-state", True)


def test_the_distributed_example_repeats_under_torchrun_in_a_shell_wrapper(tmp_path):
    torchrun = f"{sys.executable} -m torch.distributed.run --nproc-per-node 2 --master-port {{port}}"
    run = check(
        tmp_path, "--steps", "3", "--", "sh", "-c", f"{torchrun} {ROOT}/examples/distributed.py && touch uploaded"
    )
    assert (run.code, run.result["steps"], run.result["covered"]["ranks"]) == (0, 3, 2)
    assert not (tmp_path / "uploaded").exists()


@pytest.mark.extended
def test_one_rank_of_fsdp_is_singled_out(tmp_path):
    run = check(tmp_path, "--no-diagnose", "--steps", "3", "--", sys.executable, SCRIPTS / "sharded.py", "{run_dir}")
    assert (run.code, run.first, run.result["covered"]["ranks"]) == (10, (2, 1, "forward", "1"), 2)


@pytest.mark.parametrize(
    ("code", "exit_code", "said"),
    [
        ("print('no torch here')", 13, "Nothing was compared"),
        ("print('last words'); raise SystemExit(3)", 14, "| last words"),
        (SECOND_RUN_CRASHES, 14, "ZeroDivision"),
        ("import os; os.kill(os.getpid(), 9)", 13, "SIGKILL"),
        ("import os, torch; torch.nn.ReLU()(torch.ones(1)); os._exit(0)", 13, "without its last probes"),
    ],
)
def test_no_false_pass(tmp_path, code, exit_code, said):
    run = check(tmp_path, "--", sys.executable, "-c", code)
    assert run.code == exit_code and said in run.stdout


def test_a_wrapper_cannot_hide_a_crash(tmp_path):
    run = check(
        tmp_path, "--", "sh", "-c", f"{sys.executable} -c 'import torch; torch.nn.ReLU()(torch.ones(1)); 1/0'; true"
    )
    assert run.code == 14 and "ZeroDivisionError" in run.result["reason"]


def test_an_environment_with_only_torch_works_and_keeps_its_own_sitecustomize(tmp_path, monkeypatch):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    (theirs,) = (tmp_path / "env").glob("lib/python*/site-packages")
    for name in ("torch", "torchgen", "functorch", "typing_extensions.py"):
        (theirs / name).symlink_to(Path(sysconfig.get_path("purelib"), name))
    (site := tmp_path / "site").mkdir()  # In site-packages, Debian's own would hide it.
    (site / "sitecustomize.py").write_text("import builtins; builtins.SEED = 7")
    (tmp_path / "job.py").write_text("import torch; torch.manual_seed(SEED); torch.nn.Linear(2, 2)(torch.ones(2))")
    command = ("--", tmp_path / "env/bin/python", "-m", "job")
    monkeypatch.setenv("PYTHONPATH", str(site))
    assert check(tmp_path, *command).code == 0
    paired = pairing("run", *command, out=tmp_path / "paired", cwd=tmp_path)
    assert paired.code == 2 and "install sdc-pairing" in paired.stderr


def test_the_action_passes_actionlint(tmp_path):
    (tmp_path / ".git").mkdir()
    (tmp_path / "action.yml").write_bytes((ROOT / "action.yml").read_bytes())
    (tmp_path / ".github").symlink_to(ROOT / ".github")
    assert subprocess.run([program("actionlint"), ".github/workflows/determinism.yml"], cwd=tmp_path).returncode == 0


@pytest.mark.extended
def test_stock_frameworks_give_no_warning(tmp_path):
    run = check(tmp_path, "--strict", "--", sys.executable, SCRIPTS / "frameworks.py")
    assert (run.code, run.result["warnings"], run.result["steps"]) == (0, [], 6), run.stdout
