"""Fits the built-in job to the devices that it gets."""

import math
from collections.abc import Sequence

from pairing.builtin.architecture import MAX_WIDE_LAYERS, PRESETS
from pairing.config.job import Job
from pairing.errors import UsageError
from pairing.hardware.inventory import Capacity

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
    snapshots = 24 if {"loss-spike", "update-monitor"} & set(job.guard) else 0
    # A round's first step computes with new weights, while the last round's are still there.
    state = parameters * ((3 if job.has_rounds else 2) * value_bytes + 4 + (16 + snapshots) / dp)
    activations = seq_len * job.batch_size * one_layer.width * _ACTIVATION_BYTES * value_bytes / 2
    layers = min(int(_SHARE_OF_MEMORY * device_bytes * job.tp / (state + activations)), MAX_WIDE_LAYERS)
    return job.model_copy(update={"dp": dp, "seq_len": seq_len, "model": f"wide-{layers}" if layers else "small"})
