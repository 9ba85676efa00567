"""Notes what fed each probe of a paired script, so that a difference in that is never taken for a fault."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from xxhash import xxh3_64_intdigest

from pairing.attach.generators import generator_states
from pairing.attach.names import Names
from pairing.attach.replicas import count_collectives
from pairing.attach.tensors import digest_of_live, tensors_in
from pairing.compare.streams import INNER_INPUTS
from pairing.probe.keys import Call, Context, Phase, ProbeKey

# The probes of these phases come in a row, with none of the script's code between them.
_IN_A_ROW = (Phase.INIT, Phase.REDUCED, Phase.UPDATE)


class ProbeProvenance(NamedTuple):
    generators: dict[str, str]
    operands: dict[str, int]
    """By kind: a digest of the set of all that the step has used so far. Order and repeats change nothing."""
    has_unseen_operands: bool
    follows_collective: bool


class ProvenanceLog:
    """Of the step under way and the one before, since an update's mismatch is asked about a step later."""

    def __init__(self) -> None:
        self._steps: dict[int, list[ProbeProvenance]] = defaultdict(list)
        self._begin_step()
        self._generators: dict[str, str] = {}
        self._collectives_at_entry: dict[str, int | None] = {}
        self._collectives: int | None = 0
        self._phase: Phase | None = None

    def at(self, step: int, ordinal: int) -> ProbeProvenance | None:
        probes = self._steps.get(step, [])
        return probes[ordinal] if ordinal < len(probes) else None

    def enter_module(
        self, module: nn.Module, site: str, arguments: object, context: Context, is_outermost: bool
    ) -> None:
        attributes, add = vars(module), partial(self._add, is_no_grad := context.call is Call.NO_GRAD)
        add("module inputs", site, context.inputs * is_outermost, _settings(arguments))
        add(INNER_INPUTS, site, context.inputs)
        add("module settings", site, _settings({name: value for name, value in attributes.items() if name[0] != "_"}))
        add("buffers", site, digest_of_live([*module._buffers.values(), *attributes.values()]))
        add("torch's settings", site, _torch_settings())
        # Once a pass, however often it generates.
        if is_outermost and (id(module), is_no_grad) not in self._models_seen:
            self._models_seen.add((id(module), is_no_grad))
            add("weights", site, sorted((name, digest_of_live([each])) for name, each in module.named_parameters()))
        self._collectives_at_entry[site] = count_collectives()

    def before_update(self, optimizer: Optimizer, names: Names) -> None:
        for group in optimizer.param_groups:
            values = {name: value for name, value in group.items() if name != "params"}
            settings = _settings(values), digest_of_live(values.values())
            for parameter in group["params"]:
                name, state = names.of(parameter), list(optimizer.state.get(parameter, {}).values())
                self._add(False, "optimizer settings", name, settings)
                self._add(False, "weights", name, digest_of_live([parameter]))
                self._add(False, "optimizer state", name, digest_of_live(tensors_in(state)))

    def add_probe(self, key: ProbeKey, context: Context) -> None:
        if key.phase is not self._phase or key.phase not in _IN_A_ROW:
            self._generators = generator_states()
        is_loss = (key.phase, key.site) == (Phase.FORWARD, "loss")
        if is_loss:
            self._has_seen_a_loss = True
            self._models_seen.clear()
        before = self._collectives
        if key.phase is Phase.FORWARD:
            before = self._collectives_at_entry.get(key.site, before)
        self._phase, self._collectives = key.phase, count_collectives()
        has_unseen_operands = is_loss or (key.phase is Phase.BACKWARD and not self._has_seen_a_loss)
        follows_collective = before is None or before != self._collectives
        operands = self._operands[context.call is Call.NO_GRAD]
        # For a pipeline's stage, the gradient that it is sent stands for the loss.
        self._has_seen_a_loss |= key.phase is Phase.BACKWARD and context.is_received
        self._steps[key.step].append(
            ProbeProvenance(self._generators, operands, has_unseen_operands, follows_collective)
        )

    def end_step(self, step: int) -> None:
        self._steps.pop(step - 1, None)
        if step:  # The first module has been entered before step 0 ends.
            self._begin_step()

    def _begin_step(self) -> None:
        # What has fed training, and that together with what has fed calls without gradients.
        self._operands: list[dict[str, int]] = [{}, {}]
        self._seen: list[set[int]] = [set(), set()]
        self._models_seen: set[tuple[int, bool]] = set()
        self._has_seen_a_loss = False

    def _add(self, is_no_grad: bool, kind: str, *values: object) -> None:
        digest = xxh3_64_intdigest(repr((kind, values)).encode())
        for index in range(is_no_grad, 2):
            if digest not in self._seen[index]:
                self._seen[index].add(digest)
                so_far = self._operands[index]  # Earlier probes keep theirs.
                self._operands[index] = so_far | {kind: so_far.get(kind, 0) ^ digest}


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
        [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")],
        [backends.cuda.matmul.fp32_precision, backends.mkldnn.matmul.fp32_precision],  # type: ignore[attr-defined]
        [backends.mkldnn.enabled, backends.cudnn.enabled, backends.cudnn.benchmark],
        [backends.cuda.flash_sdp_enabled(), backends.cuda.mem_efficient_sdp_enabled()],
    )
