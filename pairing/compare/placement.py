"""How a tensor lies in memory, as it is stored and in words. It needs only the standard library."""

from typing import NamedTuple, Self

from pairing.probe.keys import Phase, ProbeKey


class Placement(NamedTuple):
    misalignment: int = 0
    """In bytes past a multiple of 64."""
    strides: tuple[int, ...] = ()
    """Empty for a contiguous tensor."""

    def __str__(self) -> str:
        return " ".join(map(str, (self.misalignment, *self.strides)))

    @classmethod
    def parse(cls, text: str) -> Self:
        misalignment, *strides = map(int, text.split())
        return cls(misalignment, tuple(strides))

    def against(self, other: "Placement", our_name: str, their_name: str) -> str:
        if self.strides != other.strides:
            ours, theirs = (
                f"has strides {each.strides}" if each.strides else "is contiguous" for each in (self, other)
            )
            return f"{ours} in the {our_name}, and {theirs} in the {their_name}"
        where = f"{self.misalignment} bytes past a multiple of 64 in the {our_name}"
        return f"has another alignment: {where}, and {other.misalignment} in the {their_name}"


def name_of(key: ProbeKey) -> str:
    if key.phase is Phase.INIT:
        return key.site
    return f"input {key.occurrence + 1} of {key.site}" if key.occurrence else f"the input of {key.site}"
