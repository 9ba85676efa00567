"""Has a CPU's ranks digest and settle as an accelerator's do, and notes each of their waits in the folder `WAITS`."""

import os
import sys

from pairing.config.options import Job

Job.resolves_late = lambda job, device_kind: True

if "pairing.worker.launcher" in sys.orig_argv:
    from pairing.probe import digest, prober

    def to_host(*tensors):
        with open(f"{os.environ['WAITS']}/{os.getpid()}", "a") as waits:
            waits.write("." if tensors else "")
        return list(tensors)

    digest.to_host = to_host
    prober.digests_on = lambda device: digest.Lanes()
    digest.digests_on = lambda device: digest.Lanes()

    from pairing.workload.trainer import Trainer

    def compute_or_fail(trainer, step, tap, compute=Trainer.compute):
        if str(step) == os.environ.get("FAIL_AT_STEP"):
            raise MemoryError
        return compute(trainer, step, tap)

    Trainer.compute = compute_or_fail
