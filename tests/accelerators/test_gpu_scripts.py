"""A user's script on a GPU: how often it is waited for, CUDA graphs, and fused gradients."""

import os
from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from pairing.api import check
from pairing.hardware.gpus import gpu_module
from pairing.probe.digest import digest
from pairing.script.hooks.graphs import REPLAYED
from tests.support.devices import GPU, needs_gpu, synchronizations
from tests.support.memory import run_script

pytestmark = needs_gpu


def linear(size=4):
    layer = nn.Linear(size, size, device=GPU)
    for parameter in layer.parameters():
        parameter.data.copy_(torch.linspace(-1, 1, parameter.numel()).view_as(parameter))
    return layer


def train(after_step=lambda: None, steps=5):
    """With all that is recorded beside the probes: buffers, a recomputation, an averaged copy and an evaluation."""
    model, average = nn.Sequential(linear(), nn.BatchNorm1d(4, device=GPU), nn.Tanh()), linear()
    block, inputs = nn.Sequential(linear(), nn.Tanh()), torch.arange(32.0, device=GPU).view(8, 4).sin()
    optimizer = torch.optim.AdamW([*model.parameters(), *block.parameters()], fused=True)
    for _ in range(steps):
        for batch in inputs.chunk(2):
            checkpoint(block, model(batch), use_reentrant=False, preserve_rng_state=False).square().sum().backward()
        optimizer.step(), optimizer.zero_grad()
        with torch.no_grad():
            average.weight.lerp_(model[0].weight, 0.1), average(inputs)
        after_step()


def test_a_checked_script_waits_twice_a_step_and_its_losses_arrive():
    counts = []
    with synchronizations() as count:
        checked = check(lambda: train(lambda: counts.append(count())), diagnose=False)
    assert checked and {after - before for before, after in pairwise(counts[:5])} == {2}
    losses = checked.result["workers"]["suspect"]["losses"]
    assert len(losses) == 5 and losses == sorted(losses, reverse=True)


@pytest.mark.parametrize("mode", ["param-sync", pytest.param("drift", marks=pytest.mark.extended)])
def test_a_paired_script_waits_twice_a_step(mode, tmp_path):
    def waits(steps):
        (folder := tmp_path / str(steps)).mkdir()
        with synchronizations() as count:
            assert run_script(folder, lambda _: train(steps=steps), mode=mode).code == 0
            return count()

    digest(torch.ones(1, device=GPU))  # The first tries the kernel out.
    assert waits(3) - waits(1) == 2 * 2 * 2


@pytest.mark.parametrize("mode", ["lockstep", pytest.param("param-sync", marks=pytest.mark.extended), "drift"])
def test_a_fault_in_a_paired_script_is_placed(mode, tmp_path):
    run = run_script(tmp_path, lambda _: train(steps=1), "site=1,phase=forward,bit=22", mode=mode)
    assert (run.code, run.first) == (11, (1, 0, "forward", "1"))
    assert mode != "lockstep" or run.result["mismatched"] == {"tensors": 1, "elements": 1}


@pytest.mark.parametrize("slips", [False, True])
def test_a_step_in_a_cuda_graph_is_captured_undisturbed_and_its_weights_are_compared(slips):
    def graphed():
        model, inputs = linear(), torch.ones(2, 4, device=GPU)
        optimizer, graph = torch.optim.SGD(model.parameters()), getattr(gpu_module(), f"{GPU.upper()}Graph")()

        def step():
            optimizer.zero_grad()
            model(inputs).square().sum().backward()
            optimizer.step()

        gpu_module().synchronize()
        with gpu_module().stream(gpu_module().Stream()):
            step()
        with gpu_module().graph(graph):
            step()
        for number in (2, 3, 4):
            inputs.fill_(number + (slips and (number, os.environ["PAIRING_RUN"]) == (3, "2")))
            graph.replay()

    result = check(graphed, diagnose=False).result
    assert result["steps"] == 4 and REPLAYED in result["covered"]["notes"]
    assert (result["first_divergence"] or {}).get("step") == (3 if slips else None)
