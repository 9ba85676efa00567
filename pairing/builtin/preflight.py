"""Everything that can be known to be wrong with the built-in job before a rank starts."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase

from pairing.builtin.architecture import Architecture
from pairing.builtin.data_files import read_corpus, read_questions
from pairing.builtin.model_files import load_architecture
from pairing.builtin.round_plan import OPERATOR_SITES
from pairing.builtin.sizing import sized
from pairing.config.job import MAX_RANKS, Job
from pairing.errors import UsageError
from pairing.hardware.inventory import capacity
from pairing.probe.faults import MATMULS, parse_fault
from pairing.probe.keys import Phase, Role

_BEFORE_ACCUMULATION = (Phase.INPUT, Phase.FORWARD, Phase.BACKWARD)


def check_job(job: Job) -> None:
    """The checks that need the model's config and the data files."""
    job = sized(job, [capacity()])
    check_model(job, load_architecture(job.model))
    for path in filter(None, (job.data, job.eval_data)):
        if job.task == "multiple-choice":
            read_questions(path, job.columns)
        else:
            read_corpus(path)
    check_save_models(job)


def check_save_models(job: Job) -> None:
    if job.save_models is None:
        return
    if job.save_models.is_file() or any((job.save_models / role).exists() for role in Role):
        raise UsageError(f"--save-models {job.save_models} is in use; name a new folder")


def check_model(job: Job, architecture: Architecture) -> None:
    check_layout(job, architecture)
    for spec in job.inject:
        if why := _why_it_never_strikes(spec, job, architecture):
            raise UsageError(f"--inject {spec}: {why}")


def check_layout(job: Job, architecture: Architecture) -> None:
    sizes = {
        f"{architecture.num_kv_heads} key-value heads": architecture.num_kv_heads,
        f"MLP width of {architecture.mlp_width}": architecture.mlp_width,
    }
    for what, size in sizes.items():
        if size % job.tp:
            fits = [n for n in range(1, MAX_RANKS + 1) if not any(s % n for s in sizes.values())]
            choices = " or ".join(filter(None, [", ".join(map(str, fits[:-1])), str(fits[-1])]))
            raise UsageError(f"--tp {job.tp} does not divide this model's {what}; use {choices}")
    if job.seq_len % job.tp:
        fitting = job.seq_len + -job.seq_len % job.tp
        raise UsageError(f"--tp {job.tp} does not divide --seq-len {job.seq_len}; use --seq-len {fitting}")


def sites(architecture: Architecture) -> Iterator[tuple[Phase, str]]:
    """Every place that the built-in job probes."""
    parts = (".attention", ".mlp", "")
    blocks = [f"layers.{layer}{part}" for layer in range(architecture.num_layers) for part in parts]
    yield Phase.INPUT, "tokens"
    yield from ((Phase.FORWARD, site) for site in ("embed", *blocks, "head", "loss"))
    yield from ((Phase.BACKWARD, site) for site in ("embed", *blocks, "head"))
    for phase in (Phase.INIT, Phase.GRADIENT, Phase.REDUCED, Phase.UPDATE):
        yield from ((phase, name) for name in architecture.weights())


def _matmul_sites(architecture: Architecture) -> list[str]:
    """Places between probes, where faults can be planted too."""
    names = (name.removesuffix(".weight") for name in architecture.weights())
    return [name for name in names if name.rpartition(".")[2] in MATMULS]


def _width(job: Job, phase: Phase, site: str) -> int:
    if phase is Phase.INPUT or site == "matmul.float64":
        return 64
    if site in OPERATOR_SITES:
        return 32
    return 16 if "float32" not in job.dtypes and phase in _BEFORE_ACCUMULATION and site != "loss" else 32


def _why_it_never_strikes(spec: str, job: Job, architecture: Architecture) -> str | None:
    fault = parse_fault(spec)
    if fault.rank is not None and fault.rank >= job.num_ranks:
        return f"no rank {fault.rank}; the ranks are 0 to {job.num_ranks - 1}"
    if fault.op:  # Which operators the job calls is known only as it runs.
        return "on XLA no single kernel runs; name a site" if job.device == "xla" else None
    probed = [*sites(architecture), *((Phase.FORWARD, site) for site in OPERATOR_SITES if job.has_rounds)]
    in_phase = [(phase, site) for phase, site in probed if fault.phase in (None, phase)]
    aimed = [(phase, site) for phase, site in in_phase if fnmatchcase(site, fault.site)]
    inner = [(Phase.FORWARD, site) for site in _matmul_sites(architecture) if fault.phase in (None, Phase.FORWARD)]
    aimed += [(phase, site) for phase, site in inner if fault.names_a_matmul and fnmatchcase(site, fault.site)]
    if not aimed:
        choices = ", ".join(dict.fromkeys(re.sub(r"\b\d+", "N", site) for _, site in in_phase + inner))
        layers = f" (N is 0 to {architecture.num_layers - 1})" if "N" in choices else ""
        return f"no such site in phase {fault.phase or '*'}; the sites are {choices}{layers}"

    if (steps := fault.step) is not None:
        last = job.planned_steps
        trains = steps.stop > 1 and (last is None or steps.start <= last)
        aimed = [(phase, site) for phase, site in aimed if (0 in steps if phase is Phase.INIT else trains)]
        if not aimed:
            return f"no such step; init is step 0, and the other phases run in steps 1 to {last or 'the end'}"

    num_micro_batches = max(job.micro_batches if phase in _BEFORE_ACCUMULATION else 1 for phase, _ in aimed)
    if fault.micro_batch >= num_micro_batches:
        return f"no micro_batch {fault.micro_batch} there; use 0 to {num_micro_batches - 1}"
    num_occurrences = max(3 if phase is Phase.UPDATE else 1 + bool(job.sam_rho) for phase, _ in aimed)
    if fault.occurrence >= num_occurrences:
        return f"no occurrence {fault.occurrence} there; use 0 to {num_occurrences - 1}"

    types = {(_width(job, phase, site), phase is not Phase.INPUT) for phase, site in aimed}
    if any(fault.fits(*element_type) for element_type in types):
        return None
    if fault.kind == "bitflip":
        width = max(types)[0]
        return f"elements there have {width} bits; use bit=0 to {width - 1}"
    return "tokens are integers; use kind=bitflip or kind=zero"
