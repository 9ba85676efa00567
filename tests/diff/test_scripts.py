"""What a diff makes of two small programs. Each `block` is the middle layer of one model, on either side."""

import threading
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from pairing.probe.keys import Role
from tests.support.memory import run_diff

_seeding = threading.Lock()


class Block(nn.Module):
    def __init__(self, compute, is_suspect):
        super().__init__()
        self.inner, self._compute, self.is_suspect = nn.Linear(32, 32), compute, is_suspect

    def forward(self, x):
        return self._compute(self, x)


def diff(folder, reference, suspect=None, *, autocast=(), change=None, batches=1, has_optimizer=True, **options):
    def script(role):
        is_suspect = role is Role.SUSPECT
        with _seeding:
            torch.manual_seed(0)
            block = Block(suspect if is_suspect and suspect else reference, is_suspect)
            model = nn.Sequential(nn.Linear(32, 32), block, nn.Linear(32, 8))
            model = (change and change(model, is_suspect)) or model
        trained = [each for each in model.parameters() if each.requires_grad]
        optimizer = torch.optim.Adam(trained, 1e-3) if has_optimizer else None
        data = torch.Generator().manual_seed(0)
        for _ in range(20):
            for _ in range(batches[role] if isinstance(batches, dict) else batches):
                with torch.autocast("cpu") if role in autocast else nullcontext():
                    loss = model(torch.randn(4, 24, 32, generator=data)).float().square().mean()
                loss.backward()
            if optimizer:
                optimizer.step(), optimizer.zero_grad()

    return run_diff(folder, script, **options)


def plain(block, x):
    return F.silu(block.inner(x))


def by_hand(block, x):
    return (y := block.inner(x)) / (1 + (-y).exp())


def test_equal_programs_have_equal_bits_and_stop_after_three_steps(tmp_path):
    run = diff(tmp_path, plain)
    assert (run.code, run.result["verdict"], run.result["steps"]) == (0, "within-rounding", 3)
    assert {ratio for sites in run.result["ratios"].values() for ratio in sites.values()} == {0}
    assert {"init", "input", "forward", "backward", "gradient", "reduced", "update"} == run.result["ratios"].keys()


@pytest.mark.parametrize("how", [{}, {"batches": 3}, {"has_optimizer": False}, {"autocast": list(Role)}], ids=str)
def test_another_formula_for_the_same_function_is_rounding(tmp_path, how):
    result = diff(tmp_path, plain, by_hand, **how).result
    assert result["verdict"] == "within-rounding" and 0 < result["ratios"]["forward"]["1"] < 3


@pytest.mark.parametrize(
    ("wrong", "pattern"),
    [
        (lambda y: y * 1.001, "a constant factor of 1.001"),
        (lambda y: y + 0.25, "a shift of every value by 0.25"),
        (lambda y: y.roll(1, 1), "one place later along dimension 1"),
        (lambda y: y.index_fill(1, torch.tensor([5, 6]), 0), "some positions only: 5 to 6 along dimension 1"),
        (lambda y: y.index_fill(2, torch.tensor([0]), torch.nan), "non-finite values: 96 on the suspect and 0 on"),
    ],
)
def test_the_pattern_and_both_lines_are_named(tmp_path, wrong, pattern):
    run = diff(tmp_path, plain, lambda block, x: wrong(plain(block, x)), steps=1)
    first = run.result["first_divergence"]
    assert (run.code, run.first) == (10, (1, 0, "forward", "1")) and pattern in first["pattern"]
    assert first["sources"]["reference"].endswith(f"test_scripts.py:{plain.__code__.co_firstlineno + 1}")
    assert first["sources"]["suspect"].endswith(f"test_scripts.py:{wrong.__code__.co_firstlineno}")


def test_a_scale_that_is_a_little_wrong_shows_in_bfloat16_by_its_slope(tmp_path):
    result = diff(tmp_path, plain, lambda block, x: plain(block, x).float() * 1.01, autocast=list(Role)).result
    assert (result["verdict"], result["first_divergence"]["site"]) == ("diverged", "1")


@pytest.mark.parametrize("role", Role)
def test_a_cast_inside_a_block_is_a_bug_on_either_side(tmp_path, role):
    def lowered(block, x):
        return F.silu(block.inner(x).bfloat16()).float()

    first = diff(tmp_path, *((lowered, plain) if role is Role.REFERENCE else (plain, lowered))).result[
        "first_divergence"
    ]
    assert first["site"] == "1" and f"only the {role} computes in bfloat16 here" in first["remarks"]


@pytest.mark.parametrize("role", Role)
def test_a_gradient_that_two_branches_share_is_overwritten_for_one_alone(tmp_path, role):
    def residual(block, x):
        return (wide := x.float() * 2) + block.inner(wide)

    assert diff(tmp_path, residual, autocast=[role]).result["verdict"] == "within-rounding"


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("role", Role)
def test_one_side_alone_may_recompute(tmp_path, role, is_reentrant):
    def recomputed(block, x):
        return checkpoint(by_hand, block, x, use_reentrant=is_reentrant)

    result = diff(tmp_path, *((recomputed, plain) if role is Role.REFERENCE else (plain, recomputed))).result
    assert result["verdict"] == "within-rounding" and result["not_compared"]["tensors"] == 0


def test_experts_chosen_from_near_ties_are_the_references(tmp_path):
    def routed(block, x):
        weights, chosen = block.inner(x).softmax(-1).topk(8)
        return x * torch.zeros_like(x, dtype=weights.dtype).scatter(-1, chosen, weights)

    assert diff(tmp_path, routed, autocast=[Role.SUSPECT]).result["verdict"] == "within-rounding"


def test_tokens_routed_by_a_threshold_are_the_references(tmp_path):
    def routed(block, x):
        is_chosen = (x @ block.inner.weight).float().softmax(-1) > 1 / 32
        return x * is_chosen

    assert diff(tmp_path, routed, autocast=[Role.SUSPECT]).result["verdict"] == "within-rounding"


def test_choosing_the_wrong_experts_is_a_bug(tmp_path):
    def routed(block, x):
        chosen = block.inner(x).topk(8, largest=not block.is_suspect).indices
        return x * torch.zeros_like(x).scatter(-1, chosen, 1.0)

    first = diff(tmp_path, routed).result["first_divergence"]
    assert first["site"] == "1" and "largest=False" in first["operators"]["suspect"]


def test_dropout_that_draws_differently_is_taken_over_and_named(tmp_path):
    run = diff(tmp_path, lambda block, x: F.dropout(block.inner(x), 0.3))  # The two threads share a generator.
    assert run.result["verdict"] == "within-rounding" and "dropout or another draw gives other values" in run.stdout


def test_dropout_that_cannot_be_taken_over_clears_nothing_and_is_no_bug(tmp_path):
    def flat(block, x):
        return F.dropout(block.inner(x).flatten(), 0.3).view_as(x)

    run = diff(tmp_path, lambda block, x: F.dropout(block.inner(x), 0.3), flat)
    assert (run.code, run.result["steps"]) == (13, 3) and "dropout draws differently" in run.result["reason"]


def test_dropout_on_one_side_alone_is_a_bug(tmp_path):
    run = diff(tmp_path, lambda block, x: F.dropout(block.inner(x), 0.3, training=not block.is_suspect))
    assert run.code == 10 and "only the reference has dropout here" in run.stdout


class InNumPy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        return torch.from_numpy(np.tanh(x.detach().numpy()) * factor)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 1, None


@pytest.mark.parametrize(("factor", "verdict"), [(1, "within-rounding"), (1.01, "diverged")])
@pytest.mark.parametrize("role", Role)
def test_a_kernel_outside_torch_is_judged_by_the_other_side(tmp_path, role, factor, verdict):
    def in_torch(block, x):
        return ((y := block.inner(x)) - y.detach() + y.detach().tanh()) * 2

    def outside(block, x):
        return InNumPy.apply(block.inner(x), factor) * 2

    sides = (outside, in_torch) if role is Role.REFERENCE else (in_torch, outside)
    assert diff(tmp_path, *sides).result["verdict"] == verdict


def test_with_such_a_kernel_on_both_sides_a_difference_is_unclear(tmp_path):
    result = diff(tmp_path, lambda block, x: InNumPy.apply(block.inner(x), 1 + block.is_suspect)).result
    assert result["verdict"] == "inconclusive" and "cannot be run in float64" in result["unclear"][0]["doubt"]


def test_a_site_between_the_limits_gets_more_steps_and_then_clears_nothing(tmp_path):
    def tripled(block, x):
        return block.inner(x) * 3

    def on_the_suspect(block, x):
        signs = torch.from_numpy(np.random.default_rng(0).choice([-1, 1], x.shape)).float()
        return (y := tripled(block, x)) + (y * signs * 1.6e-7).detach()

    result = diff(tmp_path, tripled, on_the_suspect, steps=2).result
    assert (result["verdict"], result["steps"]) == ("inconclusive", 8)
    assert [(each["site"], 3 < each["ratio"] < 10) for each in result["unclear"]] == [("1", True)]


def rotated(block, x):
    angles = torch.polar(torch.ones(24, 16), torch.outer(torch.arange(24.0), 0.5 ** torch.arange(16.0)))
    return torch.view_as_real(torch.view_as_complex(block.inner(x).unflatten(-1, (16, 2))) * angles).flatten(-2)


def differentiated(block, x):
    return torch.autograd.grad(block.inner(x).tanh().sum(), x, create_graph=True)[0]


def written_in_place(block, x):
    (y := block.inner(x).clone())[:, ::2] *= 3
    return y.relu_()


KINDS_OF_CODE = [
    rotated,
    differentiated,
    written_in_place,
    lambda block, x: torch.fft.irfft(torch.fft.rfft(block.inner(x)) * 2),
    lambda block, x: torch.vmap(lambda row: row.softmax(-1))(block.inner(x)),
    lambda block, x: block.inner(x).sort(-1).values.cumsum(1),
    lambda block, x: torch.linalg.solve(block.inner.weight + 3 * torch.eye(32), x, left=False),
]


@pytest.mark.parametrize("kind", KINDS_OF_CODE)
@pytest.mark.parametrize(("factor", "verdict"), [(1, "within-rounding"), (1.001, "diverged")])
def test_rounding_and_a_bug_are_told_apart_after_any_kind_of_code(tmp_path, kind, factor, verdict):
    result = diff(tmp_path, kind, lambda block, x: kind(block, x / 3 * 3) / 7 * (7 * factor), steps=1).result
    assert result["verdict"] == verdict, result["reason"]


def test_a_difference_after_a_sparse_operator_is_unclear(tmp_path):
    def sparse(block, x):
        return torch.sparse.mm(torch.eye(96).to_sparse(), block.inner(x).flatten(0, 1)).view_as(x) + block.is_suspect

    assert "aten._sparse_addmm, which cannot be run in float64" in diff(tmp_path, sparse).result["reason"]


def test_a_module_that_one_side_lacks_is_listed_and_the_rest_is_compared(tmp_path):
    def with_a_module(model, is_suspect):
        model[1].act = nn.SiLU()

    result = diff(tmp_path, plain, lambda block, x: block.act(block.inner(x)), change=with_a_module).result
    assert result["verdict"] == "within-rounding" and result["not_compared"]["sites"] == {"suspect": ["1.act"]}
    left, compared = result["not_compared"]["tensors"], result["compared"]["tensors"]
    assert (left, result["not_compared"]["share"]) == (6, 6 / (6 + compared))


def test_models_with_no_name_in_common_clear_nothing(tmp_path):
    result = diff(tmp_path, plain, change=lambda model, is_suspect: nn.Sequential(model) if is_suspect else None).result
    assert result["verdict"] == "inconclusive" and "0% of the" in result["reason"]


def test_a_weight_of_another_shape_is_the_first_finding(tmp_path):
    def wider(model, is_suspect):
        model[2] = nn.Linear(32, 8 + is_suspect)

    run = diff(tmp_path, plain, change=wider)
    assert run.first == (0, 0, "init", "2.weight") and "288 against 256" in run.result["first_divergence"]["pattern"]


def test_a_weight_that_one_side_does_not_train_is_a_bug(tmp_path):
    def frozen(model, is_suspect):
        model[1].inner.bias.requires_grad_(not is_suspect)

    run = diff(tmp_path, plain, change=frozen, autocast=list(Role))
    assert run.first == (1, 0, "update", "1.inner.bias") and "only the reference's optimizer updates it" in run.stdout


def test_a_few_wrong_choices_far_from_any_tie_are_a_bug(tmp_path):
    def routed(block, x):
        chosen = block.inner(x).mean(1).topk(1, largest=not block.is_suspect).indices
        return x * torch.zeros(4, 32).scatter(-1, chosen, 1.0)[:, None]

    assert "4 of 4 values differ" in diff(tmp_path, routed).result["first_divergence"]["pattern"]


def test_a_probability_in_a_tensor_is_not_taken_over(tmp_path):
    def dropped(block, x):
        keep = torch.full(x.shape, 0.1 if block.is_suspect else 0.9)
        return x * torch.bernoulli(keep, generator=torch.Generator().manual_seed(0))

    assert diff(tmp_path, dropped).first == (1, 0, "forward", "1")


def test_a_constant_buffer_may_differ_if_it_is_used_differently(tmp_path):
    def with_a_mask(model, is_suspect):
        model[1].register_buffer("mask", (torch.arange(32) % 2 == 0) ^ is_suspect)

    run = diff(tmp_path, lambda block, x: x * block.mask, lambda block, x: x * ~block.mask, change=with_a_mask)
    assert run.code == 0


def test_a_layer_norm_in_bfloat16_may_add_up_its_gradients_in_bfloat16(tmp_path):
    def with_a_norm(model, is_suspect):
        model[1].norm = nn.LayerNorm(32, dtype=torch.bfloat16 if is_suspect else torch.float32)
        model[1].large = nn.Linear(64, 64).to(model[1].norm.weight.dtype)  # So that most weights have that type.

    def normed(block, x):
        rows, signs = torch.randn(2, 2048, 32, generator=torch.Generator().manual_seed(0))
        return block.norm((x[0, 0] + rows).to(block.norm.weight.dtype)).float() * signs

    run = diff(tmp_path, normed, change=with_a_norm, steps=1)
    assert run.code == 0, run.stdout


def in_reverse(block, x):
    return block.inner((x * 2).flip(1)).flip(1) if block.is_suspect else block.inner(x * 2)


def twice(block, x):
    one, other = block.first(x), block.second(x)
    if block.is_suspect:
        other, one = block.inner(other), block.inner(one)
    else:
        one, other = block.inner(one), block.inner(other)
    return one - other


@pytest.mark.parametrize("compute", [in_reverse, twice])
def test_rows_or_calls_in_another_order_are_unclear_and_no_bug(tmp_path, compute):
    def with_two_more(model, is_suspect):
        model[1].first, model[1].second = nn.Linear(32, 32), nn.Linear(32, 32)

    run = diff(tmp_path, compute, change=with_two_more, steps=1)
    assert run.code == 13 and "in another order" in run.result["reason"]


def test_steps_with_other_numbers_of_batches_are_not_comparable(tmp_path):
    run = diff(tmp_path, plain, batches={Role.REFERENCE: 1, Role.SUSPECT: 2})
    assert run.code == 12 and "in a step is 1 on the reference, and 2 on the suspect" in run.stdout


def test_an_evaluation_on_the_fast_path_keeps_its_autocast(tmp_path):
    def with_an_encoder(model, is_suspect):
        model[1].encoder = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval().requires_grad_(False)

    def encoded(block, x):
        with torch.no_grad():
            features = block.encoder(x.float())
        return x + features

    assert diff(tmp_path, encoded, change=with_an_encoder, autocast=[Role.SUSPECT], steps=1).code == 0


def test_a_draw_that_is_not_taken_over_is_compared_where_a_module_returns_it(tmp_path):
    def mask(block, x):
        keep = torch.full(x.shape, 0.1 if block.is_suspect else 0.9)
        return torch.bernoulli(keep, generator=torch.Generator().manual_seed(0))

    assert diff(tmp_path, mask, steps=1).first == (1, 0, "forward", "1")
