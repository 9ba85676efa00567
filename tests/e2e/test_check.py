import subprocess
import sys
import sysconfig
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.support.commands import pairing
from tests.support.programs import ROOT, program

SCRIPTS = Path(__file__).parent / "scripts"
SECOND_RUN_CRASHES = """import os, torch
torch.nn.ReLU()(torch.ones(1))
1 / (os.environ["PAIRING_RUN"] == "1")
torch.nn.Linear(1, 1)(torch.ones(1))"""
FLAWED = (sys.executable, SCRIPTS / "flawed.py")


def check(folder, *arguments, env=None):
    return pairing("check", *arguments, out=folder / "run", cwd=folder, env=env)


@pytest.mark.parametrize(
    ("flaws", "options", "kinds", "line"),
    [
        ("python numpy", (), {"unseeded-python", "unseeded-numpy"}, None),
        ("hash", (), {"hash-order"}, "set(map"),
        ("data", (), {"data"}, "default_rng"),
        ("memory", (), {"uninitialized-memory"}, "torch.empty"),
        ("threads", ("--vary", "OMP_NUM_THREADS=1,2"), {"threads"}, ".sum()"),
        ("operator", (), {"nondeterministic-op"}, "getpid"),
        ("leftover", (), {"leftover-state"}, None),
        ("clock", (), {"unknown"}, "time.time"),
    ],
)
def test_each_cause_is_named_and_confirmed_by_a_rerun(tmp_path, flaws, options, kinds, line):
    run = check(tmp_path, *options, "--", *FLAWED, *flaws.split())
    found = {(cause["kind"], cause["confirmed"]) for cause in run.result["causes"]}
    assert (run.code, found) == (10, {(kind, kind != "unknown") for kind in kinds})
    if line:
        file, _, number = run.result["first_divergence"]["source"].rpartition(":")
        assert line in Path(file).read_text().splitlines()[int(number) - 1]


def test_one_cause_after_another_reaches_junit_and_github(tmp_path):
    github = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(tmp_path / "summary.md")}
    command = ("--", sys.executable, ROOT / "examples/two_mistakes.py")
    run = check(tmp_path, "--junit", "junit.xml", *command, env=github)
    assert [cause["kind"] for cause in run.result["causes"]] == ["unseeded-torch", "unseeded-python"]
    assert run.result["cause"]["confirmed"] and run.place == (0, 0, "init", "0.weight")
    assert "two_mistakes.py,line=8::" in run.stdout and "unseeded-python" in (tmp_path / "summary.md").read_text()
    assert ElementTree.parse(tmp_path / "junit.xml").find(".//failure").get("type") == "diverged"
    assert "launched up to" in run.stderr and "WANDB_MODE=disabled" in run.stderr


def test_the_distributed_example_repeats_under_torchrun_in_a_shell_wrapper(tmp_path):
    torchrun = f"{sys.executable} -m torch.distributed.run --nproc-per-node 2 --master-port {{port}}"
    run = check(
        tmp_path, "--steps", "3", "--", "sh", "-c", f"{torchrun} {ROOT}/examples/distributed.py && touch uploaded"
    )
    assert (run.code, run.result["steps"], run.result["covered"]["ranks"]) == (0, 3, 2)
    assert not (tmp_path / "uploaded").exists()


def test_one_rank_of_fsdp_is_singled_out(tmp_path):
    run = check(tmp_path, "--no-diagnose", "--steps", "3", "--", sys.executable, SCRIPTS / "sharded.py", "{run_dir}")
    assert (run.code, run.place, run.result["covered"]["ranks"]) == (10, (2, 1, "forward", "1"), 2)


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


def test_an_environment_with_only_torch_works_and_keeps_its_own_sitecustomize(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    (theirs,) = (tmp_path / "env").glob("lib/python*/site-packages")
    for name in ("torch", "torchgen", "functorch", "typing_extensions.py"):
        (theirs / name).symlink_to(Path(sysconfig.get_path("purelib"), name))
    (theirs / "sitecustomize.py").write_text("import builtins; builtins.SEED = 7")
    (tmp_path / "job.py").write_text("import torch; torch.manual_seed(SEED); torch.nn.Linear(2, 2)(torch.ones(2))")
    command = ("--", tmp_path / "env/bin/python", "-m", "job")
    assert check(tmp_path, *command).code == 0
    paired = pairing("run", *command, out=tmp_path / "paired", cwd=tmp_path)
    assert paired.code == 2 and "install sdc-pairing" in paired.stderr


def test_the_action_passes_actionlint(tmp_path):
    (tmp_path / ".git").mkdir()
    (tmp_path / "action.yml").write_bytes((ROOT / "action.yml").read_bytes())
    (tmp_path / ".github").symlink_to(ROOT / ".github")
    assert subprocess.run([program("actionlint"), ".github/workflows/determinism.yml"], cwd=tmp_path).returncode == 0
