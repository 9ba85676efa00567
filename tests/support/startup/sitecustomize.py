"""For every process that a test starts. Collecting garbage takes nearly half the time of a short torch script."""

import atexit
import gc
import os
import sys

gc.set_threshold(500_000)


@atexit.register
def _skip_the_last_collection():
    gc.freeze()
    if "triton" in sys.modules:  # It would list what was not collected, after the script's own output.
        sys.stderr.flush()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
