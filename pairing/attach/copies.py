"""Finds the parameters that a script updates by hand in modules that it never trains, such as an averaged copy."""

from collections.abc import Iterator
from weakref import WeakSet

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from pairing.attach.names import Names
from pairing.attach.steps import Steps
from pairing.attach.tensors import digest_of_live
from pairing.compare.streams import COPY


class Copies:
    def __init__(self, names: Names, steps: Steps) -> None:
        self._names, self._steps = names, steps
        self.trained: WeakSet[nn.Module] = WeakSet()
        self._digests = WeakIdKeyDictionary()
        self._sites = WeakIdKeyDictionary()
        """Of those that have been seen to change."""

    def updated(self, step: int | None) -> Iterator[tuple[str, Tensor]]:
        """Since the last call. Most never change, so new ones are sought only at steps 1, 2, 4, 8, … and at the end."""
        if step is None or step.bit_count() == 1:
            self._look_for_new_ones()
        for parameter, site in list(self._sites.items()):
            if digest_of_live([parameter]) != self._digests[parameter]:
                yield site, parameter
                self._digests[parameter] = digest_of_live([parameter])  # A pair may have overwritten it.

    def _look_for_new_ones(self) -> None:
        stepped = set(map(id, self._steps.parameters()))
        for module in [each for each in self._names.modules if each not in self.trained]:
            for parameter in module._parameters.values():
                if parameter is None or id(parameter) in stepped or parameter in self._sites:
                    continue
                now = digest_of_live([parameter])
                if self._digests.setdefault(parameter, now) != now:
                    root = self._names.root_of(module)
                    path = next((name for name, each in root.named_parameters() if each is parameter), "parameter")
                    self._sites[parameter] = f"{type(root).__name__}.{path}{COPY}"
