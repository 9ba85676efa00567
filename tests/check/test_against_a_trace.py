"""What `verify` makes of a script that differs from its trace, and of one that only seems to."""

import json
import sys

import pytest

from pairing.cli.main import dispatch
from tests.support.commands import QUICK, inject, pairing
from tests.support.programs import ROOT
from tests.support.scripts import line_at, written_script

ONCE = inject("site=1,phase=forward,step=3,bit=30")
RESUMING = """import os, sys, torch
torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Linear(64, 48), torch.nn.Tanh(), torch.nn.Linear(48, 1))
optimizer, data, start = torch.optim.SGD(net.parameters(), 0.1, momentum=0.5), torch.randn(12, 1, 64), 0
gain = 1.0  # GAIN
if sys.argv[2:]:
    saved = torch.load("saved.pt")
    net.load_state_dict(saved["net"]), optimizer.load_state_dict(saved["optimizer"])
    start, gain = saved["next"], saved["gain"] if "gain" not in sys.argv else gain
    if "strides" in sys.argv:
        net[0].weight.data = net[0].weight.data.t().contiguous().t()  # STRIDES
    for parameter, gradient in zip(net.parameters(), saved["gradients"]):
        parameter.grad = None if "gradients" in sys.argv else gradient
for number in range(start, 12):
    (net(data[number]) * gain).square().sum().backward()
    if number % 3 == 2:
        optimizer.step(), optimizer.zero_grad()
    gain *= 0.9
    if number + 1 == int(sys.argv[1]) and not start:
        state = {"net": net.state_dict(), "optimizer": optimizer.state_dict(), "next": number + 1, "gain": gain}
        torch.save(state | {"gradients": [each.grad for each in net.parameters()]}, "saved.pt")
"""


@pytest.fixture
def resume(command_here, tmp_path):
    def run(after, mistake):
        (tmp_path / "train.py").write_text(RESUMING)
        command = "--", sys.executable, "train.py", after
        command_here("record", "--trace", "t", *command, out="recorded")
        return command_here("verify", "--trace", "t", "--step-offset", "auto", *command, mistake)

    return run


@pytest.fixture
def history(tmp_path, capsys):
    def devices():
        dispatch(["history", str(tmp_path), "--json"])
        return json.loads(capsys.readouterr().out)["devices"]

    return devices


@pytest.mark.parametrize(("after", "words"), [(4, "step 1 and 1 backward pass;"), (8, "step 2 and 2 backward passes")])
def test_a_right_resume_between_micro_batches_matches(resume, history, after, words):
    run = resume(after, "none")
    assert (run.code, run.result["warnings"]) == (0, []) and f"resumes exactly, after {words}" in run.stdout
    assert not history()


def test_a_gradient_that_was_not_restored_is_named(resume, history):
    run = resume(5, "gradients")
    assert (run.code, run.first) == (10, (2, 0, "reduced", "0.weight"))
    assert "the gradient that 0.weight had accumulated" in run.result["cause"]["detail"] and not history()


def test_a_variable_that_was_not_restored_is_named_with_the_size_of_its_effect(resume, history):
    run = resume(6, "gain")
    assert run.code == 10 and "GAIN" in line_at(run.result["first_divergence"]["source"]), run.stdout
    assert "save gain" in run.result["cause"]["fix"] and "the losses differ most at step" in run.stdout
    assert "odd one" not in run.stdout and "in the data" not in run.stdout and not history()


def test_equal_weights_with_other_strides_are_named_with_their_line(resume):
    run = resume(6, "strides")
    cause, first = run.result["cause"], run.result["first_divergence"]
    assert (run.code, cause["kind"], cause["confirmed"]) == (10, "memory-layout", True), run.stdout
    assert "0.weight has strides (1, 48)" in cause["detail"] and "STRIDES" in line_at(first["source"])
    assert first["op"] in ("aten.addmm.default", "aten.mm.default") and first["difference"]["largest"] < 1e-5


@pytest.mark.parametrize(("odd", "recorded", "verified"), [("trace", ONCE, ()), ("new run", (), ONCE)])
def test_reruns_tell_which_run_had_the_one_off_fault(command_here, tmp_path, odd, recorded, verified):
    script = written_script(tmp_path)
    command_here("record", "--trace", "t", *recorded, *script, out="recorded")
    run = command_here("verify", "--trace", "t", *verified, *script)
    assert (run.code, run.first, run.result["odd_run"], run.result["culprit"]) == (
        10,
        (3, 0, "forward", "1"),
        odd,
        None,
    )
    assert f"{'the recording' if recorded else 'this run'} is the odd one" in run.stdout.splitlines()[0]
    assert "data" not in run.result["cause"]["fix"]


@pytest.mark.parametrize(("odd", "recorded", "verified"), [("trace", True, False), ("new run", False, True)])
def test_so_they_do_for_the_built_in_job(command_here, odd, recorded, verified):
    fault = inject("site=layers.1.mlp,step=2")
    command_here("record", "--trace", "t", *QUICK, "--steps", 3, *(fault if recorded else ()), out="recorded")
    run = command_here("verify", "--trace", "t", *(fault if verified else ()))
    assert (run.code, run.result["odd_run"]) == (10, odd)


def test_only_an_odd_result_that_no_setting_could_explain_is_a_sighting(command_here, tmp_path, history):
    glitch = "loss = loss * (2 if step == 3 and os.environ['PAIRING_RUN'] == '1' else 1)"
    command_here("record", "--trace", "t", *written_script(tmp_path, each_step=glitch), out="recorded")
    changed = command_here("verify", "--trace", "t", *written_script(tmp_path, "scale = 2"), out="changed")
    assert changed.code == 10 and "the script changed" in changed.stdout and not history()
    same = command_here("verify", "--trace", "t", *written_script(tmp_path, each_step=glitch), out="same")
    assert same.result["odd_run"] == "trace" and "same arguments and files" in same.stdout and not history()
    once = written_script(tmp_path, each_step="loss = loss * (2 if step == 3 and not os.system('rm glitch') else 1)")
    command_here("record", "--trace", "steady", *once, out="recorded again")
    (tmp_path / "glitch").touch()
    assert command_here("verify", "--trace", "steady", *once).result["odd_run"] == "new run"
    assert [(each["verdict"], each["sightings"]) for each in history()] == [("diverged", 1)]


def test_a_script_that_does_not_repeat_itself_is_diagnosed_as_by_a_check(command_here, tmp_path):
    script = written_script(tmp_path, "scale = numpy.random.default_rng().random()  # FAULT")
    command_here("record", "--trace", "t", *script, out="recorded")
    run = command_here("verify", "--trace", "t", *script)
    assert run.result["cause"]["kind"] == "data" and "FAULT" in line_at(run.result["first_divergence"]["source"])
    assert "odd_run" not in run.result
    quick = command_here("verify", "--no-diagnose", "--trace", "t", *script, out="quick")
    assert (quick.code, quick.launches) == (10, 1)


COMPILING = """import sys, torch
torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())
optimizer = torch.optim.SGD(net.parameters(), 0.1)
def loss_of(x):
    return net(x).sum() * (1.001 if "wrong" in sys.argv else 1)
if "function" in sys.argv:
    loss_of = torch.compile(loss_of, backend="eager")
if "module" in sys.argv:
    net = torch.compile(net, backend="eager")
for _ in range(2):
    optimizer.zero_grad(), (net(torch.randn(4)).sum() + loss_of(torch.randn(4))).backward(), optimizer.step()
"""


@pytest.mark.parametrize(
    ("recorded", "verified", "code"),
    [("plain", "module", 0), ("function", "plain", 0), ("module", "function", 0), ("plain", "function wrong", 10)],
)
def test_compiling_one_side_is_no_difference_and_hides_none(command_here, tmp_path, recorded, verified, code):
    (tmp_path / "train.py").write_text(COMPILING)
    command = "--trace", "t", "--", sys.executable, "train.py"
    command_here("record", *command, recorded, out="recorded")
    run = command_here("verify", *command, *verified.split())
    assert run.code == code and "code that the other compiled" in run.stdout, run.stdout


def test_flush_to_zero_is_part_of_the_environment(command_here, tmp_path):
    script = written_script(tmp_path, "torch.set_flush_denormal(os.environ['PAIRING_RUN'] == '2')\nscale = 1e-40")
    command_here("record", "--trace", "t", *script, out="recorded")
    run = command_here("verify", "--trace", "t", *script)
    assert run.code == 12 and "flush-to-zero" in run.result["reason"]


@pytest.mark.extended
def test_a_spike_under_ddp_is_traced_to_one_rank_of_the_recording(tmp_path):
    job = (
        "--",
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        2,
        "--master-port",
        "{port}",
        ROOT / "examples/resumable.py",
    )
    fault = inject("site=0,phase=forward,step=14,rank=1,bit=30")
    pairing("record", "--trace", "t", *fault, *job, out=tmp_path / "night", cwd=tmp_path)
    run = pairing(
        "verify", "--trace", "t", "--step-offset", "auto", *job, "step-10.pt", out=tmp_path / "run", cwd=tmp_path
    )
    assert (run.code, run.first, run.result["odd_run"]) == (10, (14, 1, "forward", "0"), "trace"), run.stdout
    assert "rank 1" in run.stdout.splitlines()[0]


DRAWING = """import random, sys, torch
torch.manual_seed(0), random.seed(0)  # never
net = torch.nn.Linear(2, 2)
optimizer, start = torch.optim.SGD(net.parameters(), 0.1), 2 * len(sys.argv[1:])
if start:
    weights, state = torch.load("saved.pt", weights_only=False)
    net.load_state_dict(weights)
if "early" in sys.argv:
    random.setstate(state)
    name = random.random()  # early
for step in range(start, 4):
    net(torch.ones(2) * random.random() + step).sum().backward(), optimizer.step(), optimizer.zero_grad()
    if step == 1:
        torch.save((net.state_dict(), random.getstate()), "saved.pt")
"""


@pytest.mark.parametrize(("mistake", "fix"), [("never", "save its state"), ("early", "restore the generator last")])
def test_a_generator_that_is_restored_too_early_is_told_from_one_that_never_is(command_here, tmp_path, mistake, fix):
    (tmp_path / "train.py").write_text(DRAWING)
    command = "--", sys.executable, "train.py"
    command_here("record", "--trace", "t", *command, out="recorded")
    run = command_here("verify", "--trace", "t", "--step-offset", "auto", *command, mistake)
    assert fix in run.result["cause"]["fix"] and mistake in line_at(run.result["first_divergence"]["source"]), (
        run.stdout
    )
