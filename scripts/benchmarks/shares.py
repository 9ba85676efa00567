"""Where the time of a probed step goes, in one process."""

import time
from collections.abc import Iterator

import torch
from torch.profiler import ProfilerActivity, profile

from pairing.builtin.inputs import load_inputs
from pairing.builtin.mesh import Mesh
from pairing.builtin.trainer import Trainer
from pairing.config.job import Job
from pairing.probe.keys import Phase
from pairing.probe.loop import train
from pairing.probe.prober import Prober
from scripts.benchmarks.runs import Ratio, Settings

_KERNELS = {"matmuls": "aten::mm", "attention": "flash_attention_for_cpu", "AdamW": "fused_adamw"}


class _TimedProber(Prober):
    seconds = 0.0

    def together(self, *arguments):
        began = time.perf_counter()
        tensors = super().together(*arguments)
        self.seconds += time.perf_counter() - began
        return tensors


def of_a_step(settings: Settings) -> Iterator[Ratio]:
    torch.set_num_threads(1)
    job, prober = Job(model="small", seq_len=256, duration="1h"), _TimedProber(lambda _: None, frozenset(Phase))
    trainer, shares = Trainer(job, load_inputs(job), Mesh(), torch.device("cpu"), prober), []
    for number in range(1, settings.rounds + 2):
        with profile(activities=[ProfilerActivity.CPU]) as profiled:
            prober.seconds, began = 0.0, time.perf_counter()
            list(train(trainer, [number], prober))
            seconds = time.perf_counter() - began
        kernels = {each.key: each.self_cpu_time_total / 1e6 for each in profiled.key_averages()}
        parts = [sum(spent for name, spent in kernels.items() if part in name) for part in _KERNELS.values()]
        shares.append([part / seconds for part in (*parts, prober.seconds)])
    for name, of_rounds in zip([*_KERNELS, "probes and their digests"], zip(*shares[1:], strict=True), strict=True):
        yield f"time in {name} ÷ a step", "profile", of_rounds
