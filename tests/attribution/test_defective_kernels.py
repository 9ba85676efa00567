"""Whole pairs, in memory, with a kernel that is broken underneath torch on one side."""

import json
import math
import os
import shlex
import zipfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pairing.builtin.weights import initial_weights
from pairing.cli.main import dispatch
from pairing.operators import repro
from pairing.report.schema import result_model
from pairing.store.folder import RunFolder
from pairing.store.state import RunState
from pairing.verdict.rules import judge
from tests.support.commands import AMPLE
from tests.support.defective_pairs import ATTENTION, BACKWARD, MM, OPTIMIZER, ROLES, SILU, SOFTMAX
from tests.support.kernels import Defect, planted
from tests.support.memory import run_job, run_script, this_rank

JOB = {"steps": 2000, "fail_fast": True, "attribution_budget": AMPLE, "seq_len": 8, "batch_size": 1}
needs_two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one core")


@pytest.fixture(autouse=True)
def reproducer_in_this_thread(monkeypatch):
    """A new process would not have the thread's defect."""

    def run(command, **_):
        return SimpleNamespace(returncode=repro.main(command[-2:], Path(command[-3]).parent), stdout="…")

    monkeypatch.setattr(
        "pairing.attribution.tester.subprocess", SimpleNamespace(run=run, PIPE=0, TimeoutExpired=OSError)
    )


@contextmanager
def broken(defect, *roles, rank=None):
    with planted(
        defect, lambda: getattr(this_rank, "role", None) in roles and rank in (None, getattr(this_rank, "number", 0))
    ):
        yield


def assert_convicted(run, defect, role, evidence):
    result, other = run.result, ROLES[role == "reference"]
    assert (run.code, result["culprit"]["role"], result["first_divergence"]["op"]) == (11, role, defect.op), run.stdout
    jsonschema.validate(result, result_model().model_json_schema(mode="serialization"))
    found, runs = result["attribution"], result["attribution"][role]["runs"]
    assert set(found["evidence"]) - {"replay"} == evidence and "seen once" not in run.stdout, run.stdout
    assert found[other]["wrong"] == 0 and found[other]["runs"] > 0
    assert abs(found[role]["wrong"] - defect.rate * runs) <= 5 * math.sqrt(defect.rate * (1 - defect.rate) * runs)
    with planted(defect):
        assert repro.main([], run.folder / result["reproducer"]) == 1
    assert repro.main([], run.folder / result["reproducer"]) == 0


@pytest.mark.parametrize(
    ("defect", "role", "job", "evidence"),
    [
        (Defect(SILU), "suspect", {}, {"float64", "shuffle"}),
        (Defect(MM, error="lowest"), "reference", {"mode": "param-sync"}, {"shuffle"}),
        (Defect(MM, error="zero", tie="values"), "suspect", {"mode": "drift"}, {"float64"}),
        (Defect(BACKWARD, 0.5, "lowest"), "reference", {"mode": "drift"}, {"repetition"}),
        (Defect(ATTENTION, 0.01, "nan"), "suspect", {}, {"repetition", "float64"}),
        pytest.param(Defect(SILU, 0.001, "lowest", "lane"), "suspect", {}, {"repetition"}, marks=pytest.mark.extended),
        (Defect(SILU, error="exponent", tie="dtype"), "reference", {"dtype": "bfloat16"}, {"float64", "shuffle"}),
        (Defect(OPTIMIZER, error="lowest", tie="lane"), "suspect", {"steps": 1}, {"shuffle"}),
        (Defect(OPTIMIZER, 0.5), "reference", {"mode": "drift"}, {"repetition", "float64"}),
        (Defect("aten.mul.Tensor"), "suspect", {}, {"float64", "shuffle"}),
    ],
    ids=lambda each: f"{each.op}-{each.rate}-{each.error}-{each.tie}" if isinstance(each, Defect) else None,
)
def test_a_defective_kernel_is_convicted_with_its_operator_rate_and_reproducer(tmp_path, defect, role, job, evidence):
    with broken(defect, role):
        run = run_job(tmp_path, **JOB | job)
    assert_convicted(run, defect, role, evidence)
    assert run.result["culprit"]["core"] is None


@pytest.mark.parametrize("role", ROLES)
def test_the_wrong_bits_are_the_operators_own_and_the_culprits_departure(tmp_path, role):
    """A defect that only ever sets the lowest bit. At the probe, a whole row has gone wrong."""

    class StuckAtOne(Defect):
        def strike(self, output):
            output.detach().view(torch.int32).numpy().flat[5::16] |= 1

    with broken(StuckAtOne(SILU), role):
        run = run_job(tmp_path, **JOB)
    values = run.result["attribution"]["values"]
    assert [(each["bit"], each["direction"]) for each in values["flips"]] == [(0, "0→1")] and values["periods"] == [16]
    assert len({each["bit"] for each in run.result["evidence"]["flips"]}) > 1


@pytest.mark.parametrize("bits", [1, 4, 7])
def test_a_defect_that_hides_a_healthy_kernels_rounding_never_accuses_the_healthy_side(tmp_path, bits):
    class ClearsLowBits(Defect):
        def strike(self, output):
            output.detach().view(torch.int32).numpy()[...] &= -1 << bits

    with broken(ClearsLowBits(ATTENTION), "suspect"):
        run = run_job(tmp_path, **JOB | {"seq_len": 32})
    assert run.result["first_divergence"]["op"] == ATTENTION and not run.events("attribution")[-1].shuffles["reference"]


@needs_two_cores
def test_a_core_that_alone_errs_is_named(tmp_path):
    core = max(os.sched_getaffinity(0))
    defect = Defect(SILU, error="lowest", tie="core", core=core)
    with broken(defect, "suspect"):
        run = run_job(tmp_path, **JOB)
    assert_convicted(run, defect, "suspect", {"repetition", "other-devices"})
    assert run.result["culprit"]["core"] == core and f"core {core} alone" in run.stdout


def test_each_device_is_attributed_once_and_the_run_goes_on(tmp_path):
    with broken(Defect(SILU), "suspect", rank=1), broken(Defect(BACKWARD), "suspect", rank=0):
        run = run_job(tmp_path, dp=2, **JOB | {"steps": 4, "fail_fast": False})
    last = {each.number: each for each in run.events("attribution")}
    assert [(each.operator.rank, each.operator.name, each.reproducer.folder) for each in last.values()] == [
        (1, SILU, "reproducer"),
        (0, BACKWARD, "reproducer-2"),
    ]
    assert (run.code, run.result["steps"], run.result["culprit"]["rank"], len(run.digests)) == (11, 4, 1, 1)
    assert (
        max(each.seconds for each in run.events("step")[1:])
        < (run.events("ended")[0].time - run.events("started")[0].time) / 2
    )


def test_an_error_that_a_collective_carries_is_traced_to_the_rank_that_made_it(tmp_path):
    """With two replicas, `cat` fills the bucket. Rank 0 spoils the part that rank 1 receives."""

    class InTheLastShare(Defect):
        def strike(self, output):
            if output.shape[0] == 2 and output.ndim == 2:
                output.detach().numpy()[1, 5] += 1

    with broken(InTheLastShare("aten.cat.default"), "suspect", rank=0):
        run = run_job(tmp_path, dp=2, **JOB)
    assert (run.first[1:3], run.result["first_divergence"]["op"]) == ((1, "reduced"), "aten.cat.default")
    assert (run.code, run.result["culprit"]["rank"]) == (11, 0)


def test_real_inputs_are_used_only_where_random_ones_show_nothing(tmp_path):
    class OnOneValue(Defect):
        seen = None

        def strike(self, output):
            values = output.detach().numpy().flat
            type(self).seen = values[5] if self.seen is None else self.seen
            values[5] *= -1 if values[5] == self.seen else 1

    with broken(OnOneValue(SILU), "suspect"):
        run = run_job(tmp_path, **JOB)
    stored = json.loads((run.folder / "reproducer/operator.json").read_text())
    assert (
        stored["has_real_inputs"] and stored["call"]["inputs"][0]["shape"] == [8, 1, 16] and "REAL inputs" in run.stdout
    )


def test_a_lowest_bit_that_is_tied_to_the_value_takes_a_third_device(tmp_path, command_here):
    job, defect = ("--steps", "1", "--seq-len", "8", "--device", "cpu"), Defect(SILU, error="lowest", tie="values")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pairing.pair.coordinator.trace_vote._was_recorded_on", lambda *_: False)
        command_here("record", *job, "--trace", "third.trace", out="recorded")
        with broken(defect, "reference"):
            alone = command_here("run", *job, "--attribution-budget", AMPLE, out="alone")
            voted = command_here("run", *job, "--attribution-budget", AMPLE, "--trace", "third.trace", out="voted")
    assert (alone.code, alone.result["first_divergence"]["op"], alone.result["reproducer"]) == (10, SILU, None)
    assert "no test shows which is right" in alone.result["reason"] and "--trace" in alone.stdout.splitlines()[0]
    assert_convicted(voted, defect, "reference", {"trace"})
    assert (voted.folder / "vote.trace").read_bytes() == (tmp_path / "third.trace").read_bytes()


def test_a_fault_that_never_shows_again_keeps_its_replay_verdict_after_5000_tries(tmp_path):
    run = run_job(tmp_path, "site=embed,step=1", **JOB)
    assert (run.code, run.result["attribution"]["evidence"], run.result["reproducer"]) == (11, ["replay"], None)
    tries = run.events("attribution")[-1].block_tries  # Each core's share is rounded up.
    assert 5000 <= tries < 5000 + os.cpu_count()
    assert f"It was not reproduced in {tries:,} tries." in run.result["reason"] and "seen once" in run.stdout


def test_the_verdict_waits_for_attribution_and_a_stop_at_any_event_keeps_the_evidence_so_far(tmp_path):
    with broken(Defect(SILU, 0.01), "suspect"):
        run = run_job(tmp_path, **JOB)
    events = list(RunFolder(run.folder).events())
    numbers = [number for number, each in enumerate(events) if each.event == "attribution"]
    for end in range(numbers[0] + 1, numbers[-1] + 1):
        judgement = judge(RunState.of(events[:end]))
        assert judgement.verdict == "diverged" and "attribution is under way" in judgement.reason
    stopped = judge(RunState.of([*events[: numbers[-2]], events[-1]]))
    assert stopped.verdict == "faulty" and SILU in stopped.reason


def test_no_replays_means_no_attribution(tmp_path):
    with broken(Defect(SILU), "suspect"):
        run = run_job(tmp_path, max_replays=0, steps=1)
    assert (run.code, run.events("attribution")) == (10, [])


def test_a_block_over_the_cap_is_not_kept_and_the_result_says_so(tmp_path, monkeypatch):
    for module in ("operators.blocks", "operators.operator_log", "attribution.isolation"):
        monkeypatch.setattr(f"pairing.{module}.MAX_KEPT_BYTES", 1000)
    with broken(Defect(SILU), "suspect"):
        run = run_job(tmp_path, **JOB)
    assert (run.code, run.result["first_divergence"]["op"]) == (10, SILU) and "over the cap" in run.result["reason"]


@pytest.mark.slow
def test_an_update_is_repeated_in_chunks(tmp_path, monkeypatch):
    class InLateElements(Defect):
        """Of the embedding, where the weights of the last token alone have this value."""

        def strike(self, output):
            values = output.detach().numpy()
            values[abs(abs(values) - 7) < 0.1] *= -1

    def marked(architecture, *more):
        for name, weight in initial_weights(architecture, *more):
            weight[-1:] = 7 if name == "embed.weight" else weight[-1:]
            yield name, weight

    monkeypatch.setattr("pairing.builtin.trainer.initial_weights", marked)
    monkeypatch.setattr("pairing.builtin.capture._CHUNK_ELEMENTS", 12_000)
    monkeypatch.setattr("pairing.attribution.isolation.CLEAN_TRIES", 200)
    with broken(InLateElements(OPTIMIZER), "suspect"):
        run = run_job(tmp_path, **JOB)
    operator = run.events("attribution")[-1].operator
    assert (run.code, operator.name, operator.shapes[0]) == (11, OPTIMIZER, (256 * 128 - 24_000,))


_WEIGHTS, _DATA = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


class Net(nn.Module):
    def __init__(self, after=lambda x: x):
        super().__init__()
        self.weight, self._after = nn.Parameter(_WEIGHTS[0] / 4), after

    def forward(self, x):
        return self._after(F.silu(x @ self.weight)).softmax(-1)


def train(role, after=lambda x: x):
    this_rank.role, this_rank.number, model = role, 0, Net(after)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for batch in _DATA.repeat(10, 1, 1):
        optimizer.zero_grad()
        model(batch).square().sum().backward()
        optimizer.step()


SCRIPT = {"attribution_budget": AMPLE, "fail_fast": True, "reruns": 2}


@pytest.mark.parametrize(
    ("defect", "role", "mode", "evidence"),
    [
        (Defect(SOFTMAX, 0.5, "lowest"), "suspect", "lockstep", {"repetition"}),
        (Defect(MM, error="nan"), "reference", "param-sync", {"float64", "shuffle"}),
        (Defect(BACKWARD, 0.5), "suspect", "drift", {"repetition", "float64"}),
        (Defect(OPTIMIZER, error="exponent", tie="values"), "reference", "lockstep", {"float64"}),
    ],
    ids=lambda each: f"{each.op}-{each.rate}-{each.error}-{each.tie}" if isinstance(each, Defect) else None,
)
def test_a_script_needs_no_edit(tmp_path, defect, role, mode, evidence):
    with broken(defect, role):
        run = run_script(tmp_path, train, mode=mode, **SCRIPT)
    assert_convicted(run, defect, role, evidence)
    assert "test_defective_kernels.py:" in run.result["first_divergence"]["source"]


def _behind_torchs_back(x, role):
    y = x.clone()
    y.detach().numpy()[0, 0] += role == "suspect"
    return y


@pytest.mark.parametrize(
    ("after", "words"),
    [
        (_behind_torchs_back, "no operator of torch's wrote"),
        (lambda x, role: x * (1 + (role == "suspect")), "aten.mul.Tensor at"),
        (lambda x, role: x.add(x, alpha=2 + (role == "suspect")), "alpha (2 against 3)"),
        (lambda x, role: x.relu() if role == "suspect" else x.tanh(), "where the suspect calls"),
    ],
)
def test_a_difference_that_no_kernel_of_torchs_made_names_no_operator_and_accuses_nobody(tmp_path, after, words):
    run = run_script(tmp_path, lambda role: train(role, lambda x: after(x, role)), **SCRIPT)
    assert (run.code, run.result["first_divergence"]["op"]) == (10, None) and words in run.result["reason"], run.stdout


def test_an_operator_that_races_on_one_side_only_with_several_threads_accuses_nobody(tmp_path):
    def with_threads(role):
        torch.set_num_threads(2)
        train(role)

    try:
        with broken(Defect(SILU, 0.5, "lowest", "threads"), "suspect"):
            run = run_script(tmp_path, with_threads, **SCRIPT)
    finally:
        torch.set_num_threads(1)
    assert (run.code, run.result["culprit"]) == (10, None) and "with 2 threads, and not with one" in run.result[
        "reason"
    ]


def test_a_bundles_own_command_gives_its_verdict(command_here):
    run = command_here(
        "run",
        "--device",
        "cpu",
        "--seq-len",
        "8",
        "--steps",
        "1",
        "--inject",
        "op=silu,bit=0,role=reference",
        "--attribution-budget",
        AMPLE,
    )
    assert dispatch(["report", str(run.folder), "--bundle"]) == 0
    _, *line = shlex.split(zipfile.ZipFile(run.folder / "bundle.zip").read("reproduce.txt").decode().splitlines()[-1])
    assert run.code == command_here(*line, out="again").code == 11


def test_the_same_defect_on_both_sides_accuses_nobody_even_where_one_replay_singles_out_a_side(tmp_path):
    with broken(Defect(SILU, 0.01), *ROLES):
        run = run_job(tmp_path, **JOB)
    assert sorted(bool(each["unrepeated"]) for each in run.result["replays"]) == [False, True]
    assert (run.code, run.result["culprit"]) == (10, None) and "varying results on both sides" in run.result["reason"]
