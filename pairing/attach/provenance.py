"""Notes what fed each probe of a paired script, so that a difference in that is never taken for a fault."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from xxhash import xxh3_64_intdigest

from pairing.attach.calls import Entered
from pairing.attach.generators import generator_states
from pairing.attach.lineage import Lineage
from pairing.attach.names import Names
from pairing.attach.tensors import digest_of_live, tensors_in
from pairing.attach.traffic import Traffic
from pairing.compare.streams import INNER_INPUTS
from pairing.hardware.gpus import gpu_kind
from pairing.probe.digest import Digest, Digests
from pairing.probe.keys import IN_A_ROW, Call, Context, Phase, ProbeKey


class ProbeProvenance(NamedTuple):
    generators: dict[str, str]
    operands: dict[str, int]
    """By kind: a digest of the set of all that the step has used so far. Order and repeats change nothing."""
    has_unseen_operands: bool
    follows_collective: bool
    device: torch.device


class _Operand(NamedTuple):
    is_no_grad: bool
    """It fed a call without gradients, and so nothing that trains."""
    kind: str
    site: str | None
    settings: object
    tensors: Digest


class ProvenanceLog:
    """Of the step under way and the one before, since an update's mismatch is asked about a step later.

    Few probes are ever asked about, so their operands are only added up then.
    """

    def __init__(self, digests: Digests, lineage: Lineage, traffic: Traffic) -> None:
        self._digests, self.lineage, self._traffic = digests, lineage, traffic
        self._steps: dict[int, list[tuple[ProbeProvenance, list[_Operand], int, bool]]] = defaultdict(list)
        self._begin_step()
        self._generators: dict[str, str] = {}
        self._collectives_at_entry: dict[str, int | None] = {}
        self._collectives: int | None = 0
        self._phase: Phase | None = None

    def at(self, step: int, ordinal: int) -> ProbeProvenance | None:
        if ordinal >= len(probes := self._steps.get(step, [])):
            return None
        found, of_step, count, is_no_grad = probes[ordinal]
        fed = (each for each in of_step[:count] if is_no_grad or not each.is_no_grad)
        operands: dict[str, int] = {}
        for kind, text in dict.fromkeys((each.kind, repr((*each[1:4], int(each.tensors)))) for each in fed):
            operands[kind] = operands.get(kind, 0) ^ xxh3_64_intdigest(text.encode())
        # A receive may be posted in one module, and read in a later one.
        follows_collective = found.follows_collective or self.lineage.reaches_a_collective(step, ordinal)
        return found._replace(operands=operands, follows_collective=follows_collective)

    def enter_module(self, module: nn.Module, entered: Entered, arguments: object, is_outermost: bool) -> None:
        attributes, inputs, is_no_grad = vars(module), entered.inputs or 0, entered.call is Call.NO_GRAD
        add = partial(self._add, is_no_grad, entered.site)
        add("module inputs", _settings(arguments), inputs if is_outermost else 0)
        add(INNER_INPUTS, None, inputs)
        add("module settings", _settings({name: value for name, value in attributes.items() if name[0] != "_"}))
        add("buffers", None, digest_of_live(self._digests, [*module._buffers.values(), *attributes.values()]))
        add("torch's settings", _torch_settings())
        # Once a pass, however often it generates.
        if is_outermost and (id(module), is_no_grad) not in self._models_seen:
            self._models_seen.add((id(module), is_no_grad))
            weights = dict(sorted(module.named_parameters(), key=itemgetter(0)))
            add("weights", list(weights), digest_of_live(self._digests, weights.values()))
        self._collectives_at_entry[entered.site] = self._traffic.count()

    def before_update(self, optimizer: Optimizer, names: Names) -> None:
        digest = partial(digest_of_live, self._digests)
        for group in optimizer.param_groups:
            values = {name: value for name, value in group.items() if name != "params"}
            settings = _settings(values), digest(values.values())
            for parameter in group["params"]:
                add, state = partial(self._add, False, names.of(parameter)), optimizer.state.get(parameter, {})
                add("optimizer settings", *settings)
                add("weights", None, digest([parameter]))
                add("optimizer state", None, digest(tensors_in(list(state.values()))))

    def add_probe(self, key: ProbeKey, context: Context, device: torch.device) -> None:
        if key.phase is not self._phase or key.phase not in IN_A_ROW:
            self._generators = generator_states()
        is_loss = (key.phase, key.site) == (Phase.FORWARD, "loss")
        if is_loss:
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
        found = ProbeProvenance(self._generators, {}, has_unseen_operands, follows_collective, device)
        self._steps[key.step].append((found, self._operands, len(self._operands), context.call is Call.NO_GRAD))

    def end_step(self, step: int) -> None:
        self._steps.pop(step - 1, None)
        if step:  # The first module has been entered before step 0 ends.
            self._begin_step()

    def _begin_step(self) -> None:
        self._operands: list[_Operand] = []
        self._models_seen: set[tuple[int, bool]] = set()
        self._has_seen_a_loss = False

    def _add(self, is_no_grad: bool, site: str | None, kind: str, settings: object, tensors: Digest = 0) -> None:
        self._operands.append(_Operand(is_no_grad, kind, site, settings, tensors))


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
