"""Fits a job to a node, for `--dp 0` and `--model auto`. An idle device shows no faults."""

import math

from pairing.job.architecture import MAX_WIDE_LAYERS, PRESETS
from pairing.job.options import Job

# The rest is for the reference's window, the collectives' buffers and the allocator's slack.
_SHARE_OF_MEMORY = 0.7
_ACTIVATION_BYTES = 72
"""Kept for the backward pass, for each token, layer and unit of width, at two bytes a value."""


def sized(job: Job, num_devices: int, device_bytes: int) -> Job:
    """`device_bytes` is 0 for a CPU, whose devices are its cores."""
    dp = job.dp or max(
        num_devices // job.tp // (1 if device_bytes else job.threads) - ("shadow-replica" in job.guard), 1
    )
    if job.model != "auto":
        return job.model_copy(update={"dp": dp})
    if not device_bytes:
        return job.model_copy(update={"dp": dp, "model": "small"})

    seq_len = job.seq_len if job.seq_len != Job().seq_len else 2048
    one_layer, value_bytes = PRESETS["wide-1"], 2 if job.dtype == "bfloat16" else 4
    parameters = sum(math.prod(weight.shape) for weight in one_layer.weights().values())
    # A weight and its gradient, the float32 sum of gradients, and an owner's shard, master and two moments.
    snapshots = 24 * bool({"loss-spike", "update-monitor"} & set(job.guard))
    state = parameters * (2 * value_bytes + 4 + (16 + snapshots) / dp)
    activations = seq_len * job.batch_size * one_layer.width * _ACTIVATION_BYTES * value_bytes / 2
    layers = min(int(_SHARE_OF_MEMORY * device_bytes * job.tp / (state + activations)), MAX_WIDE_LAYERS)
    return job.model_copy(update={"dp": dp, "seq_len": seq_len, "model": f"wide-{layers}" if layers else "small"})
