import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from pairing.builtin import operator_round
from pairing.builtin.inputs import load_inputs
from pairing.builtin.job_workload import BuiltIn
from pairing.builtin.mesh import Mesh
from pairing.builtin.normals import Normals
from pairing.builtin.round_plan import round_at, types_in
from pairing.builtin.rounds import RoundTrainer
from pairing.config.job import ROUND_TYPES, Job
from pairing.config.presets import with_config
from pairing.probe.loop import train
from pairing.probe.tap import Tap
from pairing.store.kinds import RunKind
from tests.support.commands import AMPLE
from tests.support.kernels import Defect, planted
from tests.support.memory import run_job, this_rank

CPU = torch.device("cpu")


def checksums(run):
    return [step.checksums["reference"] for step in run.events("step") if step.step]


@pytest.mark.parametrize("layout", [{}, {"tp": 2, "dp": 2, "mode": "param-sync"}])
def test_a_round_is_the_same_whatever_ran_before_it_and_differs_from_every_other(tmp_path, layout):
    whole, some = run_job(tmp_path / "a", rounds=6, **layout), run_job(tmp_path / "b", round=[6, 4, 1], **layout)
    assert (whole.code, some.code, whole.result["steps"]) == (0, 0, 12) and len(set(checksums(whole))) == 12
    assert checksums(some) == [checksums(whole)[step] for step in (10, 11, 6, 7, 0, 1)]
    assert "float32, bfloat16, float16; matmuls in float64, int8, float8" in whole.result["reason"]


def test_a_fault_spoils_no_later_round_even_with_no_overwrites(tmp_path):
    run = run_job(tmp_path, "site=layers.0.mlp,step=1,bit=22", rounds=3, mode="drift")
    assert [step.step for step in run.events("step") if step.mismatched] == [1, 2]


def test_the_rounds_go_through_every_type_and_then_through_scales_and_stay_finite():
    job, seen = Job(rounds=20, seq_len=16, batch_size=1), {}

    class Note(Tap):
        def __call__(self, key, tensor):
            assert tensor.float().isfinite().all(), key
            if key.step % 2 and (key.phase, key.site) in (("forward", "layers.0"), ("forward", "matmul.float64")):
                seen.setdefault(tensor.dtype, []).append(math.log2(tensor.float().std()))
            return tensor

    list(train(RoundTrainer(job, load_inputs(job), Mesh(), CPU, Tap()), range(1, 41), Note()))
    spans = {dtype: max(each) - min(each) for dtype, each in seen.items()}
    assert list(spans) == [torch.float32, torch.bfloat16, torch.float16, torch.float64]
    assert min(spans[torch.float32], spans[torch.bfloat16], spans[torch.float64]) > 18 and spans[torch.float16] > 4


@pytest.mark.parametrize(("options", "code"), [({}, 11), ({"round_type": ["float32", "float16"]}, 0)])
def test_a_fault_in_one_type_shows_only_in_its_rounds(tmp_path, options, code):
    with planted(Defect("aten.silu.default", tie="dtype"), lambda: this_rank.role == "suspect"):
        run = run_job(tmp_path, rounds=4, fail_fast=True, attribution_budget=AMPLE, **options)
    assert run.code == code and (not code or (run.first[0], run.result["attribution"]["dtype"]) == (3, "bfloat16"))


@pytest.mark.parametrize(
    "op",
    [
        pytest.param("aten.mm.default", marks=pytest.mark.extended),
        "aten._int_mm.default",
        pytest.param("aten._scaled_mm.default", marks=pytest.mark.extended),
    ],
)
def test_a_plain_operator_is_isolated_and_convicted(tmp_path, op):
    run = run_job(
        tmp_path, f"op={op},bit=20,probability=0.7", round=[4], rounds=3, fail_fast=True, attribution_budget=AMPLE
    )
    assert (run.code, run.result["first_divergence"]["op"]) == (11, op), run.stdout


def test_the_pass_over_memory_shows_a_bit_that_is_stuck_at_either_value(monkeypatch):
    class Stuck(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            if operator is torch.ops.aten.copy_.default:
                result.numpy()[[5, 9]] = [result.numpy()[5] | 4, result.numpy()[9] & ~2]
            return result

    def wrong_bits():
        return dict(operator_round.run_operators(Normals([0], CPU), 1, CPU))["memory"]

    assert not wrong_bits().any()
    monkeypatch.setattr(operator_round, "unobserved", Stuck)
    assert wrong_bits()[[5, 9]].tolist() == [4, 2] and wrong_bits().count_nonzero() == 2


@given(st.lists(st.integers(1, 30), max_size=5), st.lists(st.sampled_from(ROUND_TYPES), max_size=3), st.integers(0, 40))
def test_the_types_that_were_covered_are_those_of_the_rounds_that_ran(listed, types, num_rounds):
    job = Job(round=listed, round_type=types)
    ran = [round_at(job, place).type for place in range(1, num_rounds + 1)]
    assert types_in(job, num_rounds) == {each: ran.count(each) for each in ran}


def test_only_a_type_that_is_asked_for_narrows_the_rounds():
    assert with_config({"rounds": 2, "dtype": "float32"}, None).dtypes == ["float32"]
    assert BuiltIn.accept(with_config({"rounds": 2, "preset": "soak"}, None), RunKind.PAIR).dtypes == [
        "float32",
        "bfloat16",
        "float16",
    ]
