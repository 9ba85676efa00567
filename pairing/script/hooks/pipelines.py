"""What watching must know of a pipeline: which tensors another stage sent, and which calls only find out shapes."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.distributed as dist
from torch import Tensor

from pairing.patching import with_attribute
from pairing.script.probes.source import Source

_STAGES = "torch.distributed.pipelining.stage"


def is_inferring_shapes() -> bool:
    """A stage is first run on uninitialized memory, and the results are thrown away."""
    if not (stages := sys.modules.get(_STAGES)):
        return False
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(code.co_filename == stages.__file__ and code.co_name.endswith("_inference") for code in codes)


@contextmanager
def watch_point_to_point(watching: Callable[[], Source | None]) -> Iterator[None]:
    def noting(name: str) -> Callable[..., Any]:
        transfer = getattr(dist.ProcessGroup, name)

        def watched(group: object, tensors: list[Tensor], *args: Any, **kwargs: Any) -> Any:
            if source := watching():
                source.traffic.note_transfer(received=[] if name == "send" else tensors)
            return transfer(group, tensors, *args, **kwargs)

        return watched

    with ExitStack() as stack:
        if dist.is_available():
            for name in ("send", "recv", "recv_anysource"):
                stack.enter_context(with_attribute(dist.ProcessGroup, name, noting(name)))
        yield
