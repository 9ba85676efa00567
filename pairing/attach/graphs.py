"""Stays out of a CUDA graph while it is captured, and says that its replays are not seen."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary, WeakSet

from torch.optim import Optimizer

from pairing.attach.source import Source
from pairing.hardware.gpus import gpu_kind, gpu_module

REPLAYED = "the script replays CUDA graphs, and no module or gradient inside one was compared"


@contextmanager
def watch_graphs(current: Callable[[], Source], watching: Callable[[], Source | None]) -> Iterator[None]:
    if not (kind := getattr(gpu_module(), f"{gpu_kind().upper()}Graph", None)):
        yield
        return
    begin, end, replay = kind.capture_begin, kind.capture_end, kind.replay
    stepped_in: WeakKeyDictionary[object, WeakSet[Optimizer]] = WeakKeyDictionary()

    def watched_begin(graph: object, *args: Any, **kwargs: Any) -> None:
        if lineage := current().lineage:  # It would put its own digests into the graph.
            lineage.go_blind()
        begin(graph, *args, **kwargs)
        current().captured = stepped_in[graph] = WeakSet()

    def watched_end(graph: object) -> None:
        current().captured = None
        end(graph)

    def watched_replay(graph: object) -> None:
        replay(graph)
        if source := watching():
            source.note_unseen_code(REPLAYED)
            for optimizer in [each for each in source.steps.optimizers if each in stepped_in.get(graph, ())]:
                source.after_update(optimizer)

    with patch.multiple(kind, capture_begin=watched_begin, capture_end=watched_end, replay=watched_replay):
        yield
