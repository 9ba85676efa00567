"""Finds the parameters that a script updates by hand in modules that it never trains, such as an averaged copy."""

from weakref import WeakSet

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from pairing.attach.names import Names
from pairing.attach.steps import Steps
from pairing.attach.tensors import digest_of_live
from pairing.compare.streams import COPY
from pairing.probe.digest import Digest, Digests


class Copies:
    def __init__(self, names: Names, steps: Steps, digests: Digests) -> None:
        self._names, self._steps, self._digests = names, steps, digests
        self.trained: WeakSet[nn.Module] = WeakSet()
        self._before = WeakIdKeyDictionary()
        self._sites = WeakIdKeyDictionary()
        """Of those that have been seen to change."""
        self._seen: dict[Tensor, tuple[nn.Module | None, Digest]] = {}

    def look(self, step: int | None) -> None:
        """Most never change, so new ones are sought only at steps 1, 2, 4, 8, … and at the end."""
        candidates: dict[Tensor, nn.Module | None] = dict.fromkeys(self._sites.keys())
        if step is None or step.bit_count() == 1:
            stepped = set(map(id, self._steps.parameters()))
            for module in [each for each in self._names.modules if each not in self.trained]:
                for parameter in module._parameters.values():
                    if parameter is not None and id(parameter) not in stepped:
                        candidates.setdefault(parameter, module)
        self._seen = {each: (module, digest_of_live(self._digests, [each])) for each, module in candidates.items()}

    def changed(self) -> list[tuple[str, Tensor]]:
        """Of those in the last look, which the device must have delivered."""
        found, seen, self._seen = [], self._seen, {}
        for parameter, (module, now) in seen.items():
            if int(self._before.setdefault(parameter, now)) != int(now):
                if module is not None:
                    root = self._names.root_of(module)
                    path = next((name for name, each in root.named_parameters() if each is parameter), "parameter")
                    self._sites[parameter] = f"{type(root).__name__}.{path}{COPY}"
                found.append((self._sites[parameter], parameter))
        return found

    def note_probed(self, parameter: Tensor) -> None:
        """A pair may have overwritten it."""
        self._before[parameter] = digest_of_live(self._digests, [parameter])
