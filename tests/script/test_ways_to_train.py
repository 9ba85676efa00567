"""Scripts that do not take one plain optimizer step after each backward pass."""

import os
from itertools import count

import pytest
import torch
from torch import nn

from pairing.api import check
from tests.support.commands import AMPLE
from tests.support.defective_pairs import SOFTMAX
from tests.support.kernels import Defect, planted
from tests.support.memory import run_script, this_rank


@pytest.mark.parametrize("is_functional", [False, True])
def test_with_no_optimizer_steps_counts_backward_passes_and_each_has_its_loss(is_functional):
    losses = []

    def train():
        torch.manual_seed(0)
        model = nn.Linear(4, 1, bias=False)
        for _ in count():
            losses.append((loss := model(torch.randn(4)).square().sum()).item())
            (gradient,) = (
                torch.autograd.grad(loss, model.weight) if is_functional else (loss.backward() or model.weight.grad,)
            )
            model.weight.data -= gradient / 10

    checked = check(train, steps=3)
    assert checked and checked.result["steps"] == 0 and "3 backward passes" in checked.summary
    assert checked.result["workers"]["suspect"]["losses"] == losses[:3] == losses[3:]


def test_a_paired_script_with_no_optimizer_stops_too(tmp_path):
    def train(_):
        weight = nn.Parameter(torch.ones(2))
        for _ in count():
            nn.Tanh()(weight).sum().backward()

    run = run_script(tmp_path, train, steps=2)
    assert (run.code, run.result["steps"]) == (0, 0)


@pytest.mark.parametrize(
    ("way", "words"),
    [
        ("one", None),
        ("two", "2 optimizer steps (SGD, SGD)"),
        ("groups", "2 optimizer steps (SGD)"),
        ("turns", "take turns"),
    ],
)
def test_the_output_says_when_a_step_is_less_than_the_user_would_count(way, words):
    def train():
        torch.manual_seed(0)
        model = nn.Linear(2, 2)
        one, other = (torch.optim.SGD([each]) for each in model.parameters())
        for step in range(2):
            model(torch.ones(2)).sum().backward()
            for optimizer in {"one": [one], "two": [one, other], "groups": [one, one], "turns": [(one, other)[step]]}[
                way
            ]:
                optimizer.step()

    notes = check(train).result["covered"]["notes"]
    assert [words in each for each in notes] == [True] if words else not notes


def test_a_step_that_the_scaler_skips_adds_nothing_to_the_next_loss():
    def train():
        weight, scaler = nn.Parameter(torch.ones(1)), torch.amp.GradScaler("cpu", init_scale=2.0**127)
        optimizer = torch.optim.SGD([weight], lr=0)
        for _ in range(3):
            scaler.scale(nn.Identity()(weight * 3).sum()).backward()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()

    assert check(train).result["workers"]["suspect"]["losses"] == [3, 3]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.offset = nn.Linear(4, 4), torch.zeros(())

    def forward(self, x):
        return self.linear(x).tanh() + self.offset


def compiled_training(whole_step, backend="aot_eager", slips=False):
    def train():
        torch._dynamo.reset()
        torch.manual_seed(0)
        model = nn.Sequential(Block(), Block())
        optimizer, run = (
            torch.optim.SGD(model.parameters()),
            model if whole_step else torch.compile(model, backend=backend),
        )

        def step(x):
            run(x).square().sum().backward()
            optimizer.step(), optimizer.zero_grad()

        step = torch.compile(step, backend=backend) if whole_step else step
        for number in (1, 2, 3):
            if slips and (number, os.environ["PAIRING_RUN"]) == (2, "2"):
                model[1].offset.add_(1)
            step(torch.ones(4))

    return train


@pytest.mark.parametrize("whole_step", [False, True])
def test_a_difference_inside_compiled_code_is_placed_by_an_eager_rerun(whole_step):
    checked = check(compiled_training(whole_step, slips=True))
    first = checked.result["first_divergence"]
    assert (checked.result["steps"], first["step"], first["site"], first["op"]) == (3, 2, "1", "aten.add_.Tensor"), (
        checked.summary
    )


def test_a_whole_compiled_step_is_cut_into_the_same_graphs_and_compared():
    graphs = []

    def train():
        graphs.append([])
        compiled_training(True, lambda graph, _: (graphs[-1].append(graph.code), graph)[1])()

    train()
    checked = check(train)
    assert checked and graphs[0] == graphs[1] != [] and checked.result["covered"]["parameters"] == 4


def test_a_difference_that_shows_only_when_compiled_names_the_graph():
    def racing(graph, _):
        return lambda *inputs: [each * int(os.environ["PAIRING_RUN"]) for each in graph(*inputs)]

    reason = check(compiled_training(False, racing)).result["reason"]
    assert "only when compiled, and it begins in compiled graph 0/0" in reason


_WEIGHTS = torch.randn(4, 8, 8, generator=torch.Generator().manual_seed(0))


class Scale(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = nn.Parameter(weight.clone())

    def forward(self, x):
        return x @ self.weight


class Experts(nn.Module):
    """As in Mixtral, an expert with no token is not called."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = Scale(_WEIGHTS[0, :, :2]), nn.ModuleList(map(Scale, _WEIGHTS[1:3]))

    def forward(self, x):
        (weight, choice), y = self.router(x).softmax(-1).max(-1), torch.zeros_like(x)
        for number in choice.unique().tolist():
            rows = (choice == number).nonzero()[:, 0]
            y = y.index_add(0, rows, self.experts[number](x[rows]) * weight[rows, None])
        return y


@pytest.mark.parametrize(
    ("how", "evidence"),
    [("once", "replay"), ("always", "float64"), ("to an idle expert", "float64"), ("now and then", "repetition")],
)
def test_a_kernel_that_reroutes_a_token_is_convicted_and_the_comparison_goes_on(tmp_path, how, evidence):
    tokens, calls = _WEIGHTS[3, :1].expand(8, 8) if "idle" in how else _WEIGHTS[3], count()

    class Reroutes(Defect):
        def strike(self, output):
            if (call := next(calls)) == 1 or (how != "once" and (how != "now and then" or call % 97 == 0)):
                output.detach().numpy()[0] = 1 - output.detach().numpy()[0]

    def train(role):
        this_rank.role, model = role, Experts()
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
        for _ in range(4):
            model(tokens).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()

    with planted(Reroutes(SOFTMAX), lambda: getattr(this_rank, "role", None) == "suspect"):
        run = run_script(tmp_path, train, attribution_budget="0.01s" if how == "once" else AMPLE)
    assert (run.code, run.result["culprit"]["role"], run.result["steps"]) == (11, "suspect", 4), run.stdout
    assert evidence in run.result["attribution"]["evidence"] and run.first[3].startswith("experts.")
    assert len(run.digests) == 1 or "idle" in how


class FusedLinear(torch.autograd.Function):
    """As Megatron's with gradient-accumulation fusion."""

    @staticmethod
    def forward(ctx, weight, inputs, is_flagged):
        ctx.given = weight, inputs, is_flagged
        return weight @ inputs

    @staticmethod
    def backward(ctx, gradient):
        weight, inputs, is_flagged = ctx.given
        weight.main_grad += gradient.outer(inputs) + weight.slip
        weight.grad_added_to_main_grad = is_flagged
        return torch.full_like(weight, float(os.environ["PAIRING_RUN"])) if is_flagged else None, None, None


@pytest.mark.parametrize("is_flagged", [False, True])
@pytest.mark.parametrize("slips", [False, True])
def test_a_fused_gradient_is_read_from_main_grad_and_not_from_what_autograd_is_handed(is_flagged, slips):
    def train():
        torch.manual_seed(0)
        layer = nn.Linear(2, 2, bias=False)
        (weight := layer.weight).main_grad, weight.slip = torch.zeros(2, 2), slips and os.environ["PAIRING_RUN"] == "2"
        layer.forward, optimizer = lambda x: FusedLinear.apply(weight, x, is_flagged), torch.optim.SGD([weight])
        layer(torch.ones(2)).sum().backward()
        weight.grad = weight.main_grad
        optimizer.step()

    first = check(train, diagnose=False).result["first_divergence"]
    assert (first and (first["phase"], first["site"])) == (("gradient", "weight") if slips else None)
