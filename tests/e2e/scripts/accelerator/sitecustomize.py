"""Has a CPU's ranks digest and settle as an accelerator's do, and notes each of their waits in the folder `WAITS`."""

import os
import sys

if "pairing.worker.launcher" in sys.orig_argv:
    from pairing.probe import digest, probe
    from pairing.worker import driver

    def to_host(*tensors):
        with open(f"{os.environ['WAITS']}/{os.getpid()}", "a") as waits:
            waits.write("." if tensors else "")
        return list(tensors)

    digest.to_host = to_host
    probe.digests_on = lambda device: digest.Lanes()
    digest.digests_on = lambda device: digest.Lanes()
    driver._settles_late = lambda trainer: True
