import random
import sys

import pytest

from pairing.compare.trace import open_trace
from pairing.errors import UsageError
from tests.support.commands import QUICK, inject
from tests.support.programs import SCRIPTS

JOB = (*QUICK, "--tp", "2", "--steps", "3")
RESUMABLE = ("--", sys.executable, SCRIPTS / "resumable.py")
REPEATABLE = "site=layers.2.mlp,step=2,rank=1,persistent=true"


@pytest.fixture
def trace(command_here, tmp_path):
    run = command_here("record", "--trace", "good.trace", *JOB, out="recorded")
    assert (run.code, run.result["verdict"]) == (0, None) and "recorded a trace" in run.stdout.splitlines()[0]
    return tmp_path / "good.trace"


def test_the_built_in_job_is_verified_with_no_spare_node(trace, command_here):
    good = command_here("verify", "--trace", trace, out="good")
    assert good.code == 0 and good.result["compared"]["tensors"] == 2 * (39 + 3 * 225)
    assert trace.stat().st_size < 25 * good.result["compared"]["tensors"]
    bad = command_here("verify", "--trace", trace, *inject(REPEATABLE), out="bad")
    assert (bad.code, bad.first) == (10, (2, 1, "forward", "layers.2.mlp"))
    other = command_here("verify", "--trace", trace, "--seed", "1", out="other")
    assert other.code == 12 and "--seed" in other.result["reason"]


def test_a_damaged_trace_is_refused_or_reads_the_same(trace, tmp_path):
    def contents(path):
        opened = open_trace(path)
        return opened.manifest, {key: (stream.header, list(stream)) for key, stream in opened.streams.items()}

    whole, expected, rng, refusals = trace.read_bytes(), contents(trace), random.Random(0), 0
    for trial in range(120):
        damaged = bytearray(whole[: rng.randrange(len(whole))] if trial % 3 == 0 else whole)
        if trial % 3:
            damaged[rng.randrange(len(whole)) if trial % 3 == 1 else -rng.randrange(1, 200)] ^= 1 << rng.randrange(8)
        (tmp_path / "damaged").write_bytes(damaged)
        try:
            assert contents(tmp_path / "damaged") == expected
        except UsageError:
            refusals += 1
    assert refusals > 80


@pytest.mark.parametrize("role", ["reference", "suspect"])
def test_a_trace_outvotes_a_repeatable_fault(trace, command_here, role):
    run = command_here("run", *JOB, "--trace", trace, *inject(f"{REPEATABLE},role={role}"))
    assert (run.code, run.result["culprit"]["role"], run.result["culprit"]["rank"]) == (11, role, 1)


def test_a_trace_from_another_environment_does_not_vote(trace, command_here, monkeypatch):
    monkeypatch.setenv("NCCL_ALGO", "Tree")
    run = command_here("run", *JOB, "--trace", trace, *inject(REPEATABLE))
    assert run.code == 10 and "did not vote: it differs from the reference in NCCL_ALGO" in run.result["reason"]


def test_a_resumed_run_is_compared_with_an_unbroken_one(command_here):
    assert command_here("record", "--trace", "t", *RESUMABLE).code == 0
    whole, partial = (
        command_here("verify", "--trace", "t", "--step-offset", "3", *RESUMABLE, how, out=how)
        for how in ("whole", "partial")
    )
    assert (whole.code, partial.code, partial.first) == (0, 10, (4, 0, "update", "0.weight"))
    assert "of 3 steps agree" in whole.result["reason"] and "bounds" not in whole.result["reason"]
    idle = command_here("verify", "--trace", "t", *inject("site=nowhere"), *RESUMABLE, out="idle")
    assert "--inject site=nowhere met no probe" in idle.stdout
    with pytest.raises(UsageError, match="never run from a file"):
        command_here("verify", "--trace", "t")


@pytest.mark.parametrize(("flaw", "exit_code"), [("threads", 12), ("clock", 10)])
def test_another_environment_excuses_only_a_script_that_repeats_itself(command_here, tmp_path, flaw, exit_code):
    code = "import os, sys, time, torch\ntorch.set_num_threads(int(os.environ['PAIRING_RUN']))\n"
    code += "torch.nn.ReLU()(torch.tensor(time.time_ns() if sys.argv[1] == 'clock' else torch.get_num_threads()))"
    (tmp_path / "script.py").write_text(code)
    command = ("--trace", "t", "--", sys.executable, "script.py", flaw)
    assert [command_here(each, *command, out=each).code for each in ("record", "verify")] == [0, exit_code]


def test_an_interrupted_script_is_not_recorded(command_here, tmp_path):
    (tmp_path / "script.py").write_text("""import signal, torch
try:
    torch.nn.ReLU()(torch.ones(2)); signal.raise_signal(signal.SIGINT)
except KeyboardInterrupt:
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler""")
    run = command_here("record", "--trace", "t", "--", sys.executable, "script.py")
    assert run.code == 13 and "after SIGINT" in run.result["reason"] and not (tmp_path / "t").exists()
