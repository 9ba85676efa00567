"""Where options come from besides flags: TOML files, the soak preset, and the size of the node."""

import math
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pairing.config.architecture import MAX_WIDE_LAYERS, PRESETS
from pairing.config.job import Job
from pairing.config.options import explain
from pairing.errors import UsageError, file_errors
from pairing.hardware.inventory import Capacity

_REPEATABLE = ("inject", "allow", "guard", "round", "round_type")
_SOAK = {"mode": "param-sync", "duration": "1h"}
_SOAK_BUILT_IN = {"dtype": "bfloat16", "model": "auto", "dp": 0}


def read_toml(path: Path, what: str, sections: tuple[str, ...] = ()) -> dict[str, Any]:
    """A TOML file's keys in the models' spelling. A title table such as `[job]` may hold them."""
    try:
        with file_errors(what):
            table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{what}: not valid TOML: {error}") from error

    def respelled(keys: dict[str, Any]) -> dict[str, Any]:
        return {
            key.lower().replace("-", "_"): respelled(value) if isinstance(value, dict) else value
            for key, value in keys.items()
        }

    table = respelled(table)
    if len(table) == 1 and not table.keys() & sections and isinstance(inner := next(iter(table.values())), dict):
        return inner
    return table


def with_config(
    flags: Job, config: Path | None, default_preset: str | None = None, scripted: bool = False, is_sweep: bool = False
) -> Job:
    """The flags that were given, over a TOML file, over a preset."""
    values = read_toml(config, f"--config {config}") if config else {}
    values |= {name: [values[name]] for name in _REPEATABLE if isinstance(values.get(name), str | int)}
    values |= flags.model_dump(exclude_unset=True)
    if "dtype" in values and (is_sweep or values.get("rounds") or values.get("round")):
        values.setdefault("round_type", [values["dtype"]])
    if (values.get("preset") or default_preset) == "soak":
        values = {"preset": "soak", **_SOAK, **({} if scripted else _SOAK_BUILT_IN), **values}
    try:
        return Job.model_validate(values)
    except ValidationError as error:
        raise UsageError(explain(error, prefix=f"--config {config}: ")) from error


def for_script(job: Job) -> Job:
    """Less what the preset says of the built-in job. A coordinator learns of a command only when the workers join."""
    preset = {name for name, value in _SOAK_BUILT_IN.items() if job.preset == "soak" and getattr(job, name) == value}
    return Job.model_validate(job.model_dump(exclude=preset))


def for_trace(job: Job) -> Job:
    """With a count of steps, a soak can be recorded, and does without the preset's hour."""
    has_preset_hour = job.preset == "soak" and job.duration == _SOAK["duration"]
    return job.model_copy(update={"duration": None}) if job.steps and has_preset_hour else job


# The rest is for the reference's window, the collectives' buffers and the allocator's slack.
_SHARE_OF_MEMORY = 0.7
_ACTIVATION_BYTES = 72
"""Kept for the backward pass, for each token, layer and unit of width, at two bytes a value."""


def sized(job: Job, hosts: Sequence[Capacity], sharing: int = 1) -> Job:
    """`hosts` are one side's. `sharing` is how many sides may be on each GPU."""
    on_gpus = job.device != "cpu" and all(each.gpu_bytes for each in hosts)
    device_bytes = min(each.gpu_bytes for each in hosts) // sharing if on_gpus else 0
    if not job.dp and job.device != "cpu" and (sign := next(filter(None, (each.uncounted for each in hosts)), "")):
        raise UsageError(
            f"--dp 0: the host shows {sign}, but torch finds no GPU to count; mend the driver or "
            "torch, pass --device xla with --dp and --model for a TPU or Trainium, or --device cpu to test the CPU"
        )
    ranks = sum(each.gpus for each in hosts) if on_gpus else sum(each.cores for each in hosts) // job.threads
    dp = job.dp or max(ranks // job.tp - ("shadow-replica" in job.guard), 1)
    if job.model != "auto":
        return job.model_copy(update={"dp": dp})
    if not device_bytes:
        return job.model_copy(update={"dp": dp, "model": "small"})

    seq_len = job.seq_len if job.seq_len != Job().seq_len else 2048
    one_layer, value_bytes = PRESETS["wide-1"], 4 if "float32" in job.dtypes else 2
    parameters = sum(math.prod(weight.shape) for weight in one_layer.weights().values())
    # A weight and its gradient, the float32 sum of gradients, and an owner's shard, master and two moments.
    snapshots = 24 * bool({"loss-spike", "update-monitor"} & set(job.guard))
    # A round's first step computes with new weights, while the last round's are still there.
    state = parameters * ((2 + job.has_rounds) * value_bytes + 4 + (16 + snapshots) / dp)
    activations = seq_len * job.batch_size * one_layer.width * _ACTIVATION_BYTES * value_bytes / 2
    layers = min(int(_SHARE_OF_MEMORY * device_bytes * job.tp / (state + activations)), MAX_WIDE_LAYERS)
    return job.model_copy(update={"dp": dp, "seq_len": seq_len, "model": f"wide-{layers}" if layers else "small"})
