"""Breaks one worker's ranks in the way that `BROKEN` names, once, in step 2. Pairing is told nothing of it."""

import os
import signal
import sys

if "pairing.worker.launcher" in sys.orig_argv:
    import torch
    import torch.distributed as dist

    from pairing.probe.prober import Prober
    from pairing.worker.exchange import Publisher
    from pairing.workload.mesh import Group
    from pairing.workload.trainer import Trainer

    BROKEN, WEIGHT = os.environ["BROKEN"], "layers.0.mlp.up.weight"
    attempts = []

    def flip(tensor, position=5):
        bits = tensor.detach().view(-1).view(torch.int16 if tensor.element_size() == 2 else torch.int32)
        bits[position] ^= 1 << 8 * tensor.element_size() - 1

    def on_last_rank():
        return dist.get_rank() == dist.get_world_size() - 1

    def compute(trainer, step, tap, compute=Trainer.compute):
        attempts.append(step)
        if BROKEN == "weight" and attempts == [1, 2] and on_last_rank():
            flip(trainer.model.weights[WEIGHT])
        if BROKEN == "first weight" and attempts == [1]:
            flip(trainer.model.weights[WEIGHT])
        if BROKEN == "crash in replay" and attempts == [1, 2, 2]:
            os.kill(os.getpid(), signal.SIGSEGV)
        return compute(trainer, step, tap)

    def all_gather(group, shard, all_gather=Group.all_gather):
        gathered = all_gather(group, shard)
        if BROKEN == "all-gather" and attempts == [1] and on_last_rank() and gathered.numel() > 100_000:
            flip(gathered, 40_000)
        return gathered

    def reduce_scatter(group, partial, reduce_scatter=Group.reduce_scatter):
        if BROKEN == "bucket" and attempts == [1, 2] and not on_last_rank() and partial.numel() > 100_000:
            flip(partial, -5)  # In the last rank's share.
        return reduce_scatter(group, partial)

    def read(prober, read=Prober.read):
        def is_wrong(key):
            return attempts == [1, 2] and f"{key.phase} {key.site} {key.occurrence} digest" == BROKEN

        return [probe._replace(digest=probe.digest ^ is_wrong(probe.key)) for probe in read(prober)]

    def on_fetch(publisher, fetch, on_fetch=Publisher.on_fetch):
        if BROKEN == "crash in fetch":
            os.kill(os.getpid(), signal.SIGSEGV)
        on_fetch(publisher, fetch)

    Trainer.compute, Group.all_gather, Group.reduce_scatter = compute, all_gather, reduce_scatter
    Prober.read, Publisher.on_fetch = read, on_fetch
