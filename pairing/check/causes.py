"""Each kind of cause, in words, with its fix."""

from pairing.compare.placement import Placement
from pairing.script.launch.instruments import Pin
from pairing.store.diagnoses import Cause

RECOMPUTATION, UNKNOWN = "recomputation", "unknown"
GENERATOR_STATE, ARRIVAL_ORDER, DATA_POSITION = "generator-state", "arrival-order", "data-position"
LISTING, NOT_RESUMED = "unsorted-listing", "not-resumed"
MEMORY_LAYOUT, REDUCTION_ORDER, SHARED_GENERATOR = "memory-layout", "reduction-order", "shared-generator"
HYPERPARAMETER, OPTIMIZER_STATE, MODEL_STATE = "hyperparameter", "optimizer-state", "model-state"
FEWEST_FOR_AN_ORDER = 3
"""Of ranks. Two numbers have the same sum in either order."""

_EXPLANATIONS: dict[str, tuple[str, str]] = {
    Pin.TORCH: ("torch's generator is used before it is seeded", "call torch.manual_seed(0) before building the model"),
    Pin.PYTHON: ("Python's random module is used before it is seeded", "call random.seed(0) at the start"),
    Pin.NUMPY: ("NumPy's global generator is used before it is seeded", "call numpy.random.seed(0) at the start"),
    Pin.CLOCK: ("a generator is seeded from the clock", "give it a fixed seed"),
    Pin.HASH: (
        "the order of a set, or a string's hash, changes the result",
        "sort the set, use a stable hash such as zlib.crc32, or set PYTHONHASHSEED=0",
    ),
    Pin.DATA: ("the input differs between runs", "seed every private generator, such as numpy.random.default_rng()"),
    Pin.MEMORY: ("memory is read before it is written", "use torch.zeros in place of torch.empty, or fill it"),
    Pin.OPERATOR: (
        "an operator's result depends on timing",
        "call torch.use_deterministic_algorithms(True) at the start",
    ),
    Pin.THREADS: ("the result depends on the CPU threads", "fix their number with torch.set_num_threads(N)"),
    Pin.ENVIRONMENT: ("a variable named in --vary changes the result", "keep it out of the computation, or fix it"),
    Pin.LEFTOVER: ("a run reads what an earlier one wrote", "give each run a fresh folder, such as {run_dir}"),
    RECOMPUTATION: (
        "a checkpointed block gives other values when it is recomputed, so its gradients are wrong",
        "keep preserve_rng_state=True, and keep other randomness and changing state out of the block",
    ),
    LISTING: ("a directory listing is used unsorted, and the tensors change when its order does", "sort that listing"),
    NOT_RESUMED: (
        "this run did not resume: it began with the trace's initial weights",
        "make it load its checkpoint, and fail if that is missing",
    ),
}


def cause(kind: str, confirmed: bool, evidence: str = "") -> Cause:
    detail, fix = _EXPLANATIONS[kind]
    return Cause(kind=kind, detail=f"{detail} ({evidence})" if evidence else detail, confirmed=confirmed, fix=fix)


def observed(kind: str, detail: str, fix: str) -> Cause:
    """It was seen to differ between the runs, and to feed the tensor."""
    return Cause(kind=kind, detail=detail, confirmed=True, fix=fix)


def layout(detail: str, ours: Placement, theirs: Placement) -> Cause:
    if ours.strides != theirs.strides:
        return observed(MEMORY_LAYOUT, detail, "make the same .contiguous() or .to(memory_format=…) call in both runs")
    return observed(
        MEMORY_LAYOUT, detail, "copy it into memory of torch's own in both runs, as clone() or copy_() does"
    )
