"""`Guarded` in one process. Each fault is planted underneath torch, and each right answer is a plain loop's."""

import copy
import json
import math
import random
import runpy
import subprocess
import sys
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
import torch
from torch import nn

from pairing.cli.main import dispatch
from pairing.guarded import Guarded
from tests.support.guarded import ADDMM, MM, UPDATE, WIDTH, Net, Setup, answers, compare, train_guarded, weights_of
from tests.support.kernels import Defect, planted
from tests.support.programs import ROOT

extended = pytest.mark.extended


@pytest.mark.parametrize(
    ("setup", "step", "place"),
    [
        (Setup(fault=(6, 0, MM, "huge", 3), recomputes=True), 6, (6, "gradient", "layers.1.down.weight")),
        (
            Setup(fault=(7, 0, UPDATE, "nan", 2), options={"snapshot_every": 3}),
            8,
            (7, "update", "layers.0.q_proj.weight"),
        ),
        (
            Setup(fault=(6, 0, UPDATE, "huge", 2), options={"snapshot_every": 3}),
            7,
            (6, "update", "layers.0.q_proj.weight"),
        ),
        (Setup(fault=(8, 0, MM, "nan", 3), float16=True, micro_batches=2), 8, (8, "gradient", "layers.1.down.weight")),
        pytest.param(Setup(fault=(1, 0, ADDMM, "nan", 1)), 1, (1, "forward", "loss"), marks=extended),
        pytest.param(
            Setup(fault=(6, 0, ADDMM, "nan", 1), compiled="aot_eager"), 6, (6, "forward", "loss"), marks=extended
        ),
    ],
)
def test_a_one_off_fault_is_placed_and_undone(tmp_path, setup, step, place):
    found = compare(setup, tmp_path / "run")
    assert answers(found, "fault_step", "phase", "site") == {(step, "corruption", *place)}
    assert found["weights"] == found["healthy"]


def test_a_scalers_ordinary_overflows_raise_no_alarm(tmp_path):
    found = compare(Setup(float16=True, steps=14), tmp_path / "run")
    assert (found["alarms"], found["weights"]) == ([], found["healthy"]) and found["scale"] < 2**19


@pytest.mark.parametrize(
    ("factor", "first"), [(math.nan, "the output of layers.0.norm"), (1e3, None), (1e19, "the output of layers.0.norm")]
)
def test_a_poisoned_batch_is_data_and_is_skipped(tmp_path, factor, first):
    found = compare(Setup(poison=(6, 0, 1, factor), micro_batches=3), tmp_path / "run")
    assert answers(found, "rank", "batch_rank", "micro_batch", "not_finite") == {(6, "skipped", None, 0, 1, first)}
    assert found["weights"] == found["healthy"]
    assert json.loads((tmp_path / "run/result.json").read_text())["verdict"] is None


def test_a_resumed_job_goes_on_as_if_never_stopped(tmp_path):
    guards = ["loss-spike", "gradient-spike", "update-monitor", "residual-gain", "gradient-scaling"]
    setup = Setup(poison=(7, 0, 0, 1e3), options={"guards": guards})
    whole = train_guarded(setup, tmp_path / "whole")
    assert train_guarded(replace(setup, resume_at=6), tmp_path / "run") == whole and whole["alarms"]
    steps = [json.loads((tmp_path / name / "result.json").read_text())["steps"] for name in ("run", "run-2")]
    assert steps == [6, 8]


def run_steps(loss_of, model, between=lambda step: None, steps=7, **options):
    """`loss_of` is given a batch and the step."""
    with Guarded(model, torch.optim.AdamW(model.parameters(), lr=0.01), **options) as guarded:
        for step in range(1, steps + 1):
            between(step)
            guarded.step(loss_of, torch.randn(32, 4, generator=torch.Generator().manual_seed(step)), step)
    return guarded


def small_model(*more):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), *more)


def drawing_from(generator, draw):
    """A spike in one attempt alone, as a rare branch on that generator would give."""
    spikes = {6: 1e4}
    return lambda loss, step: loss * (spikes.pop(step, 1) + 0 * float(draw(generator)))


def jittering():
    spikes, calls = {6: 1e4}, count()
    return lambda loss, step: loss * (spikes.pop(step, 1) + 1e-5 * next(calls))


def branching():
    spikes = {6: 1e4}
    return lambda loss, step: loss + spikes.pop(step) if step in spikes else loss


def alternating():
    calls = count()
    return lambda loss, step: loss * (1e4 if step == 6 and next(calls) % 2 == 0 else 1)


@pytest.mark.parametrize(
    ("vary", "why"),
    [
        (lambda: drawing_from(random.Random(0), random.Random.random), "draws from a random.Random"),
        (lambda: drawing_from(np.random.default_rng(0), lambda each: each.random()), "draws from a numpy.Generator"),
        (lambda: drawing_from(torch.Generator(), lambda each: torch.rand((), generator=each)), "a torch.Generator"),
        (jittering, "the replays differ from one another"),
        (branching, "the attempts ran different operators"),
        (alternating, "the replays differ from one another"),
    ],
)
def test_a_step_that_varies_by_itself_is_unresolved_and_never_corruption(vary, why):
    model, varied = small_model(), vary()
    guarded = run_steps(lambda inputs, step: varied(model(inputs).square().mean(), step), model)
    assert guarded.alarms and all(
        (x.outcome, x.rank) == ("unresolved", None) and why in x.detail for x in guarded.alarms
    )
    assert dispatch(["status", str(guarded.folder)]) == 13


def test_a_poisoned_batch_is_still_data_where_the_step_varies():
    model, calls = small_model(), count()

    def loss_of(inputs, step):
        return model(inputs).square().mean() * (1 + 1e-5 * next(calls)) * (1e4 if step == 6 else 1)

    assert {(x.outcome, x.rank) for x in run_steps(loss_of, model).alarms} == {("skipped", None)}


def test_a_forward_fault_has_its_rank_though_the_backward_pass_varies():
    model, calls, struck = small_model(), count(), count()
    model[0].weight.register_hook(lambda gradient: gradient * (1 + 1e-5 * next(calls)))
    with planted(Defect(ADDMM, error="nan"), is_here=lambda: next(struck) == 4):
        guarded = run_steps(lambda inputs, _: model(inputs).square().mean(), model)
    assert {(x.step, x.outcome, x.rank) for x in guarded.alarms} == {(5, "corruption", 0)}


def test_the_global_generators_buffers_and_a_popped_batch_are_put_back():
    def run(strikes):
        random.seed(0), np.random.seed(0)
        model, calls = small_model(nn.BatchNorm1d(4), nn.Dropout()), count()

        def loss_of(batch):
            return (model(batch.pop("inputs")) - random.random() / 9 - np.random.rand() / 9).square().mean()

        with planted(Defect(ADDMM, error="nan"), is_here=lambda: next(calls) == strikes):
            guarded = Guarded(model, torch.optim.SGD(model.parameters(), momentum=0.9))
            losses = [guarded.step(loss_of, {"inputs": torch.randn(64, 4)}) for _ in range(4)]
        return weights_of(model), losses, {each.outcome for each in guarded.alarms}

    assert run(strikes=2) == (*run(strikes=None)[:2], {"corruption"})


@pytest.mark.parametrize("change", ["a variable", "a weight", "a weight's data"])
def test_looking_back_undoes_nothing_that_the_job_changed_between_steps(change):
    def run(**options):
        model, weights = small_model(), {}

        def between(step):
            weights["of the loss"] = 1 + step / 100 * (change == "a variable")
            if change != "a variable":
                with torch.no_grad():
                    (model[0].bias if change == "a weight" else model[0].bias.data).mul_(0.9)

        def loss_of(inputs, step):
            return model(inputs).square().mean() * weights["of the loss"] * (1e4 if step == 6 else 1)

        guarded = run_steps(loss_of, model, between, **options)
        return weights_of(model), {(each.step, each.outcome) for each in guarded.alarms}

    assert run() == run(snapshot_every=0) and run()[1] == {(6, "skipped")}


def with_a_change_before_step_30(change, out=None):
    """Each change makes the loss of that step, or of the next, spike."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    guarded = out and Guarded(model, optimizer, ["gradient-spike", "update-monitor"], out=out)

    def loss_of(inputs):
        return (model(inputs) - inputs[:, :1]).square().mean()

    for step in range(1, 33):
        if step == 30:
            change(model, optimizer)
        if guarded:
            guarded.step(loss_of, torch.randn(256, 4))
        else:
            optimizer.zero_grad(), loss_of(torch.randn(256, 4)).backward(), optimizer.step()
    return weights_of(model), guarded and {each.outcome for each in guarded.alarms}


@pytest.mark.parametrize(
    ("change", "outcome"),
    [
        (lambda _, optimizer: [each["exp_avg_sq"].zero_() for each in optimizer.state.values()], "repeated"),
        (lambda _, optimizer: [each["exp_avg_sq"].data.zero_() for each in optimizer.state.values()], "unresolved"),
        (lambda model, _: model[2].weight.data.mul_(30), "unresolved"),
        (lambda model, _: model[2].weight.detach().mul_(30), "repeated"),
    ],
)
def test_a_change_that_causes_an_alarm_accuses_nobody_and_is_not_undone(tmp_path, change, outcome):
    weights, outcomes = with_a_change_before_step_30(change, tmp_path / "run")
    assert weights == with_a_change_before_step_30(change)[0] and outcome in outcomes <= {outcome, "repeated"}


def test_a_wrong_update_is_undone_though_the_job_clamps_a_weight_at_every_step(tmp_path):
    found = compare(Setup(fault=(6, 0, UPDATE, "huge", 2), clamps=True), tmp_path / "run")
    assert answers(found, "fault_step") == {(7, "corruption", 6)} and found["weights"] == found["healthy"]


def test_an_optimizers_hook_is_called_once_a_step():
    model, calls = small_model(), []
    (optimizer := torch.optim.AdamW(model.parameters())).register_step_post_hook(lambda *_: calls.append(1))
    with Guarded(model, optimizer) as guarded:
        for step in range(1, 9):
            guarded.step(
                lambda inputs: model(inputs).square().mean(), torch.ones(2, 4) * (math.nan if step == 7 else 1)
            )
    assert len(calls) == 7 and {each.outcome for each in guarded.alarms} == {"skipped"}


def test_mistakes_in_the_call_are_named():
    model = small_model()
    for given, message in [
        ((torch.optim.SGD(model.parameters()), model), "was given SGD and"),
        ((model, torch.optim.LBFGS(model.parameters())), "several times in a step"),
        ((model, torch.optim.SGD(small_model().parameters())), "none of this model's parameters"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            Guarded(*given)
    with Guarded(model, torch.optim.SGD(model.parameters())) as guarded, pytest.raises(TypeError, match="not the loss"):
        guarded.step(model(torch.ones(4)).sum())


def test_weights_that_no_replay_explains_are_not_put_down_to_the_data(tmp_path):
    found = train_guarded(
        Setup(fault=(6, 0, UPDATE, "nan", 2), steps=7, options={"snapshot_every": 0}), tmp_path / "run"
    )
    assert answers(found, "not_finite") == {(7, "unresolved", "the weight layers.0.q_proj.weight")}


def test_a_gradient_that_the_data_makes_infinite_is_named_and_never_applied():
    model = small_model()
    guarded = run_steps(lambda x, step: model(x).square().mean() + (model(x) * 0 + (step != 6)).sqrt().mean(), model)
    assert {(x.outcome, x.not_finite) for x in guarded.alarms} == {("skipped", "the gradient of 0.bias")}
    assert model[0].weight.isfinite().all()


@pytest.mark.parametrize("guard", ["abft", "qk-recompute", "residual-gain"])
def test_the_guards_inside_a_model_catch_a_fault_in_a_transformers_llama(llama_folder, guard):
    from transformers import LlamaForCausalLM

    def run(guards, strikes=None):
        model, calls = LlamaForCausalLM.from_pretrained(llama_folder[False]).train(), count()
        model.model.layers = model.model.layers[:1]
        model.gradient_checkpointing_enable()
        guarded, steps = Guarded(model, torch.optim.SGD(model.parameters()), guards), 18 if "-gain" in guard else 2
        for step in range(1, steps + 1):
            tokens = torch.randint(259, (2, 8), generator=torch.Generator().manual_seed(step))
            with planted(Defect(MM, error="huge"), is_here=lambda step=step: step == steps and next(calls) == strikes):
                guarded.step(lambda each: model(each, labels=each, use_cache=False).loss, tokens)
        return weights_of(model), [(each.guard, each.outcome) for each in guarded.alarms]

    query, value = 0, 2
    assert run([guard], value if "-gain" in guard else query) == (run(["gradient-spike"])[0], [(guard, "corruption")])


def test_named_modules_are_checked_under_autocast_and_a_copy_of_the_model_is_left_alone():
    model = Net()
    named = {"blocks": "layers.*", "queries_and_keys": ["down"]}
    guarded = Guarded(model, torch.optim.SGD(model.parameters()), ["abft", "qk-recompute", "residual-gain"], **named)
    teacher = copy.deepcopy(model)
    for _ in range(3):
        guarded.step(torch.autocast("cpu")(lambda x: (model(x) - teacher(x)).float().sum()), torch.randn(8, WIDTH))
    assert not guarded.alarms


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"guards": ["shadow-replica"]}, "is no guard for your own loop"),
        ({"guards": []}, "nothing would be checked"),
        ({"guards": "update-monitor"}, "reads Adam's moments"),
        ({"guards": "residual-gain"}, "name them with blocks="),
        ({"guards": "qk-recompute", "queries_and_keys": "wq"}, "name them with queries_and_keys="),
        ({"guards": "gradient-scaling", "scaler": torch.amp.GradScaler("cpu")}, "would overflow float16"),
        ({"snapshot_every": -1}, "number of steps"),
        ({"clip": -1}, "no gradient norm"),
        ({"out": __file__}, "already exists"),
    ],
)
def test_what_cannot_work_is_refused_at_once(options, message):
    model = small_model()
    with pytest.raises(ValueError, match=message):
        Guarded(model, torch.optim.SGD(model.parameters()), **options)


def test_scaling_refuses_float16_before_it_does_harm():
    model = small_model()
    loss_of = torch.autocast("cpu", torch.float16)(lambda inputs, _: model(inputs).float().sum())
    with pytest.raises(ValueError, match="float16"):
        run_steps(loss_of, model, guards="gradient-scaling")
    assert model[0].weight.isfinite().all()


def test_a_step_that_raises_can_be_followed_by_another_and_a_foreign_state_is_refused():
    model = small_model()
    guarded = Guarded(model, torch.optim.SGD(model.parameters()))
    with pytest.raises(ValueError, match="must return the loss"):
        guarded.step(lambda: model(torch.ones(4)).sum().item())
    guarded.step(lambda: model(torch.ones(4)).sum())
    assert json.loads(guarded.state_dict()["guarded"])["steps"] == 1
    with pytest.raises(ValueError, match="not what the guards' state_dict"):
        guarded.load_state_dict(model.state_dict())


def test_the_example_catches_its_fault_and_history_lists_a_sighting(capsys):
    guarded = runpy.run_path(str(ROOT / "examples/guarded_loop.py"))["guarded"]
    printed = capsys.readouterr().out
    assert "step 30: loss-spike, corruption" in printed and "step 35: loss-spike, skipped" in printed
    guarded.close()
    assert dispatch(["status", str(guarded.folder)]) == 10 and "nobody is convicted" in capsys.readouterr().out
    dispatch(["history", "runs", "--json"])
    (device,) = json.loads(capsys.readouterr().out)["devices"]
    assert device["verdict"] == "diverged" and device["sightings"] == 1


CRASHES = """
import sys, torch
from pairing.guarded import Guarded
model = torch.nn.Linear(4, 4)
guarded = Guarded(model, torch.optim.SGD(model.parameters()), out="run")
guarded.step(lambda inputs: model(inputs).sum(), torch.ones(4))
raise KeyError("PRIVATE")
"""


@pytest.mark.parametrize(
    "error",
    [KeyError("PRIVATE"), SystemExit(0), type("Preempted", (SystemExit,), {})(), pytest.param(None, marks=extended)],
)
def test_a_job_that_crashed_does_not_read_as_finished(tmp_path, error):
    if error:
        model = nn.Linear(4, 4)
        with pytest.raises(type(error)), Guarded(model, torch.optim.SGD(model.parameters()), out="run") as guarded:
            guarded.step(lambda inputs: model(inputs).sum(), torch.ones(4))
            raise error
    else:
        assert subprocess.run([sys.executable, "-c", CRASHES]).returncode == 1
    result = json.loads((tmp_path / "run/result.json").read_text())
    if type(error) is SystemExit:
        assert result["verdict"] is None
    else:
        name = type(error).__name__ if error else "KeyError"
        assert result["verdict"] == "inconclusive" and f"after 1 step: the script raised {name}." in result["reason"]


def test_an_error_that_the_script_handles_does_not_cut_its_run_short(tmp_path):
    model = nn.Linear(4, 4)
    guarded = Guarded(model, torch.optim.SGD(model.parameters()), out="run")
    try:
        next(iter(()))
    except StopIteration:
        guarded.close()
    assert json.loads((tmp_path / "run/result.json").read_text())["verdict"] is None
