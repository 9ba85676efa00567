"""Fault specifications: what `--inject` accepts, and which probes a specification strikes."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from fnmatch import fnmatchcase
from typing import Any

from pairing.errors import UsageError
from pairing.probe.keys import Phase, ProbeKey, Role

MATMULS = ("query", "key", "value", "output", "gate", "up", "down")


class FaultKind(StrEnum):
    BITFLIP = "bitflip"
    ZERO = "zero"
    SCALE = "scale"
    NAN = "nan"
    INF = "inf"


@dataclass(frozen=True)
class Fault:
    """One parsed SPEC. `None` means every phase, step or rank; a random bit; or the default role."""

    site: str = ""
    op: str = ""
    """In place of a site: a kernel that errs wherever it is called."""
    phase: Phase | None = Phase.FORWARD
    step: range | None = None
    rank: int | None = None
    micro_batch: int = 0
    occurrence: int = 0
    role: Role | None = None
    node: str = ""
    """In a sweep, in place of a role."""
    kind: FaultKind = FaultKind.BITFLIP
    bit: int | None = None
    bits: int = 1
    factor: float | None = None
    elements: int = 1
    rate: float | None = None
    stride: int = 1
    persistent: bool = False
    probability: float | None = None
    seed: int = 0

    def aims_at(self, key: ProbeKey) -> bool:
        return (
            self.phase in (None, key.phase)
            and (self.step is None or key.step in self.step)
            and self.rank in (None, key.rank)
            and (self.micro_batch, self.occurrence) == (key.micro_batch, key.occurrence)
            and fnmatchcase(key.site, self.site)
        )

    @property
    def names_a_matmul(self) -> bool:
        """Those lie between probes, so a pattern such as `layers.*` leaves them alone."""
        return self.site.rpartition(".")[2] in MATMULS

    def fits(self, width: int, is_float: bool) -> bool:
        """Whether elements of `width` bits can take this fault."""
        if self.kind is FaultKind.BITFLIP:
            return (self.bit or 0) < width and self.bits <= width
        return is_float or self.kind is FaultKind.ZERO


def _at_least(lowest: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if int(text) < lowest:
            raise ValueError(text)
        return int(text)

    return parse


def _steps(text: str) -> range:
    first, dots, last = text.partition("..")
    start = _at_least(0)(first)
    return range(start, _at_least(start)(last if dots else first) + 1)


def _share(text: str) -> float:
    if not 0 < float(text) <= 1:
        raise ValueError(text)
    return float(text)


def _operator(text: str) -> str:
    if not (found := re.fullmatch(r"(?:aten\.)?(\w+)(\.\w+)?", text)):
        raise ValueError(text)
    return f"aten.{found[1]}{found[2] or '.default'}"


def _factor(text: str) -> float:
    if float(text) == 1 or not math.isfinite(float(text)):
        raise ValueError(text)
    return float(text)


_INDEX = (_at_least(0), "a whole number from 0")
_COUNT = (_at_least(1), "a whole number from 1")
_SHARE = (_share, "a number above 0 and at most 1")
_FIELDS: dict[str, tuple[Callable[[str], Any], str]] = {
    "site": (str, "a name or a * pattern"),
    "phase": (lambda text: None if text == "*" else Phase(text), f"{', '.join(Phase)} or *"),
    "step": (_steps, "a step, or a range such as 3..5"),
    "rank": _INDEX,
    "micro_batch": _INDEX,
    "occurrence": _INDEX,
    "role": (Role, " or ".join(Role)),
    "node": (str, "a host, or the number of a core or GPU"),
    "kind": (FaultKind, ", ".join(FaultKind)),
    "bit": (lambda text: None if text == "random" else _at_least(0)(text), "a bit from 0, or random"),
    "bits": _COUNT,
    "factor": (_factor, "a finite number other than 1"),
    "elements": _COUNT,
    "rate": _SHARE,
    "stride": _COUNT,
    "persistent": (lambda text: bool(("false", "true").index(text)), "true or false"),
    "probability": _SHARE,
    "seed": _INDEX,
    "op": (_operator, "an operator such as aten.silu.default"),
}
_OF_PROBES = ("site", "phase", "step", "micro_batch", "occurrence", "persistent")
_EXCLUSIVE = (("elements", "rate"), ("bit", "bits"), ("persistent", "probability"))


def _fields_of(spec: str) -> Iterator[tuple[str, str]]:
    for item in filter(str.strip, spec.split(",")):
        name, _, text = (part.strip() for part in item.partition("="))
        yield name.lower().replace("-", "_"), text


def with_fields(spec: str, **changes: object) -> str:
    """A field that is given as None is dropped."""
    return ",".join(f"{name}={text}" for name, text in (dict(_fields_of(spec)) | changes).items() if text is not None)


def parse_fault(spec: str) -> Fault:
    """Reads `site=layers.1.mlp,phase=forward,step=3,kind=bitflip,bit=30`."""

    def refuse(why: str) -> UsageError:
        return UsageError(f"--inject {spec}: {why}")

    values: dict[str, Any] = {}
    for name, text in _fields_of(spec):
        if name not in _FIELDS:
            raise refuse(f"unknown field {name!r}; the fields are {', '.join(_FIELDS)}")
        if name in values:
            raise refuse(f"{name} is given twice")
        parse, expected = _FIELDS[name]
        try:
            values[name] = parse(text if name in ("site", "op", "node") else text.lower())
        except ValueError:
            raise refuse(f"{name}={text} is not valid; use {expected}") from None

    if not (values.get("site") or values.get("op")):
        raise refuse("a site is needed, such as site=layers.0.mlp, or an operator, such as op=aten.silu.default")
    if "op" in values and (of_probes := [name for name in _OF_PROBES if name in values]):
        raise refuse(f"op= strikes wherever that operator is called; drop {of_probes[0]}=")
    for one, other in _EXCLUSIVE:
        if one in values and other in values:
            raise refuse(f"give {one} or {other}, not both")
    fault = Fault(**values)
    if (fault.kind is FaultKind.SCALE) != (fault.factor is not None):
        raise refuse("kind=scale and factor= go together")
    if fault.kind is not FaultKind.BITFLIP and values.keys() & {"bit", "bits"}:
        raise refuse(f"kind={fault.kind} flips no bits; drop bit= or use kind=bitflip")
    return fault
