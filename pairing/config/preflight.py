"""Everything that can be known to be wrong with the built-in job before a rank starts."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase

from pairing.config.architecture import PRESETS, Architecture
from pairing.config.data_files import read_corpus, read_questions
from pairing.config.job import MAX_RANKS, Job
from pairing.config.model_files import load_architecture
from pairing.config.network import ServerOptions
from pairing.config.options import flag_of
from pairing.config.presets import sized
from pairing.config.rounds import OPERATOR_SITES
from pairing.errors import UsageError
from pairing.hardware.inventory import capacity
from pairing.probe.faults import MATMULS, parse_fault
from pairing.probe.keys import Phase, Role

_NOT_IN_ROUNDS = ("guard", "sam_rho", "seq_len_warmup", "checkpoint_every", "save_models", "eval_data")
_BEFORE_ACCUMULATION = (Phase.INPUT, Phase.FORWARD, Phase.BACKWARD)


def check_rounds(job: Job) -> None:
    """For a job that has rounds, or is to be swept."""
    for name in _NOT_IN_ROUNDS:
        if getattr(job, name):
            raise UsageError(f"{flag_of(name)} is for one long training run, and rounds are many short ones; drop it")
    if job.device == "xla":
        raise UsageError("rounds do not run on --device xla, which would compile each anew; pair without --rounds")


def check_options(job: Job, *, paired: bool, is_sweep: bool = False) -> None:
    """The checks that need no file, and hold for a user's script too."""
    if job.has_rounds or is_sweep:
        check_rounds(job)
    for spec in job.inject:
        fault = parse_fault(spec)
        if is_sweep and (fault.role or not fault.node):
            raise UsageError(
                f"--inject {spec}: a sweep has no roles; give node=, as a host, or a core's or GPU's number"
            )
        if fault.node and not is_sweep:
            raise UsageError(f"--inject {spec}: node= is for a sweep; drop it, or give role=")
        if fault.role is Role.SUSPECT and not paired:
            raise UsageError(f"--inject {spec}: this run has no suspect; drop role=")
    if job.guard and paired:
        raise UsageError("--guard is for a run with no partner; use `pairing train`")
    if job.guard and (job.checkpoint_every or job.device == "xla"):
        raise UsageError("--guard goes with neither --checkpoint-every nor --device xla")
    if "shadow-replica" in job.guard and (job.sam_rho or job.save_models or job.eval_data):
        raise UsageError("--guard shadow-replica goes with none of --sam-rho, --save-models and --eval-data")
    if "gradient-scaling" in job.guard and job.dtype == "float16":
        raise UsageError("--guard gradient-scaling would overflow float16; use bfloat16, or leave that guard out")
    if job.seq_len_warmup and job.task == "multiple-choice":
        raise UsageError("--seq-len-warmup would cut the answers off; drop it for --task multiple-choice")
    if job.num_ranks > MAX_RANKS:
        raise UsageError(f"--tp {job.tp} × --dp {job.dp} is over the limit of {MAX_RANKS} ranks")
    if job.task == "multiple-choice" and not (job.data and job.eval_data):
        raise UsageError("--task multiple-choice needs --data and --eval-data")
    if job.task != "multiple-choice" and (job.eval_data or job.columns):
        raise UsageError("--eval-data and --columns need --task multiple-choice")
    if job.model in (*PRESETS, "auto") and job.init == "pretrained":
        raise UsageError(f"--model {job.model} has no pretrained weights; drop --init, or name another model")


def check_script_options(job: Job, *, paired: bool) -> None:
    """An option that a user's script would ignore in silence is refused. Only a pair checks its device."""
    if unused := job.built_in_options() + ["device"] * (job.device != "auto" and not paired):
        raise UsageError(f"{flag_of(unused[0])} is for the built-in job; a command sets its own")
    check_step_limits(job)
    for spec in job.inject:
        if parse_fault(spec).op:
            raise UsageError(f"--inject {spec}: op= is for the built-in job; name a site of the script")


def check_step_limits(job: Job) -> None:
    if job.steps and job.step_limit != job.steps:
        raise UsageError(f"--steps {job.steps} cannot be reached within --max-steps {job.max_steps}; give one of them")


def check_built_in_options(job: Job, *, is_sweep: bool = False) -> None:
    if job.allow:
        raise UsageError("--allow is for findings about a command; the built-in job has none")
    if job.max_steps and (job.has_rounds or is_sweep):
        raise UsageError("--max-steps would cut a round short; use --rounds")


def check_sweep(job: Job, server: ServerOptions, *, saves_trace: bool, scripted: bool) -> None:
    check_options(job, paired=True, is_sweep=True)
    if server.resume or server.restarts:
        raise UsageError("a sweep takes no --resume or --restarts; its rounds are independent, so begin a new one")
    if saves_trace and (server.trace or job.inject):
        raise UsageError("--save-trace keeps what healthy nodes agree on, so it goes with neither --trace nor --inject")
    if job.round and (saves_trace or server.trace):
        raise UsageError("--round goes with no trace, whose rounds are the first ones in their order")
    if scripted:
        check_script_options(job.model_copy(update={"rounds": None}), paired=True)
    elif job.model in PRESETS and job.dp:
        check_model(job.model_copy(update={"inject": ()}), PRESETS[job.model])


def check_without_files(job: Job, *, scripted: bool = False) -> None:
    """For a host that only hands the job on. Files are the workers' to check, and need not exist here."""
    check_options(job, paired=True)
    if scripted:
        check_script_options(job, paired=True)
    elif job.model in PRESETS and job.dp:
        # Until the workers join, it is not known whether they run a script, whose sites are its own.
        check_model(job if job.built_in_options() else job.model_copy(update={"inject": ()}), PRESETS[job.model])


def check_job(job: Job) -> None:
    """The checks that need the model's config and the data files."""
    check_built_in_options(job)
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
    for spec in job.inject:
        if why := _why_it_never_strikes(spec, job, architecture):
            raise UsageError(f"--inject {spec}: {why}")


def sites(architecture: Architecture) -> Iterator[tuple[Phase, str]]:
    """Every place that the built-in job probes."""
    parts = (".attention", ".mlp", "")
    blocks = [f"layers.{layer}{part}" for layer in range(architecture.num_layers) for part in parts]
    yield Phase.INPUT, "tokens"
    yield from ((Phase.FORWARD, site) for site in ("embed", *blocks, "head", "loss"))
    yield from ((Phase.BACKWARD, site) for site in ("embed", *blocks, "head"))
    for phase in (Phase.INIT, Phase.GRADIENT, Phase.REDUCED, Phase.UPDATE):
        yield from ((phase, name) for name in architecture.weights())


def matmul_sites(architecture: Architecture) -> list[str]:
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
    inner = [(Phase.FORWARD, site) for site in matmul_sites(architecture) if fault.phase in (None, Phase.FORWARD)]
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
