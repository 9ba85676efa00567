"""Finds inputs that show the fault and give away as little as possible, and has both nodes run the reproducer."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors.numpy import save

import pairing
from pairing.attribution.attributions import SHAPES_SHOWN, Attribution, OperatorFindings, Reproducer
from pairing.attribution.operator_tests import ResultCounts, devices_of, erring_devices, own_counts
from pairing.attribution.progress import Obstacle, Progress, Steps, TesterId, ask, ask_one
from pairing.attribution.requests import (
    Bounds,
    CheckAlone,
    Exited,
    Loaded,
    OperatorCase,
    Outputs,
    Problem,
    Repeat,
    Repeated,
    RunReproducer,
    SendOperator,
    SendOutputs,
    VaryInputs,
)
from pairing.files import atomic_write
from pairing.probe.keys import Role

SCRIPT = Path(pairing.__file__).parent / "operators" / "repro.py"
TENSOR_FILES = "inputs.safetensors", "expected.safetensors"
_AS_CALLED = VaryInputs(is_random=False, longest=None)
_VARIANTS = [VaryInputs(is_random=each, longest=size) for each in (True, False) for size in (16, 128, None)][:-1]
_ERRORS_EXPECTED = 20
_FEWEST_ERRORS = 4
_FEWEST_RUNS = 100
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
    expected = yield from ask_one(peer, SendOutputs(), Outputs)
    yield from _try_and_write(progress, cores, expected.tensors, folder, variant, _runs_for(rate), "bits")


def write_lone_reproducer(progress: Progress[Any], tester: TesterId, folder: Path) -> Steps[None]:
    """With no healthy device's bits. A result that varies is compared with itself, and any other with float64."""
    counts, core = own_counts(progress.found, tester.role), _erring_core(progress.found, tester.role)
    runs = _runs_for(counts.other_than(counts.usual) / counts.runs if counts.varies else 1)
    for variant in (*_VARIANTS, _AS_CALLED):
        if isinstance((yield {tester: variant})[tester], Problem):  # The operator may not take them.
            continue
        repeat = Repeat(runs=runs if counts.varies else 1, seconds=progress.seconds_left / 3, core=core)
        if not isinstance(repeated := (yield {tester: repeat})[tester], Repeated):
            continue
        seen = _counts_on(repeated, core)
        bounds = Bounds(beyond=None, tensors=save({}))
        if not counts.varies:
            bounds = yield from ask_one(tester, CheckAlone(wants_bounds=True), Bounds)
        errors = seen.total() - max(seen.values())
        if bounds.far_beyond or errors >= _FEWEST_ERRORS or (counts.varies and variant is _AS_CALLED):
            against = "itself" if counts.varies else "float64"
            runs = _runs_for(errors / seen.total()) if errors else runs
            return (yield from _try_and_write(progress, {tester: core}, bounds.tensors, folder, variant, runs, against))
    raise Obstacle("no inputs showed it again, so there is no reproducer")


def _erring_core(found: OperatorFindings, role: Role) -> int | None:
    own = (each for each in devices_of(found, role) if each.is_own)
    return max(own, key=lambda each: ResultCounts.of([each]).varies).core


def _try_and_write(
    progress: Progress[Any],
    cores: dict[TesterId, int | None],
    expected: bytes,
    folder: Path,
    variant: VaryInputs,
    runs: int,
    against: str,
) -> Steps[None]:
    """It must fail on the first of the testers, and pass on any other."""
    culprit, *others = cores
    inputs = yield from ask_one((others or [culprit])[0], SendOperator(), OperatorCase)
    facts: dict[str, Any] = {"has_real_inputs": not variant.is_random, "runs": runs, "against": against}
    description = json.dumps(facts | {"call": inputs.call.model_dump()}, indent=2)
    seconds = max(progress.seconds_left, _SECONDS_TO_RUN)
    request = RunReproducer(description=description, tensors=expected, core=None, seconds=seconds)
    exits = yield from ask({each: request.model_copy(update={"core": cores[each]}) for each in cores}, Exited)
    if any(exits[each].code != (1 if each == culprit else 0) for each in cores):
        seen = (f"{_OUTCOMES.get(exits[each].code, 'could not tell')} on the {each.role}" for each in cores)
        where = "in a new process, " if all(each.in_a_new_process for each in exits.values()) else ""
        raise Obstacle(f"{where}the reproducer {' and '.join(seen)}")
    try:
        folder.mkdir(exist_ok=True)
        for name, content in files_of(description, inputs.tensors, expected).items():
            with atomic_write(folder / name) as unfinished:
                unfinished.write_bytes(content)
    except OSError as error:
        raise Obstacle(f"the reproducer could not be written ({error.strerror})") from error
    shapes = [each.shape for each in inputs.call.inputs[:SHAPES_SHOWN]]
    progress.store(reproducer=Reproducer(folder=folder.name, shapes=shapes, **facts))


def next_folder(attributions: Sequence[Attribution], number: int) -> str:
    return f"reproducer-{number}" if any(each.reproducer for each in attributions) else "reproducer"


def _counts_on(answer: Repeated, core: int | None) -> Counter[tuple[int, ...]]:
    return next(Counter(dict(each.counts)) for each in answer.results if (each.core, each.threads) == (core, 1))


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
    ours, theirs = (_counts_on(answers[rank], core) for rank, core in cores.items())
    errors = ours.total() - ours[next(iter(theirs))]
    return errors / ours.total() if len(theirs) == 1 and errors >= min(_FEWEST_ERRORS, ours.total()) else 0
