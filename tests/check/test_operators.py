"""The first operator that differs is asked what it was given, and whether it repeats."""

import json
import subprocess
import sys

import pytest

from pairing.cli.main import dispatch
from pairing.hardware.inventory import physical_cores, usable_cores
from tests.support.commands import pairing
from tests.support.kernels import Defect
from tests.support.programs import SCRIPTS
from tests.support.scripts import line_at, written_script

pytestmark = pytest.mark.slow
CORES = physical_cores(usable_cores())
WIDE = """model = torch.nn.Sequential(torch.nn.Linear(3, 16), torch.nn.Tanh())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)"""
EXTENDED = pytest.mark.extended


def devices_in(folder, capsys):
    dispatch(["history", str(folder), "--json"])
    return json.loads(capsys.readouterr().out)["devices"]


@pytest.mark.parametrize(
    ("op", "rate", "steps"),
    [("aten.tanh.default", 0.5, 20), pytest.param("aten.mm.default", 0.02, 400, marks=EXTENDED)],
)
def test_a_check_on_a_bad_chip_ends_as_a_watch_would(tmp_path, capsys, op, rate, steps):
    defect = Defect(op, rate, "lowest").environment()
    run = pairing("check", *written_script(tmp_path, WIDE, steps=steps), out=tmp_path / "run", env=defect)
    assert (run.code, run.result["attribution"]["op"], run.result["first_divergence"]["op"]) == (11, op, op), run.stdout
    assert run.result["culprit"]["role"] == "suspect" and "clock" not in run.stdout
    assert [each["verdict"] for each in devices_in(tmp_path, capsys)] == ["faulty"]
    reproducer = [sys.executable, run.folder / run.result["reproducer"] / "repro.py", "--device", f"cpu:{CORES[0]}"]
    assert subprocess.run(reproducer, capture_output=True).returncode == 0


@EXTENDED
def test_so_does_one_whose_compiled_code_errs_too_seldom_for_a_rerun_to_meet(tmp_path):
    before = f"{WIDE}\nmodel = torch.compile(model, backend='eager')"
    defect = Defect("aten.tanh.default", 0.004).environment()
    run = pairing("check", "--runs", 9, *written_script(tmp_path, before, steps=300), out=tmp_path / "run", env=defect)
    assert (run.code, run.result["attribution"]["op"]) == (11, "aten.tanh.default"), run.stdout


@EXTENDED
@pytest.mark.parametrize(("tie", "code"), [("position", 10), ("core", 11)])
def test_a_verify_on_a_chip_that_errs_every_time_does_not_blame_the_recording(tmp_path, tie, code):
    if tie == "core" and len(CORES) < 2:
        pytest.skip("it takes two cores")
    pinned = f"{WIDE}\nos.sched_setaffinity(0, {{{CORES[0]}}})"
    command = "--trace", tmp_path / "t", *written_script(tmp_path, pinned, steps=2)
    pairing("record", *command, out=tmp_path / "recorded")
    run = pairing(
        "verify", *command, out=tmp_path / "run", env=Defect("aten.tanh.default", tie=tie, core=CORES[0]).environment()
    )
    assert (run.code, run.result["attribution"]["op"]) == (code, "aten.tanh.default"), run.stdout
    assert run.result["reproducer"] and "odd one" not in run.stdout
    assert code == 10 or (run.result["culprit"]["role"], run.result["culprit"]["core"]) == ("suspect", CORES[0])


@EXTENDED
def test_an_operator_that_varies_with_threads_is_software_and_takes_few_launches(command_here, tmp_path, capsys):
    before = "torch.set_num_threads(2)\nrows, values = torch.randint(4, (400_000,)), torch.randn(400_000)\n"
    before += "scale = sum(torch.zeros(4).index_put_((rows,), values, accumulate=True) for _ in range(20))[:3]  # FAULT"
    run = command_here("check", "--runs", 20, *written_script(tmp_path, before, steps=1))
    cause, first = run.result["cause"], run.result["first_divergence"]
    assert (run.code, cause["kind"], cause["confirmed"]) == (10, "nondeterministic-op", True), run.stdout
    assert "index_put" in first["op"] and "FAULT" in line_at(first["source"]) and not devices_in(tmp_path, capsys)


def test_a_kernel_that_the_script_replaces_convicts_no_device(command_here, tmp_path):
    before = f"{WIDE}\nimport runpy\nkernels = runpy.run_path({str(SCRIPTS.parent / 'support/kernels.py')!r})\n"
    before += "defect = kernels['Defect']('aten.tanh.default', 0.5)\n"
    before += "(planted := kernels['planted'](defect, rng=random.SystemRandom())).__enter__()"
    run = command_here("check", *written_script(tmp_path, before, steps=20))
    assert (run.code, run.result["first_divergence"]["op"]) == (10, "aten.tanh.default"), run.stdout
    assert "in the script's own process, and in none in a new one" in run.result["cause"]["detail"]


@EXTENDED
def test_equal_values_at_another_alignment_are_named_with_the_line_that_placed_them(tmp_path):
    before = f"{WIDE}\nskip = int(os.environ['PAIRING_RUN']) - 1\n"
    before += (
        "rows = torch.zeros(skip + 12)[skip:].view(4, 3)\nrows.copy_(torch.randn(4, 3))\nscale = rows.tanh().sum(0)"
    )
    environment = Defect("aten.tanh.default", error="lowest", tie="alignment").environment()
    run = pairing("check", *written_script(tmp_path, before, steps=1), out=tmp_path / "run", env=environment)
    cause = run.result["cause"]
    assert (run.code, cause["kind"], cause["confirmed"]) == (10, "memory-layout", True), run.stdout
    assert "4 bytes past" in cause["detail"] and "torch.zeros" in line_at(run.result["first_divergence"]["source"])


def test_equal_contributions_that_are_summed_in_another_order_are_named(command_here):
    run = command_here("check", "--", sys.executable, SCRIPTS / "summing.py")
    assert (run.code, run.result["cause"]["kind"], run.result["cause"]["confirmed"]) == (10, "reduction-order", True), (
        run.stdout
    )
