"""Stays out of a CUDA graph while it is captured, and says that its replays are not seen."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from torch.optim import Optimizer

from pairing.hardware.gpus import gpu_kind, gpu_module
from pairing.patching import with_attribute
from pairing.script.probes.source import Source

REPLAYED = "the script replays CUDA graphs, and no module or gradient inside one was compared"


@contextmanager
def watch_graphs(current: Callable[[], Source], watching: Callable[[], Source | None]) -> Iterator[None]:
    if not (kind := getattr(gpu_module(), f"{gpu_kind().upper()}Graph", None)):
        yield
        return
    begin, end, replay = kind.capture_begin, kind.capture_end, kind.replay
    stepped_in: WeakKeyDictionary[object, WeakSet[Optimizer]] = WeakKeyDictionary()

    def watched_begin(graph: object, *args: Any, **kwargs: Any) -> None:
        current().note_unseen_code()  # Or an observer might put its own digests into the graph.
        begin(graph, *args, **kwargs)
        stepped_in[graph] = WeakSet()
        current().note_capture(stepped_in[graph])

    def watched_end(graph: object) -> None:
        current().note_capture(None)
        end(graph)

    def watched_replay(graph: object) -> None:
        replay(graph)
        if source := watching():
            source.note_unseen_code(REPLAYED)
            for optimizer in [each for each in source.clock.optimizers if each in stepped_in.get(graph, ())]:
                source.after_update(optimizer)

    with (
        with_attribute(kind, "capture_begin", watched_begin),
        with_attribute(kind, "capture_end", watched_end),
        with_attribute(kind, "replay", watched_replay),
    ):
        yield
