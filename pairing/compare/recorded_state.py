"""A script's state as its stream holds it. Each entry is stored when it changes, and holds until then."""

from enum import IntEnum, StrEnum
from typing import Any


class Moment(IntEnum):
    """Within a step."""

    START = 0
    """Its first call with gradients, when the batch has been drawn."""
    UPDATE = 1
    """Just before the optimizer steps."""
    END = 2


class Item(StrEnum):
    GENERATOR = "generator"
    BUFFER = "buffer"
    REWRITTEN = "rewritten"
    """A buffer that a recomputation has written to."""
    SETTING = "setting"
    LOSS_SCALE = "loss scale"
    STEP_COUNT = "step count"
    LOADED = "loaded"
    """For a parameter: the name, type and digest of each tensor that its optimizer held before its first step."""
    LAYOUT = "layout"
    """For a parameter: the name and type of each tensor of its optimizer's state, in the order of their probes."""
    PLACEMENT = "placement"
    """For a weight or an input: its strides if it is not contiguous, and how far past an aligned address it lies."""
    BUCKETS = "buckets"
    """Whether DDP has rebuilt its gradient buckets, which it does after its first backward pass."""
    REPLICAS = "replicas"
    """For a parameter: the groups of ranks that DDP or a DTensor is meant to keep equal."""
    ISOLATED = "isolated"
    """The same, for a parameter of a rank that trained with no communication."""
    BUFFER_REPLICAS = "buffer replicas"
    """The same, for a buffer of a data-parallel model that its wrapper does not synchronize."""


State = dict[tuple[Item, str], Any]


def entries(state: State, item: Item) -> dict[str, Any]:
    return {name: value for (kind, name), value in state.items() if kind is item}
