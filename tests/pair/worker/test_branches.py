"""A script that takes another path once looks just like a passing fault, unless its operators are known."""

from collections import Counter

import pytest
import torch
from torch import nn

from pairing.cli.main import dispatch
from pairing.probe.keys import Role
from tests.support.memory import run_script

NOISE = torch.linspace(-1, 1, 32).view(4, 8)


class OnlyBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, is_odd):
        ctx.is_odd = is_odd
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.neg() if ctx.is_odd else gradient.clone(), None


def through_numpy(x, is_odd):
    (x := x.clone()).detach().numpy()[0, 0] += is_odd
    return x * 1


BRANCHES = {
    "another operator": lambda x, is_odd: x.sin() if is_odd else x.cos(),
    "one more operator": lambda x, is_odd: x.flip(0) * 2 if is_odd else x * 2,
    "none at all": lambda x, is_odd: x if is_odd else x * 2,
    "another scalar": lambda x, is_odd: x * (2 + is_odd),
    "another constant": lambda x, is_odd: x + torch.tensor([1.0 + is_odd]),
    "another global tensor": lambda x, is_odd: x + NOISE[int(is_odd)],
    "another view": lambda x, is_odd: x + (x * 2)[int(is_odd)],
    "operands swapped": lambda x, is_odd: torch.sub(*(x, x * 2)[:: -1 if is_odd else 1]),
    "in place, through a view": lambda x, is_odd: ((y := x * 2)[int(is_odd)].zero_(), y)[1],
    "through .data": lambda x, is_odd: ((y := x * 2).data.add_(int(is_odd)), y)[1],
    "a private generator": lambda x, is_odd: x * torch.rand(8, generator=torch.Generator().manual_seed(is_odd + 0)),
    "through NumPy": through_numpy,
    "in the backward pass": OnlyBackward.apply,
}


class Branch(nn.Module):
    def forward(self, x):
        return self.code(x)


def pair(folder, code, odd_role):
    """`code(x, is_odd)` is a module's forward pass. It is odd in the second step of one side's first launch."""
    launches = Counter()

    def script(role):
        launches[role] += 1
        weight, branch = nn.Parameter(NOISE.clone()), Branch()
        model, optimizer = nn.Sequential(nn.Tanh(), branch), torch.optim.SGD([weight], lr=0.1)
        for step in (1, 2, 3):
            branch.code = lambda x, is_odd=(role, launches[role], step) == (odd_role, 1, 2): code(x, is_odd)
            model(weight).square().sum().backward()
            optimizer.step()

    return run_script(folder, script, reruns=2)


@pytest.mark.parametrize("role", Role)
@pytest.mark.parametrize("branch", BRANCHES)
def test_a_branch_that_is_taken_once_accuses_nobody(tmp_path, branch, role):
    run = pair(tmp_path, BRANCHES[branch], role)
    assert (run.code, run.result["culprit"]) == (10, None), run.stdout


def test_the_odd_side_is_named_and_is_a_sighting_in_its_history(tmp_path, capsys):
    run = pair(tmp_path, BRANCHES["another operator"], Role.SUSPECT)
    assert "the odd result was on the suspect" in run.stdout and "with other operators" in run.stdout
    assert dispatch(["history", str(run.folder)]) == 0
    assert "Sightings, which are no convictions" in (said := capsys.readouterr().out) and "faulty" not in said


def struck(x, is_odd):
    """One element of a product comes out wrong, with no operator to show for it."""
    product = x * 2
    if is_odd:
        with torch._C._DisableTorchDispatch():
            product.data[0, 0] += 1
    return product.tanh()


@pytest.mark.parametrize("role", Role)
def test_a_fault_that_strikes_once_in_the_same_operators_is_convicted(tmp_path, role):
    run = pair(tmp_path, struck, role)
    assert (run.code, run.result["culprit"]["role"]) == (11, role), run.stdout
