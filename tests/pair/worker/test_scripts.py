"""A user's script as a pair."""

from collections import Counter
from itertools import count

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from pairing.config.comparison import EXACT_MODES
from pairing.probe.keys import Role
from tests.support.memory import run_script
from tests.support.scripts import HARMLESS, Net, train_net

CHANGES = st.fixed_dictionaries({role: st.sets(st.sampled_from(HARMLESS), max_size=3) for role in Role})
MODES = st.sampled_from(EXACT_MODES)


def warnings_of(run):
    return {warning["kind"] for warning in run.result["warnings"]} - {"same-device"}


def test_an_overwrite_reaches_what_autograd_saved_and_the_optimizer_holds(tmp_path):
    places = ["first.2,step=2", "first.1,step=3", "first.0,phase=backward,step=3", "Net,phase=input,step=4"]
    places += ["first.0.bias,phase=gradient,step=4", "first.0.bias,phase=reduced,step=5"]
    places += ["first.0.weight,phase=update,step=5,occurrence=1"]
    run = run_script(tmp_path, lambda _: train_net(steps=6), *(f"site={place},kind=nan" for place in places), reruns=2)
    assert run.result["mismatched"] == {"tensors": 7, "elements": 7} and len(run.digests) == 1
    assert (run.code, run.first, run.result["culprit"]["role"]) == (11, (2, 0, "forward", "first.2"), "suspect")
    assert "2 times" in run.result["reason"]


def test_a_script_that_never_repeats_itself_accuses_nobody(tmp_path):
    numbers = count()
    run = run_script(tmp_path, lambda _: nn.ReLU()(torch.tensor(next(numbers))), reruns=2)
    assert run.code == 10 and "not deterministic" in run.result["reason"]


@settings(max_examples=15)
@given(CHANGES, MODES)
def test_harmless_changes_raise_no_false_alarm(tmp_path_factory, changes, mode):
    run = run_script(tmp_path_factory.mktemp("pair"), lambda role: train_net(*changes[role]), mode=mode)
    assert (run.code, run.result["steps"], len(run.digests)) == (0, 4, 1), run.stdout
    one_sided = set.symmetric_difference(*changes.values())
    assert warnings_of(run) <= {"unmatched-probes"} if one_sided - {"parameter order"} else not warnings_of(run)
    assert warnings_of(run) or not {"evaluation", "evaluation inside", "last evaluation"} & one_sided


@pytest.mark.parametrize("mode", EXACT_MODES)
@pytest.mark.parametrize("role", Role)
@pytest.mark.parametrize("change", HARMLESS)
def test_a_harmless_change_hides_no_fault(tmp_path, change, role, mode):
    fault = "site=first.0,phase=backward,step=3,bit=22,elements=32"
    run = run_script(tmp_path, lambda each: train_net(*[change] * (each is role)), fault, mode=mode)
    assert (run.code, run.first, run.result["culprit"]["role"]) == (11, (3, 0, "backward", "first.0"), "suspect")
    assert mode != "lockstep" or (run.result["mismatched"], len(run.digests)) == ({"tensors": 1, "elements": 32}, 1)


@pytest.mark.parametrize("role", Role)
@pytest.mark.parametrize("change", ["evaluation", "extra call"])
def test_probes_on_one_side_that_overflow_the_window_hang_nothing(tmp_path, change, role):
    fault = "site=first.0.bias,phase=update,step=2"
    run = run_script(
        tmp_path, lambda each: train_net(*[change] * (each is role), steps=3, rows=4096), fault, window_mib=1
    )
    assert (run.result["steps"], len(run.digests)) == (3, 1)
    assert [each.difference.elements for each in run.events("mismatch") if each.phase == "update"] == [1]


@pytest.mark.parametrize("role", Role)
@pytest.mark.parametrize(
    ("change", "first"), [("extra call", (1, 0, "forward", "second.0")), ("short batch", (2, 0, "input", "Net"))]
)
def test_any_other_probe_on_one_side_or_of_another_shape_is_a_mismatch_and_comparison_goes_on(
    tmp_path, change, first, role
):
    run = run_script(
        tmp_path, lambda each: train_net(*[change] * (each is role)), "site=first.0.bias,phase=reduced,step=4"
    )
    assert (run.code, run.first, run.result["steps"], len(run.digests), warnings_of(run)) == (10, first, 4, 1, set())
    assert (4, "reduced", "first.0.bias") in [(each.step, each.phase, each.site) for each in run.events("mismatch")]


@pytest.mark.parametrize("role", Role)
def test_a_script_that_does_not_train_has_no_excuse(tmp_path, role):
    @torch.no_grad()
    def infer(each):
        return [nn.ReLU()(torch.ones(2)) for _ in range(1 + (each is role))]

    run = run_script(tmp_path, infer)
    assert run.code == 10 and f"input ReLU, which only the {role} has" in run.result["reason"]


@pytest.mark.parametrize("role", Role)
def test_a_script_that_ends_sooner_on_one_side_diverges_without_a_hang(tmp_path, role):
    run = run_script(tmp_path, lambda each: train_net(steps=2 + (each is role)))
    assert (run.code, run.first) == (10, (3, 0, "input", "Net"))


def test_a_healthy_script_is_stopped_after_its_steps_and_matches(tmp_path):
    run = run_script(tmp_path, lambda _: train_net(), mode="drift", steps=2)
    assert (run.code, run.result["steps"], run.result["drift"]) == (0, 2, 0)


@pytest.mark.parametrize("change", ["evaluation inside", "parameter order"])
def test_a_first_launch_that_took_a_path_of_its_own_accuses_nobody(tmp_path, change):
    """As with a cold cache, whatever made it differ is gone in its reruns."""
    launches = Counter()

    def script(role):
        launches[role] += 1
        train_net(*[change] * (role is Role.SUSPECT and launches[role] == 1))

    run = run_script(tmp_path, script, "site=second.0,step=2")
    assert (run.code, run.first, run.result["replays"][1]["wavered"]) == (10, (2, 0, "forward", "second.0"), True)


@pytest.mark.parametrize("role", Role)
def test_a_copy_that_one_side_alone_evaluates_is_only_a_warning(tmp_path, role):
    def script(each):
        train_net()
        if each is role:
            torch.no_grad()(Net(()))(torch.ones(4))

    run = run_script(tmp_path, script)
    assert (run.code, warnings_of(run)) == (0, {"unmatched-probes"}), run.stdout


@pytest.mark.parametrize(("limit", "code"), [("steps", 13), ("max_steps", 0)])
def test_a_script_must_reach_its_steps_but_not_its_cap(tmp_path, limit, code):
    assert run_script(tmp_path, lambda _: train_net(), **{limit: 9}).code == code


@pytest.mark.parametrize(("allow", "code", "warnings"), [((), 10, set()), (("files-differ",), 0, {"files-differ"})])
def test_what_the_sides_save_is_compared_and_accuses_nobody(tmp_path, allow, code, warnings):
    def script(role):
        train_net()
        torch.save({"average": torch.tensor(len(role))}, tmp_path / f"{role}.pt")

    run = run_script(tmp_path, script, allow=allow)
    assert (run.code, run.result["culprit"], warnings_of(run)) == (code, None, warnings) and "average in" in run.stdout
