"""Operators as attribution logs them."""

import torch

from pairing.operators.block_runner import BlockRunner
from pairing.operators.blocks import block_of
from pairing.operators.logged import Kind
from pairing.operators.operator_log import OperatorLog
from pairing.probe.tensors import unobserved

CPU = torch.device("cpu")


def logged_block(compute):
    """Returns the block with its inputs, and the tensor that it computed."""
    block = None
    for _ in range(2):
        torch.manual_seed(0)
        with OperatorLog() as log:
            if block:
                log.keep_inputs_of(block)
            result = compute()
            with unobserved():
                block = block_of(log.operators, log.arrive(result))
    return BlockRunner(block, {memory: log.kept[each] for memory, each in block.inputs.items()}), result


def calls_in(runner, device=CPU):
    return [runner.isolate(at, device) for at, each in enumerate(runner.block.operators) if each.kind is Kind.COMPUTE]
