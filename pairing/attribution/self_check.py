"""Checks a rank's kernels against float64, for runs in which a fault could strike every side alike."""

from collections import Counter
from collections.abc import Callable
from itertools import starmap
from typing import NamedTuple

import torch

from pairing.attribution.attributions import BeyondRounding, IsolatedOperator
from pairing.attribution.tester import judge_alone
from pairing.hardware.gpus import gpu_module, is_gpu
from pairing.operators import repro
from pairing.operators.bound import BoundOperator
from pairing.operators.vetted import VETTED, family_of, is_vetted
from pairing.probe.digest import Digests
from pairing.probe.dispatch import apart_from_the_script
from pairing.probe.tensors import unobserved
from pairing.sampling.kept_call import KeptCall, SavedCall
from pairing.sampling.routes import Route
from pairing.sampling.sampler import Calls, Sampler, Whence
from pairing.sampling.stopwatch import Stopwatch

STEPS_OF_EVERY_TYPE = 6
"""By then a job in rounds has trained in each of its data types."""
_MOST_WHOLE_CALLS = 2
"""Of each operator."""


class SuspectCall(NamedTuple):
    call: BoundOperator
    operator: IsolatedOperator
    whence: Whence
    elements: int = 0
    """Those far from float64. With none, it gave two results on equal inputs."""


def is_of_a_vetted_family(name: str) -> bool:
    return name.startswith("aten.") and family_of(name) in VETTED


class SelfCheck:
    """From when it is made, it samples the first call of each distinct kernel, and perhaps repeats all calls."""

    def __init__(
        self,
        device: torch.device,
        rank: int,
        calls: Calls = "first",
        is_wanted: Callable[[str], bool] = is_of_a_vetted_family,
    ) -> None:
        self._rank, self._saved = rank, list[tuple[SavedCall, Whence]]()
        self._num_whole = Counter[str]()
        self._varied: tuple[SavedCall, Whence] | None = None
        self._sampler = Sampler(device, digests := Digests(), Stopwatch(digests), self)
        self._sampler.begin_unbudgeted(calls, is_wanted)
        self.abandon = self._sampler.stand_down

    @classmethod
    def on(cls, device_kind: str, rank: int) -> "SelfCheck | None":
        """None on XLA, where an operator only adds a node to a graph."""
        if is_gpu(device_kind):
            return cls(torch.device(device_kind, gpu_module().current_device()), rank)
        return cls(torch.device("cpu"), rank) if device_kind == "cpu" else None

    def wants_a_sample(self, is_the_first: bool) -> bool:
        return True

    def on_sample(self, sample: SavedCall, whence: Whence) -> None:
        self._saved.append((sample, whence))

    def on_difference(self, route: Route, call: KeptCall, whence: Whence) -> None:
        """The few rows of a sample would miss a fault that is tied to one position."""
        if route is Route.REPEAT and not self._varied:
            self._varied = call.whole(), whence
        self._num_whole[call.call.name] += 1
        if self._num_whole[call.call.name] <= _MOST_WHOLE_CALLS:
            self._saved.append((call.whole(), whence))

    def on_error(self, error: Exception) -> None:
        raise error

    def finish(self) -> list[BeyondRounding]:
        """The first that is found, if any."""
        self.stop()
        found = self.beyond_rounding()
        return [BeyondRounding(operator=found.operator, elements=found.elements)] if found else []

    def stop(self) -> None:
        with unobserved():
            self._sampler.finish()

    def varied(self) -> SuspectCall | None:
        return self._suspect(*self._varied) if self._varied else None

    def beyond_rounding(self) -> SuspectCall | None:
        with apart_from_the_script():  # float64 is computed through a subclass of Tensor.
            return next(filter(None, starmap(self._judge, self._saved)), None)

    def _suspect(self, saved: SavedCall, whence: Whence) -> SuspectCall:
        call = BoundOperator.here(saved.description, saved.inputs, whence.device)
        operator = IsolatedOperator.of(call.description.name, whence.source, self._rank, call.description.inputs)
        return SuspectCall(call, operator, whence)

    def _judge(self, saved: SavedCall, whence: Whence) -> SuspectCall | None:
        call, operator, *_ = suspect = self._suspect(saved, whence)
        if not is_vetted(operator.name, operator.dtype) or (
            saved.outputs and not judge_alone(call, saved.outputs).far_beyond
        ):
            return None
        return suspect._replace(elements=wrong) if (wrong := _wrong_again(call, whence.device)) else None


def _wrong_again(call: BoundOperator, device: torch.device) -> int:
    with repro.conditions(call.flags, None):
        (outputs,) = call.on(device)()
    return judge_alone(call, [each.cpu() for each in outputs]).far_beyond
