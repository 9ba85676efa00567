"""Finds the parameters that a script updates by hand in modules that it never trains, such as an averaged copy."""

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from pairing.compare.streams import COPY
from pairing.probe.digest import Digest, Digests
from pairing.probe.keys import RECEIVED, Phase
from pairing.probe.parts import digest_of_live
from pairing.script.probes.emitter import Emitter
from pairing.script.probes.names import Names
from pairing.script.probes.observer import Observer, Parameters
from pairing.script.probes.step_clock import StepClock


class Copies(Observer):
    def __init__(self, emitter: Emitter, names: Names, clock: StepClock, digests: Digests) -> None:
        self._emitter, self._names, self._clock, self._digests = emitter, names, clock, digests
        self._probed: list[Tensor] = []
        self._before = WeakIdKeyDictionary()
        self._sites = WeakIdKeyDictionary()
        """Of those that have been seen to change."""
        self._seen: dict[Tensor, tuple[nn.Module | None, Digest]] = {}

    def before_update(self, optimizer: Optimizer, parameters: Parameters) -> None:
        if not self._clock.has_computed:
            self._look(self._clock.step, parameters)

    def after_update(self, optimizer: Optimizer, parameters: Parameters) -> None:
        self._probe_those_that_changed()

    def after_step(self, step: int) -> None:
        while self._probed:  # A pair may have overwritten them.
            parameter = self._probed.pop()
            self._before[parameter] = digest_of_live(self._digests, [parameter])

    def before_close(self, has_finished: bool) -> None:
        if has_finished and self._emitter.sink:
            self._look(None, [])
            self._probe_those_that_changed()

    def _look(self, step: int | None, stepping: Parameters) -> None:
        """Most never change, so new ones are sought only at steps 1, 2, 4, 8, … and at the end."""
        candidates: dict[Tensor, nn.Module | None] = dict.fromkeys(self._sites.keys())
        if step is None or step.bit_count() == 1:
            stepped = set(map(id, self._clock.parameters())) | {id(each) for _, each in stepping}
            for module in [each for each in self._names.modules if not self._names.has_trained(each)]:
                for parameter in module._parameters.values():
                    if parameter is not None and id(parameter) not in stepped:
                        candidates.setdefault(parameter, module)
        self._seen = {each: (module, digest_of_live(self._digests, [each])) for each, module in candidates.items()}

    def _probe_those_that_changed(self) -> None:
        """Of those in the last look, which the device must have delivered."""
        seen, self._seen = self._seen, {}
        for parameter, (module, now) in seen.items():
            if int(self._before.setdefault(parameter, now)) != int(now):
                if module is not None:
                    root = self._names.root_of(module)
                    path = next((name for name, each in root.named_parameters() if each is parameter), "parameter")
                    self._sites[parameter] = f"{type(root).__name__}.{path}{COPY}"
                self._emitter.add(Phase.UPDATE, self._sites[parameter], parameter, RECEIVED)
                self._probed.append(parameter)
