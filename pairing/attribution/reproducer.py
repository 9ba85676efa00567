"""Finds inputs that show the fault and give away as little as possible, and has both nodes run the reproducer."""

import json
import math
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import pairing
from pairing.attribution.attributions import Reproducer
from pairing.attribution.operator_tests import ResultCounts, devices_of, erring_devices, own_counts
from pairing.attribution.progress import Obstacle, Progress, Steps, TesterId, ask, ask_one
from pairing.attribution.requests import (
    Exited,
    Loaded,
    OperatorCase,
    Outputs,
    Repeat,
    Repeated,
    RunReproducer,
    SendOperator,
    SendOutputs,
    VaryInputs,
)
from pairing.files import atomic_write

SCRIPT = Path(pairing.__file__).parent / "operators" / "repro.py"
TENSOR_FILES = "inputs.safetensors", "expected.safetensors"
_AS_CALLED = VaryInputs(is_random=False, longest=None)
_VARIANTS = [VaryInputs(is_random=each, longest=size) for each in (True, False) for size in (16, 128, None)][:-1]
_ERRORS_EXPECTED = 20
_FEWEST_ERRORS = 4
_FEWEST_RUNS = 100
_SHAPES_SHOWN = 4
_SECONDS_TO_RUN = 60
"""At the least, whatever is left of the budget. A new process has to import torch."""
_OUTCOMES = {None: "ran out of time", 0: "found no error", 1: "found errors"}


def files_of(description: str, inputs: bytes, expected: bytes) -> dict[str, bytes]:
    tensors = dict(zip(TENSOR_FILES, (inputs, expected), strict=True))
    return {SCRIPT.name: SCRIPT.read_bytes(), "operator.json": description.encode()} | tensors


def write_reproducer(progress: Progress[Any], culprit: TesterId, peer: TesterId, folder: Path) -> Steps[None]:
    """Both must still hold the case that they arbitrated."""
    found = progress.found
    right = own_counts(found, peer.role).usual
    rates = {
        each.core: ResultCounts.of([each]).other_than(right) / each.runs
        for each in erring_devices(found, culprit.role)
        if each.is_own
    }
    cores = {
        culprit: max(rates, key=rates.__getitem__),
        peer: next(each.core for each in devices_of(found, peer.role) if each.is_own),
    }
    variant, rate = yield from _choose_inputs(progress, cores, rates[cores[culprit]])
    inputs = yield from ask_one(peer, SendOperator(), OperatorCase)
    expected = yield from ask_one(peer, SendOutputs(), Outputs)
    facts = {"has_real_inputs": not variant.is_random, "runs": _runs_for(rate)}
    description = json.dumps(facts | {"call": inputs.call.model_dump()}, indent=2)

    seconds = max(progress.seconds_left, _SECONDS_TO_RUN)
    request = RunReproducer(description=description, tensors=expected.tensors, core=None, seconds=seconds)
    exits = yield from ask({each: request.model_copy(update={"core": cores[each]}) for each in cores}, Exited)
    if (exits[culprit].code, exits[peer].code) != (1, 0):
        seen = (f"{_OUTCOMES.get(exits[each].code, 'could not tell')} on the {each.role}" for each in cores)
        where = "in a new process, " if all(each.in_a_new_process for each in exits.values()) else ""
        raise Obstacle(f"{where}the reproducer {' and '.join(seen)}")
    try:
        folder.mkdir(exist_ok=True)
        for name, content in files_of(description, inputs.tensors, expected.tensors).items():
            with atomic_write(folder / name) as unfinished:
                unfinished.write_bytes(content)
    except OSError as error:
        raise Obstacle(f"the reproducer could not be written ({error.strerror})") from error
    shapes = [each.shape for each in inputs.call.inputs[:_SHAPES_SHOWN]]
    progress.store(reproducer=Reproducer(folder=folder.name, shapes=shapes, **facts))


def _runs_for(rate: float) -> int:
    return max(math.ceil(_ERRORS_EXPECTED / rate), _FEWEST_RUNS)


def _choose_inputs(
    progress: Progress[Any], cores: dict[TesterId, int | None], rate: float
) -> Steps[tuple[VaryInputs, float]]:
    """Random before real, and small before large. Leaves them loaded, and gives the culprit's error rate on them."""
    for variant in _VARIANTS:
        with suppress(Obstacle):  # The operator may not take them.
            seconds = progress.seconds_left / 3
            if seconds and (seen := (yield from _error_rate_on(variant, cores, _runs_for(rate), seconds))):
                return variant, seen
    yield from _error_rate_on(_AS_CALLED, cores, runs=1, seconds=0)
    return _AS_CALLED, rate


def _error_rate_on(variant: VaryInputs, cores: dict[TesterId, int | None], runs: int, seconds: float) -> Steps[float]:
    """0 unless the peer is steady, and the culprit errs often enough to measure."""
    yield from ask(dict.fromkeys(cores, variant), Loaded)
    answers = yield from ask({each: Repeat(runs=runs, seconds=seconds, core=cores[each]) for each in cores}, Repeated)
    ours, theirs = (
        next(Counter(dict(each.counts)) for each in answers[rank].results if (each.core, each.threads) == (core, 1))
        for rank, core in cores.items()
    )
    errors = ours.total() - ours[next(iter(theirs))]
    return errors / ours.total() if len(theirs) == 1 and errors >= min(_FEWEST_ERRORS, ours.total()) else 0
