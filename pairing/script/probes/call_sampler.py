"""Notes what fed each call and probe of a paired script, so that a difference in that is never taken for a fault."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from pairing.compare.streams import INNER_INPUTS
from pairing.hardware.gpus import gpu_kind
from pairing.probe.digest import Digest, Digests
from pairing.probe.keys import IN_A_ROW, CallKind, Context, Phase, ProbeKey
from pairing.probe.parts import digest_of_live, tensors_in
from pairing.script.probes.generators import generator_states
from pairing.script.probes.lineage import Lineage
from pairing.script.probes.module_calls import Entered
from pairing.script.probes.observer import Observer, Parameters
from pairing.script.probes.state_log import Operand, StateLog
from pairing.script.probes.traffic import Traffic


class ProbeProvenance(NamedTuple):
    generators: dict[str, str]
    operands: dict[str, int]
    has_unseen_operands: bool
    follows_collective: bool
    device: torch.device


class CallSampler(Observer):
    """It keeps the step under way and the one before, since an update's mismatch is asked about a step later."""

    sees_every_call = True

    def __init__(self, log: StateLog, digests: Digests, lineage: Lineage, traffic: Traffic) -> None:
        self._log, self._digests, self.lineage, self._traffic = log, digests, lineage, traffic
        self._steps: dict[int, list[tuple[ProbeProvenance, Callable[[], dict[str, int]]]]] = defaultdict(list)
        self._models_seen: set[tuple[int, bool]] = set()
        self._generators: dict[str, str] = {}
        self._collectives_at_entry: dict[str, int | None] = {}
        self._collectives: int | None = 0
        self._phase: Phase | None = None
        self._has_seen_a_loss = False

    def at(self, step: int, ordinal: int) -> ProbeProvenance | None:
        if ordinal >= len(probes := self._steps.get(step, [])):
            return None
        found, operands = probes[ordinal]
        # A receive may be posted in one module, and read in a later one.
        follows_collective = found.follows_collective or self.lineage.reaches_a_collective(step, ordinal)
        return found._replace(operands=operands(), follows_collective=follows_collective)

    def on_call(self, entered: Entered, arguments: object, is_outermost: bool) -> None:
        if (module := entered.module) is None:
            return
        attributes, inputs, is_no_grad = vars(module), entered.inputs or 0, entered.call is CallKind.NO_GRAD
        note = partial(self._note, is_no_grad, entered.site)
        note("module inputs", _settings(arguments), inputs if is_outermost else 0)
        note(INNER_INPUTS, None, inputs)
        note("module settings", _settings({name: value for name, value in attributes.items() if name[0] != "_"}))
        note("buffers", None, digest_of_live(self._digests, [*module._buffers.values(), *attributes.values()]))
        note("torch's settings", _torch_settings())
        # Once a pass, however often it generates.
        if is_outermost and (id(module), is_no_grad) not in self._models_seen:
            self._models_seen.add((id(module), is_no_grad))
            weights = dict(sorted(module.named_parameters(), key=itemgetter(0)))
            note("weights", list(weights), digest_of_live(self._digests, weights.values()))
        self._collectives_at_entry[entered.site] = self._traffic.count()

    def before_update(self, optimizer: Optimizer, parameters: Parameters) -> None:
        for site, parameter in parameters:
            state = tensors_in(list(optimizer.state.get(parameter, {}).values()))
            self._note(False, site, "weights", None, digest_of_live(self._digests, [parameter]))
            self._note(False, site, "optimizer state", None, digest_of_live(self._digests, state))

    def on_probe(self, key: ProbeKey, tensor: Tensor, context: Context, digest: Digest) -> None:
        if key.phase is not self._phase or key.phase not in IN_A_ROW:
            self._generators = generator_states()
        if is_loss := (key.phase, key.site) == (Phase.FORWARD, "loss"):
            self._has_seen_a_loss = True
            self._models_seen.clear()
        before = self._collectives
        if key.phase is Phase.FORWARD:
            before = self._collectives_at_entry.get(key.site, before)
        self._phase, self._collectives = key.phase, self._traffic.count()
        has_unseen_operands = is_loss or (key.phase is Phase.BACKWARD and not self._has_seen_a_loss)
        follows_collective = before is None or before != self._collectives
        # For a pipeline's stage, the gradient that it is sent stands for the loss.
        self._has_seen_a_loss |= key.phase is Phase.BACKWARD and context.is_received
        found = ProbeProvenance(self._generators, {}, has_unseen_operands, follows_collective, tensor.device)
        self._steps[key.step].append((found, self._log.operands_so_far(with_no_grad=context.call is CallKind.NO_GRAD)))

    def after_step(self, step: int) -> None:
        self._steps.pop(step - 1, None)
        if step:  # The first module has been entered before step 0 ends.
            self._log.begin_step()
            self._models_seen, self._has_seen_a_loss = set(), False

    def _note(self, is_no_grad: bool, site: str, kind: str, settings: object, tensors: Digest = 0) -> None:
        self._log.note_operand(Operand(kind, site, lambda: (settings, int(tensors)), is_no_grad))


def _settings(value: object, depth: int = 3) -> object:
    """The numbers and flags in a value. Text is left out, since paths and names may differ by node."""
    if isinstance(value, int | float):
        return value
    if depth and isinstance(value, Mapping):
        return {key: _settings(value[key], depth - 1) for key in sorted(key for key in value if isinstance(key, str))}
    if depth and isinstance(value, tuple):
        return [_settings(item, depth - 1) for item in value]
    return None


def _torch_settings() -> tuple[object, ...]:
    backends = torch.backends
    return (
        torch.get_num_threads(),
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", gpu_kind())],
        [backends.cuda.matmul.fp32_precision, backends.mkldnn.matmul.fp32_precision],  # type: ignore[attr-defined]
        [backends.mkldnn.enabled, backends.cudnn.enabled, backends.cudnn.benchmark],
        [backends.cuda.flash_sdp_enabled(), backends.cuda.mem_efficient_sdp_enabled()],
    )
