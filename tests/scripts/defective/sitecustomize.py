"""Gives each process that computes the defective kernel that `DEFECT` describes, as a broken device would."""

import json
import os
import random
import runpy
import sys
from pathlib import Path

SUPPORT = Path(__file__).parents[2] / "support"

runpy.run_path(str(SUPPORT / "startup/sitecustomize.py"))
if sys.orig_argv[1:3] != ["-m", "pairing"] and os.environ.get("DEFECTIVE_RANK") in (None, os.environ.get("RANK", "0")):
    kernels = runpy.run_path(str(SUPPORT / "kernels.py"))
    # So that each process, forked or not, errs at other calls.
    defect = kernels["planted"](kernels["Defect"](**json.loads(os.environ["DEFECT"])), rng=random.SystemRandom())
    defect.__enter__()
