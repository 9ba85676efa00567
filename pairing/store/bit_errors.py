"""What the wrong values look like, in the terms that a hardware vendor asks for."""

from collections import Counter
from dataclasses import dataclass, field

from pairing.compare.mismatch import Difference

_MANTISSA_BITS = {"float64": 52, "float32": 23, "float16": 10, "bfloat16": 7}


def field_of(dtype: str, bit: int, width: int) -> str:
    if dtype not in _MANTISSA_BITS:
        return "integer"
    if bit == width - 1:
        return "sign"
    return "mantissa" if bit < _MANTISSA_BITS[dtype] else "exponent"


@dataclass
class BitErrors:
    """Summed over the stored mismatches that are origins, and not the spread of an earlier one."""

    elements: int = 0
    zeroed: int = 0
    non_finite: int = 0
    from_zero: int = 0
    flips: Counter[tuple[str, int, str, str]] = field(default_factory=Counter)
    """By data type, bit, field and direction."""
    periods: Counter[int] = field(default_factory=Counter)

    def add(self, difference: Difference) -> None:
        self.elements += difference.elements
        self.zeroed += difference.zeroed
        self.non_finite += difference.non_finite
        self.from_zero += difference.from_zero
        for direction, counts in (("0→1", difference.bits_set), ("1→0", difference.bits_cleared)):
            for bit, count in enumerate(counts):
                if count:
                    part = field_of(difference.dtype, bit, len(counts))
                    self.flips[difference.dtype, bit, part, direction] += count
        if difference.period:
            self.periods[difference.period] += 1

    def describe(self) -> str:
        parts = []
        if len(self.flips) <= 3:
            for (dtype, bit, part, direction), count in sorted(self.flips.items()):
                parts.append(f"{dtype} bit {bit} ({part}) went {direction} in {count:,} of {self.elements:,}")
        else:
            for part in ("sign", "exponent", "mantissa", "integer"):
                up, down = (
                    sum(count for key, count in self.flips.items() if key[2:] == (part, direction))
                    for direction in ("0→1", "1→0")
                )
                if up or down:
                    parts.append(f"{part} bits: {up:,} set, {down:,} cleared")
        counts = {"zeroed": self.zeroed, "NaN or infinite": self.non_finite, "should be 0": self.from_zero}
        parts += [f"{count:,} {what}" for what, count in counts.items() if count]
        parts += [f"positions repeat with period {period}" for period, _ in self.periods.most_common(1)]
        return "; ".join(parts)
