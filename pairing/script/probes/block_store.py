"""In a diagnostic rerun, repeats a block's operators where they run, and stores the block for a tester."""

import json
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pairing.hardware.environment import where_it_computes
from pairing.operators.blocks import Block, BlockInput, block_file
from pairing.operators.operator_log import digest_in_memory_order
from pairing.probe.tensors import memory_of, unobserved
from pairing.sampling.kept_call import KeptCall
from pairing.script.launch.instruments import OPTIONS_VARIABLE

_REPEATS, _MOST_CALLS = 10, 3
"""Of one call, and the calls of one operator on one line."""


class BlockStore:
    def __init__(self, expected: Block) -> None:
        operators = (expected.operators[position] for position in expected.computing)
        self._calls_left = Counter({(each.name, each.source): _MOST_CALLS for each in operators})
        self._runs, self._odd = Counter[tuple[str, str | None]](), Counter[tuple[str, str | None]]()

    def repeat_if_wanted(
        self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], line: Callable[[], str | None]
    ) -> None:
        """Before the call itself. It writes only to copies."""
        if not self._calls_left[place := (str(operator), line())]:
            return
        self._calls_left[place] -= 1
        with unobserved():
            if (kept := KeptCall(operator, operator, args, kwargs)).can_repeat:
                outputs = (kept.outputs_in(*kept.run()) for _ in range(_REPEATS))
                results = Counter(tuple(map(digest_in_memory_order, each)) for each in outputs)
                self._runs[place] += _REPEATS
                self._odd[place] += _REPEATS - max(results.values())

    def write(
        self, folder: Path, rank: int, block: Block, kept: Mapping[BlockInput, Tensor], device: torch.device
    ) -> None:
        """Nothing, unless this run made the same calls as the one that told it which inputs to keep."""
        if not kept.keys() >= set(block.inputs.values()):
            return
        path = block_file(folder, rank)
        for memory, each in block.inputs.items():
            path.with_suffix(f".{memory}").write_bytes(memory_of(kept[each]))
        repeats = [(*place, self._odd[place], runs) for place, runs in self._runs.items()]
        stored = where_it_computes(device, without=OPTIONS_VARIABLE) | {"block": block, "repeats": repeats}
        path.write_text(json.dumps(stored))
