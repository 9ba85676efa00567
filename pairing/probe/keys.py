"""The names of a probe: who took it, when, and where."""

import re
from array import array
from collections.abc import Iterable
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

STAGE_CHECKSUM = "(roll-up digest)"
"""The site of a mismatch that only the checksum of a whole stage has shown."""


class Role(StrEnum):
    REFERENCE = "reference"
    SUSPECT = "suspect"

    @property
    def peer(self) -> "Role":
        return Role.SUSPECT if self is Role.REFERENCE else Role.REFERENCE


class Phase(StrEnum):
    INIT = "init"
    INPUT = "input"
    FORWARD = "forward"
    BACKWARD = "backward"
    GRADIENT = "gradient"
    REDUCED = "reduced"
    UPDATE = "update"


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


class Probe(NamedTuple):
    """One tensor at one place, once it has been digested."""

    key: ProbeKey
    ordinal: int
    """Its place in the order of its step."""
    elements: int
    place: int
    """A checksum of the key, shape and type. Where it differs, two runs are no longer in step."""
    digest: int
    inputs: int = 0
    """A digest of what it was computed from, where that is known."""


def checksum_of(probes: Iterable[Probe]) -> int:
    """One checksum of some probes' keys, shapes, types and digests, in their order."""
    return xxh3_64_intdigest(array("Q", (probe.place ^ probe.digest for probe in probes)))
