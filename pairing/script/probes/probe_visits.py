"""Joins the log of a script's lines to torch: to its steps, its probes and its tensors."""

import torch
from torch import Tensor

from pairing.probe.digest import Digest, digest
from pairing.probe.keys import Context, ProbeKey
from pairing.probe.parts import plain_parts
from pairing.probe.tensors import unobserved
from pairing.script.launch.instruments import LaunchOptions
from pairing.script.lines.fingerprints import thinned
from pairing.script.lines.line_log import LineLog
from pairing.script.lines.visits import Did
from pairing.script.probes.observer import Observer
from pairing.script.probes.operator_trace import FROM_THE_START
from pairing.script.probes.step_clock import StepClock


class ProbeVisits(Observer):
    def __init__(self, lines: LineLog, clock: StepClock, options: LaunchOptions) -> None:
        self._lines, self._clock = lines, clock
        self._step = options.tracing.targets[0][2] if options.tracing.targets else options.limit.step
        """The one in question. With none, it is the script's end."""
        lines.step, lines.fingerprints.of_tensor = self._step_of_interest, _sample_digests
        lines.is_in_a_kernel = _is_in_a_kernel

    def _step_of_interest(self) -> int | None:
        step = self._clock.step
        return step if step <= FROM_THE_START or self._step is None or -1 <= self._step - step <= 1 else None

    def on_probe(self, key: ProbeKey, tensor: Tensor, context: Context, digest: Digest) -> None:
        if self._step in (key.step, None):
            self._lines.note(Did.PROBED, key.rank, key.step, self._clock.ordinal - 1)


def _is_in_a_kernel() -> bool:
    """One may be written in Python. A logged rerun's dispatch modes are off only there, and in Pairing's own code."""
    is_off = torch._C._dispatch_tls_is_dispatch_key_excluded(torch.DispatchKey.Python)
    return is_off or not torch._C._len_torch_dispatch_stack()


def _sample_digests(tensor: Tensor) -> list[int]:
    """It waits for no collective, and reads no memory that FSDP has freed."""
    with unobserved():
        parts = [] if hasattr(tensor, "trigger_wait") else plain_parts(tensor)
        return [digest(thinned(part)) for part in parts if part.untyped_storage().nbytes()]
