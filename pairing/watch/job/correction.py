"""`--on-fault correct`: runs every call of a convicted operator until one result is far enough ahead to be trusted."""

import threading
from collections import Counter
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_map_only

from pairing.hardware.gpus import is_capturing
from pairing.operators.overrides import Kernel, KernelOverrides, operators_with_kernels
from pairing.operators.vetted import family_of
from pairing.probe.digest import Combined, Digests
from pairing.probe.tensors import unobserved
from pairing.sampling.kept_call import KeptCall, num_entries, one_entry

_RUNS_FOR_EACH_VOTE_OF_LEAD = 30


class Corrector:
    def __init__(self, device: torch.device, stop: Callable[[str], NoReturn]) -> None:
        """`stop` ends the process, since a result that is not verified must not get through."""
        self._device, self._stop = device, stop
        self.calls = self.corrected = 0
        self._leads: dict[Any, int] = {}
        self._overrides, self._thread = KernelOverrides(device.type, self._on_call), threading.local()

    def variants_of(self, operator: str) -> list[Any]:
        """With its in-place and `out` forms, which share its kernel."""
        ours = (each for each in operators_with_kernels(self._device.type) if each.namespace == "aten")
        return [each for each in ours if family_of(str(each)) == family_of(operator)]

    def add(self, operators: list[Any], lead: int) -> None:
        self._leads |= dict.fromkeys(operators, lead)
        self._overrides.wrap(self._leads)

    def _on_call(self, operator: Any, kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if getattr(self._thread, "is_verifying", False):
            return kernel(*args, **kwargs)
        self._thread.is_verifying = True
        try:
            with unobserved():
                if (length := num_entries(operator, args)) and not operator._schema.returns:
                    for index in range(length):  # Copies of all of an optimizer's state would not fit.
                        self._verified(KeptCall(operator, kernel, one_entry(args, index, length), kwargs))
                    return None
                return self._verified(KeptCall(operator, kernel, args, kwargs))
        finally:
            self._thread.is_verifying = False

    def _verified(self, kept: KeptCall) -> Any:
        if not kept.can_repeat or is_capturing(self._device):
            self._stop(f"a call of {kept.operator} cannot be run twice, so its result could not be verified")
        votes, lead = Counter[int](), self._leads[kept.operator]
        for _ in range(_RUNS_FOR_EACH_VOTE_OF_LEAD * lead):
            result, call = kept.run()
            votes[latest := int(Combined(map(Digests().add, kept.outputs_in(result, call))))] += 1
            if votes[latest] - max((votes[each] for each in votes if each != latest), default=0) >= lead:
                break
        else:
            self._stop(f"no result of {kept.operator} came out ahead in {votes.total()} runs")
        self.calls, self.corrected = self.calls + 1, self.corrected + (latest != next(iter(votes)))
        written = {id(call.tensors[position]): kept.inputs[position] for position in call.writes}
        for position in call.writes:
            right, target = call.tensors[position], kept.inputs[position]
            (target if target.shape == right.shape else target.resize_as_(right)).copy_(right)
        return tree_map_only(torch.Tensor, lambda each: written.get(id(each), each), result)
