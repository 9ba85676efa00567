"""A probe, and its names: who took it, when, and where. It needs only the standard library."""

import re
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple


class Role(StrEnum):
    REFERENCE = "reference"
    SUSPECT = "suspect"

    @property
    def peer(self) -> "Role":
        return Role.SUSPECT if self is Role.REFERENCE else Role.REFERENCE


class WorkloadKind(StrEnum):
    BUILT_IN = "built-in"
    SCRIPT = "script"


class Phase(StrEnum):
    INIT = "init"
    INPUT = "input"
    FORWARD = "forward"
    BACKWARD = "backward"
    GRADIENT = "gradient"
    REDUCED = "reduced"
    UPDATE = "update"


IN_A_ROW = frozenset({Phase.INIT, Phase.REDUCED, Phase.UPDATE})
"""The probes of each of these come together, with none of the workload's code between them."""


class ProbeKey(NamedTuple):
    """Steps count from 1, and step 0 is the initial state. Everything else counts from 0."""

    step: int
    micro_batch: int
    phase: Phase
    site: str
    occurrence: int
    rank: int

    def __str__(self) -> str:
        return f"step {self.step}, {self.phase} {self.site}"


# The first pattern that a site's name holds decides its kind. They also fit most users' models.
_KINDS = {
    "norm": re.compile(r"norm|\bln_?"),
    "attention": re.compile(r"attention|attn"),
    "mlp": re.compile(r"mlp|ffn|feed_forward"),
    "embed": re.compile(r"embed|\bw[tp]e\b"),
    "head": re.compile(r"head"),
    "loss": re.compile(r"loss"),
    "tokens": re.compile(r"^tokens$"),
    "block": re.compile(r"\.\d+$"),
}


@lru_cache(maxsize=1 << 16)
def kind_of(site: str) -> str:
    """One of a fixed few words, so that it can label a metric."""
    return next((kind for kind, pattern in _KINDS.items() if pattern.search(site.lower())), "other")


def layer_of(site: str) -> int | None:
    """The first number in a dotted name: 3 for `layers.3.mlp`."""
    return next((int(part) for part in site.split(".") if part.isdecimal()), None)


class CallKind(StrEnum):
    """The kind of module call that a probe belongs to. Two sides number each kind apart."""

    TRAINING = "training"
    NO_GRAD = "no-grad"
    RECOMPUTATION = "recomputation"
    BESIDE_COMPILED = "beside-compiled"
    """No stream has it. It marks a call that the other side lacks, where one of the two has compiled code."""


class Context(NamedTuple):
    """What is known of how a script came by a tensor."""

    call: CallKind = CallKind.TRAINING
    is_received: bool = False
    """It may hold another rank's error: it is a pipeline's activation or gradient, or follows a sum over ranks."""
    inputs: int = 0
    """A digest of what it was computed from, or 0."""


NO_CONTEXT, RECEIVED = Context(), Context(is_received=True)


class Probe(NamedTuple):
    """One tensor at one place, once it has been digested."""

    key: ProbeKey
    ordinal: int
    """Its place in the order of its rank's step."""
    elements: int
    signature: int
    """A checksum of its shape and type, or 0 where that is not known."""
    digest: int
    context: Context = NO_CONTEXT


new_tuple = tuple.__new__
"""Makes a key, a context or a probe from all of its fields, in less than half the time that its class takes."""
