"""Runs one torch operator many times, and compares each result, bit for bit, with that of a healthy device.

Where no healthy device was at hand, operator.json says so under `against`. Results are then compared with one another,
or with the float64 result and the largest error that rounding can cause.

    python repro.py [--device cuda:3] [--runs 10000]

It needs only torch and safetensors. It exits 0 if the device computes rightly, 1 if wrongly, and 2 if it cannot tell.
"""

import argparse
import base64
import json
import math
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from pathlib import Path
from typing import Any

RIGHT, WRONG, CANNOT_TELL = 0, 1, 2
try:
    import torch
    import torch.utils.deterministic
    from safetensors.torch import load_file
    from torch import Tensor
except ImportError as error:  # Python's own status for that is 1, which would accuse the device.
    print(f"CANNOT TELL: {error}; install torch and safetensors")
    sys.exit(CANNOT_TELL)

_GPU_STATE_BYTES = 16
_FLAG = re.compile(r"(cuda|cudnn|mkldnn)(\.matmul|\.conv)?\.(enabled|fp32_precision|allow_\w+)")
_INTEGER_OF_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ELEMENTS_SHOWN = 8
_RUNS_TO_VOTE = 7
Run = Callable[[], list[Tensor]]
Rightly = Callable[[list[Tensor]], list[Tensor]]
"""What the outputs of a run should have been."""


def find_operator(name: str) -> Any:
    """Only one of torch's own kernels, and none that reads a file or prints."""
    if found := re.fullmatch(r"aten\.(?!from_file|_print|__\w+__\.__)(\w+)\.(\w+)", name):
        operator = getattr(getattr(torch.ops.aten, found[1], None), found[2], None)
        if isinstance(operator, torch._ops.OpOverload) and torch._C._dispatch_has_kernel(operator.name()):
            return operator
    raise ValueError(f"{name[:100]!r} is not an operator of this torch")


def decode(value: Any, tensors: Sequence[Tensor], device: torch.device) -> Any:
    """An argument from its JSON. Nothing in it is evaluated."""
    match value:
        case list():
            return [decode(each, tensors, device) for each in value]
        case {"tensor": int(position)}:
            return tensors[position]
        case {"float": str(text)}:
            return float(text)
        case {"device": str(kind)}:
            return device_of(kind, device)
        case {"torch": str(name)} if isinstance(
            vars(torch).get(name), torch.dtype | torch.layout | torch.memory_format
        ):
            return vars(torch)[name]
        case None | int() | float() | str():
            return value
    raise ValueError(f"{str(value)[:100]} is not an operator's argument")


def device_of(kind: str, device: torch.device) -> torch.device:
    """A GPU's operator may take a few values from the host."""
    return device if kind == device.type else torch.device("cpu")


def run_operator(call: dict[str, Any], operator: Any, inputs: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Returns the inputs that it wrote to, then its other results."""
    if call["generator"]:
        state = torch.frombuffer(bytearray(base64.b64decode(call["generator"])), dtype=torch.uint8)
        if len(state) == _GPU_STATE_BYTES:
            torch.get_device_module(device).set_rng_state(state, device)
        else:
            torch.set_rng_state(state)
    result = call_kernel(operator, {name: decode(value, inputs, device) for name, value in call["arguments"].items()})
    written = [inputs[position] for position in call["writes"]]
    parts = result if isinstance(result, tuple) else [result]
    results = (each for part in parts for each in (part if isinstance(part, list) else [part]))
    return written + [each for each in results if isinstance(each, Tensor) and not any(each is x for x in written)]


def call_kernel(operator: Any, arguments: dict[str, Any]) -> Any:
    """torch 2.9 refuses a deterministic matmul if the workspace was not set before the first one.

    Setting it could change the algorithm. It is not needed either, as torch gives each stream a workspace of its own.
    """
    try:
        return operator(**arguments)
    except RuntimeError as error:
        if "CUBLAS_WORKSPACE_CONFIG" not in str(error):
            raise
    with warnings.catch_warnings(), ExitStack() as stack:
        warnings.simplefilter("ignore")
        stack.callback(torch.set_deterministic_debug_mode, "error")
        torch.set_deterministic_debug_mode("warn")
        return operator(**arguments)


def bind(call: dict[str, Any], values: Sequence[Tensor], device: torch.device) -> Callable[[], list[Tensor]]:
    """Puts the inputs on a device, with the strides and alignment that they had. Each run starts from them anew."""
    operator, layouts, memories = find_operator(call["name"]), call["inputs"], []
    for layout, tensor in zip(layouts, values, strict=True):
        last = sum(max(size - 1, 0) * stride for size, stride in zip(layout["shape"], layout["stride"], strict=True))
        memories.append(memory := torch.zeros(layout["offset"] + last + 1, dtype=tensor.dtype))
        memory.as_strided(tensor.shape, layout["stride"], layout["offset"]).copy_(tensor)
    memories = [each.to(device_of(layout["device"], device)) for each, layout in zip(memories, layouts, strict=True)]

    def view(memory: Tensor, layout: dict[str, Any]) -> Tensor:
        return memory.as_strided(layout["shape"], layout["stride"], layout["offset"])

    inputs = list(map(view, memories, layouts))

    def run() -> list[Tensor]:
        for position in call["writes"]:
            inputs[position] = view(memories[position].clone(), layouts[position])
        return compared_parts(call, run_operator(call, operator, inputs, device))

    return run


def compared_parts(call: dict[str, Any], outputs: Sequence[Tensor]) -> list[Tensor]:
    """Without the outputs that nothing reads, and without padding."""
    chosen = ((outputs[each["position"]], each["unpadded"]) for each in call["outputs"])
    return [output[tuple(map(slice, shape))] if shape else output for output, shape in chosen]


@contextmanager
def conditions(flags: dict[str, Any], core: int | None, threads: int = 1) -> Iterator[None]:
    """The operator's own flags, and deterministic algorithms, which also fill memory that a kernel leaves unwritten."""
    with ExitStack() as stack:

        def change(owner: object, name: str, value: object) -> None:
            if getattr(owner, name, value) != value:
                stack.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)

        for flag in filter(_FLAG.fullmatch, flags):
            owner, _, name = flag.rpartition(".")
            change(attrgetter(owner)(torch.backends), name, flags[flag])
        change(torch.backends.cudnn, "benchmark", False)
        change(torch.utils.deterministic, "fill_uninitialized_memory", True)
        stack.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
        torch.set_deterministic_debug_mode("error")
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        if (flushes := sys.float_info.min / 2 == 0) != flags.get("flush_denormal", flushes):
            stack.callback(torch.set_flush_denormal, flushes)
            torch.set_flush_denormal(not flushes)
        if core is not None:
            stack.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
            os.sched_setaffinity(0, {core})
        # No input needs a gradient. But with gradients off, an RNN's kernel returns no workspace for its backward pass.
        yield stack.enter_context(torch.enable_grad())


def environment_of(device: torch.device) -> dict[str, str]:
    """A healthy device gives the stored bits if these are as they were."""
    if device.type != "cpu":
        return {"torch": str(torch.__version__), "device": torch.get_device_module(device).get_device_name(device)}
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    name = f"{model[1] if model else 'a CPU'}, {torch.backends.cpu.get_cpu_capability()}"
    return {"torch": str(torch.__version__), "device": name}


def _bits(tensor: Tensor) -> Tensor:
    return tensor.view(_INTEGER_OF_WIDTH[tensor.element_size()])


def _same(ours: list[Tensor], theirs: list[Tensor]) -> bool:
    return all(torch.equal(_bits(one), _bits(other)) for one, other in zip(ours, theirs, strict=True))


def _right_result(against: str, expected: dict[str, Tensor], run: Run, device: torch.device) -> Rightly:
    def within_bounds(outputs: list[Tensor]) -> list[Tensor]:
        mended = list(outputs)
        for number, got in enumerate(outputs):
            if (bound := expected.get(f"bound{number}")) is not None:
                exact = expected[f"output{number}"]
                is_within = bound.isinf() | ((got.cpu().double() - exact).abs() <= bound)
                mended[number] = got.where(is_within.to(got.device), exact.to(got))
        return mended

    if against == "float64":
        return within_bounds
    if against == "itself":
        first = [run() for _ in range(_RUNS_TO_VOTE)]
        right = max(first, key=lambda one: sum(_same(one, other) for other in first))
    else:
        right = [expected[f"output{number}"].to(device) for number in range(len(expected))]
    return lambda _: right


def _count_errors(run: Run, rightly: Rightly, runs: int) -> tuple[int, list[list[Tensor]]]:
    """Also gives up to two wrong results that differ. A GPU is waited for once a batch, and so stays busy."""
    batch = min(max((1 << 28) // (1 + sum(each.nbytes for each in run())), 1), 100)
    num_wrong = 0
    samples: list[list[Tensor]] = []
    for done in range(0, runs, batch):
        for outputs in [run() for _ in range(min(batch, runs - done))]:
            if not _same(outputs, rightly(outputs)):
                num_wrong += 1
                if len(samples) < 2 and not (samples and _same(outputs, samples[0])):
                    samples.append(outputs)
    return num_wrong, samples


def _rate(wrong: int, runs: int) -> str:
    """With Wilson's interval."""
    centre, spread = wrong + 1.96**2 / 2, 1.96 * math.sqrt(wrong * (runs - wrong) / runs + 1.96**2 / 4)
    low, high = (100 * max(centre + sign * spread, 0) / (runs + 1.96**2) for sign in (-1, 1))
    return f"wrong in {wrong:,} of {runs:,} runs: error rate {100 * wrong / runs:.3g}% (95%: {low:.3g}% to {high:.3g}%)"


def _show_wrong_bits(outputs: list[Tensor], expected: list[Tensor]) -> None:
    for number, (got, right) in enumerate(zip(outputs, expected, strict=True)):
        places, width = (_bits(got) != _bits(right)).nonzero(), 8 * got.element_size()
        if len(places):
            print(f"  output {number} of one run: {len(places):,} of {got.numel():,} elements are wrong")
        for place in map(tuple, places[:_ELEMENTS_SHOWN].tolist()):
            ours, theirs = (int(_bits(each)[place]) % 2**width for each in (got, right))
            flipped = ", ".join(str(bit) for bit in range(width) if (ours ^ theirs) >> bit & 1)
            values = f"{got[place].item():.9g} ({ours:#x}) in place of {right[place].item():.9g} ({theirs:#x})"
            print(f"    {list(place)}: {values}; wrong bits: {flipped}")


def _devices(name: str) -> list[tuple[torch.device, int | None]]:
    """Each with its core, if it is a CPU."""
    if (device := torch.device(name)).type != "cpu":
        numbers = range(torch.get_device_module(device).device_count()) if device.index is None else [device.index]
        return [(torch.device(device.type, number), None) for number in numbers]
    if device.index is not None or not hasattr(os, "sched_getaffinity"):
        return [(torch.device("cpu"), device.index)]
    return [(device, core) for core in sorted(os.sched_getaffinity(0))]


def _test(folder: Path, name: str | None, runs: int | None) -> int:
    stored = json.loads((folder / "operator.json").read_text())
    call, runs, against = stored["call"], runs or stored["runs"], stored.get("against", "bits")
    if workspace := call["variables"].get("CUBLAS_WORKSPACE_CONFIG"):  # It can change a matmul's algorithm.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", workspace)
    if not all((folder / f"{each}.safetensors").exists() for each in ("inputs", "expected")):
        raise ValueError("its tensors are not here; ask for a bundle made with `pairing report --with-inputs`")
    inputs, expected = (load_file(folder / f"{each}.safetensors") for each in ("inputs", "expected"))
    values = [inputs[f"input{number}"] for number in range(len(inputs))]
    print(f"{call['name']}, on {'real' if stored['has_real_inputs'] else 'random'} inputs")

    outcomes = set()
    for device, core in _devices(name or call["device"]):
        if device.type != call["device"]:
            raise ValueError(f"the stored result is from a {call['device']} device")
        with conditions(call["flags"], core):
            rightly = _right_result(against, expected, run := bind(call, values, device), device)
            num_wrong, samples = _count_errors(run, rightly, runs)
        print(f"{device if core is None else f'cpu:{core}'}: {_rate(num_wrong, runs)}")
        if samples:
            _show_wrong_bits(samples[0], rightly(samples[0]))
        is_steady = num_wrong == runs and len(samples) == 1 and against == "bits"
        then = call["environment"] | call["variables"]
        now = environment_of(device) | {name: os.environ.get(name, "") for name in call["variables"]}
        if is_steady and (changes := [f"{k} was {then[k]!r}, and is {now[k]!r}" for k in now if now[k] != then[k]]):
            print(f"  other kernels may round differently: {'; '.join(changes)}")
            outcomes.add(CANNOT_TELL)
        else:
            outcomes.add(WRONG if num_wrong else RIGHT)
    return WRONG if WRONG in outcomes else max(outcomes, default=CANNOT_TELL)


def main(arguments: Sequence[str] | None = None, folder: Path = Path(__file__).parent) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", help="cuda:N for one GPU, or cpu:N for one core; by default each in turn")
    parser.add_argument("--runs", type=int, help="on each device; by default enough for the error rate that was seen")
    options = parser.parse_args(arguments)
    if options.runs is not None and options.runs < 1:
        parser.error("--runs must be 1 or more")
    try:
        outcome = _test(folder, options.device, options.runs)
    except Exception as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        outcome = CANNOT_TELL
    print(("RIGHT: no run was wrong", "WRONG: this device computes wrongly", "CANNOT TELL")[outcome])
    return outcome


if __name__ == "__main__":
    sys.exit(main())
