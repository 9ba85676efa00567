"""One PJRT device for each rank."""

import os

import torch


def open(local_rank: int, num_local_ranks: int) -> tuple[torch.device, str]:
    # Left to itself, XLA drops bfloat16 roundings wherever it fuses operations.
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_allow_excess_precision=false".strip()
    import torch_xla

    if torch_xla.runtime.device_type() == "CPU":
        # That runtime's collectives return their input, with no error. With gloo, a group stages them on the host.
        return torch_xla.device(), "gloo"

    import torch_xla.distributed.xla_backend
    from torch_xla._internal import pjrt

    pjrt.initialize_multiprocess(local_rank, num_local_ranks)
    return torch_xla.device(), "xla"
