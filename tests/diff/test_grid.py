"""The benchmark's changes that can run in one process."""

from fnmatch import fnmatch

import pytest

from tests.support.changes import BUGS, HARMLESS, Change

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
HIDDEN_IN_BFLOAT16 = ("autocast scale", "autocast bfloat16-softmax", "autocast tanh-gelu")


def result_of(change, folder, **options):
    return change.diff_in_memory(folder, **options).result


def cases(changes):
    for each in changes:
        if not each.takes_processes and each.suspect not in HIDDEN_IN_BFLOAT16:
            yield pytest.param(each, id=str(each), marks=[pytest.mark.slow] if each.model == "llama" else [])


@pytest.mark.parametrize("change", list(cases(HARMLESS)))
def test_a_harmless_change_is_within_rounding(tmp_path, change):
    result = result_of(change, tmp_path, steps=2)
    assert (result["verdict"], result["mismatched"]["tensors"]) == ("within-rounding", 0), result["reason"]


@pytest.mark.parametrize("change", list(cases(BUGS)))
def test_a_bug_is_placed_at_its_site(tmp_path, change):
    result = result_of(change, tmp_path, steps=1)
    first = result["first_divergence"]
    assert result["verdict"] == "diverged" and result["culprit"] is None
    assert fnmatch(f"{first['phase']} {first['site']}", change.place) and first["ratio"] > 10


def test_the_layers_after_a_bug_are_measured_alone(tmp_path):
    ratios = result_of(Change("convnet", "reflected-padding channels-last"), tmp_path, steps=1)["ratios"]["forward"]
    assert [site for site, ratio in ratios.items() if ratio > 3] == ["blocks.1.conv"]
    assert 0 < ratios["blocks.1.norm"] < 3


def test_other_initial_weights_are_the_first_finding_and_the_only_one(tmp_path):
    result = result_of(Change("convnet", "seed"), tmp_path, steps=1)
    assert (result["first_divergence"]["step"], result["first_divergence"]["phase"]) == (0, "init")
    assert {phase for phase, sites in result["ratios"].items() if max(sites.values()) > 3} == {"init"}


def test_the_result_says_how_much_more_bfloat16_hides(tmp_path_factory):
    fine, coarse = (
        result_of(Change("convnet", each), tmp_path_factory.mktemp("run"), steps=1)
        for each in ("channels-last", "autocast")
    )
    assert (fine["precision"], coarse["precision"]) == ("float32", "bfloat16")
    assert coarse["resolution"] > 1000 * fine["resolution"]
