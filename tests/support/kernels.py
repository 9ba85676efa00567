"""Defects of CPU kernels, planted underneath torch. Pairing is told nothing of them."""

import ctypes
import json
import random
import warnings
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch

_LIBC = ctypes.CDLL(None)
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Defect:
    op: str
    rate: float = 1
    """The share of calls that it strikes."""
    error: str = "sign"
    """lowest, mantissa, exponent or sign for a flipped bit; zero; huge, which is 2¹⁵ or 2⁴⁷; or nan."""
    tie: str = "position"
    """position: one element. lane: every 16th. values: a range of them. dtype: one element, in bfloat16 alone.
    core: one element, on `core` alone. threads: one element, with several threads alone.
    alignment: one element, if the first argument is not aligned, as a healthy kernel may round otherwise."""
    core: int = 0

    def environment(self):
        """For a process, and all that it starts."""
        folder = Path(__file__).parents[1] / "scripts" / "defective"
        return {"PYTHONPATH": str(folder), "DEFECT": json.dumps(asdict(self))}

    def applies_to(self, output, first):
        applies = {
            "dtype": output.dtype is torch.bfloat16,
            "core": _LIBC.sched_getcpu() == self.core,
            "alignment": torch.is_tensor(first) and first.data_ptr() % 64,
            "threads": torch.get_num_threads() > 1,
        }
        return output.is_floating_point() and output.numel() > 8 and applies.get(self.tie, True)

    def strike(self, output):
        """Through NumPy, so that no other operator is called."""
        width = 8 * output.element_size()
        mantissa = {torch.bfloat16: 7, torch.float16: 10, torch.float32: 23, torch.float64: 52}[output.dtype]
        bits = output.detach().view(_INTEGERS[output.element_size()]).numpy().view(f"uint{width}")
        if self.tie == "values":  # From 1.5 to 1.5625 times any power of two, since operators' scales differ.
            struck = (bits >> mantissa - 4) & 15 == 8
        else:
            struck = np.zeros(bits.shape, bool)
            struck.flat[5 :: 16 if self.tie == "lane" else bits.size] = True
        if self.error in ("zero", "nan"):
            bits[struck] = 0 if self.error == "zero" else 2 ** (width - 1) - 1
        elif self.error == "huge":
            bits[struck] = (30 if output.dtype is torch.float16 else 127 + 47) << mantissa
        else:
            bits[struck] ^= (
                1 << {"lowest": 0, "mantissa": mantissa - 2, "exponent": mantissa + 1, "sign": width - 1}[self.error]
            )


@contextmanager
def planted(defect, is_here=lambda: True, rng=None):
    """`is_here` tells the threads of a broken side from the others. An in-place operator errs in its first argument."""
    rng, (_, name, overload) = rng or random.Random(0), defect.op.split(".")
    operator = getattr(getattr(torch.ops.aten, name), overload)
    kernel = torch.library.get_kernel(operator, "CPU")
    tensors = [str(each.type) == "Tensor" for each in operator._schema.arguments]

    def defective(keys, *args, **kwargs):
        # A kernel is handed a number where its schema has a tensor, as in `x * 2`.
        args = [
            torch.tensor(x, dtype=torch.double if isinstance(x, float) else None)
            if is_tensor and not torch.is_tensor(x)
            else x
            for x, is_tensor in zip(args, tensors, strict=False)
        ]
        result = kernel.call_boxed(keys, *args, **kwargs)
        output = args if result is None else result
        while isinstance(output, tuple | list):
            output = output[0] if output else None
        if output is not None and is_here() and defect.applies_to(output, args[0]) and rng.random() < defect.rate:
            with torch._C._DisableTorchDispatch():
                defect.strike(output)
        return result

    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):
            library.impl(operator, defective, "CPU", with_keyset=True)
        yield
