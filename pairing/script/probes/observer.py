"""Whatever keeps a record beside a script's probes subscribes to these. It needs only the standard library."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from pairing.compare.streams import Ending
from pairing.probe.keys import Context, Phase, ProbeKey

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer

    from pairing.probe.digest import Digest
    from pairing.script.probes.module_calls import Entered

Parameters = list[tuple[str, "Tensor"]]


class Observer:
    """Each call comes unobserved, and from one thread at a time. This one does nothing."""

    phases: Collection[Phase] = frozenset(Phase)
    """Those that `on_probe` is to be called for. They are read anew after each step."""
    sees_every_call = False
    """Otherwise `on_call` may be left out for a plain call inside another module."""

    def on_open(self) -> None:
        """The stream has been opened, for the first probe."""

    def on_call(self, entered: "Entered", arguments: object, is_outermost: bool) -> None:
        """Of a module or a compiled function, once its inputs have been probed."""

    def on_probe(self, key: ProbeKey, tensor: "Tensor", context: Context, digest: "Digest") -> None: ...

    def on_unseen_code(self) -> None:
        """Compiled code or a CUDA graph runs."""

    def after_backward(self) -> None: ...

    def before_update(self, optimizer: "Optimizer", parameters: Parameters) -> None:
        """L-BFGS comes here several times in a step. The clock's `has_computed` tells the later ones."""

    def after_update(self, optimizer: "Optimizer", parameters: Parameters) -> None: ...

    def after_step(self, step: int) -> None:
        """Once a pair has overwritten what was wrong."""

    def before_close(self, has_finished: bool) -> None: ...

    def on_abandon(self) -> None:
        """Nothing more is asked of it."""

    def amend(self, ending: Ending) -> Ending:
        return ending
