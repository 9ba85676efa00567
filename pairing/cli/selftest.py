"""`pairing selftest`"""

import json
from dataclasses import asdict
from typing import Literal

from pairing.cli.flags import OUTPUT, OutputFlags
from pairing.job.inventory import capacity
from pairing.job.options import Job


def selftest(
    *,
    device: Literal["auto", "cpu", "cuda", "xla"] = "auto",
    tp: int | None = None,
    dp: int = 1,
    output: OutputFlags = OUTPUT,
) -> int:
    """Plant faults on this machine, and show that each is found, placed and blamed correctly.

    Its runs are kept only with --out.

    Parameters
    ----------
    device
        Where the ranks run.
    tp
        Tensor-parallel ranks on each side. By default 2, or 1 on a host with one GPU.
    dp
        Data-parallel ranks on each side.
    """
    from pairing.cli import terminal
    from pairing.job.options import updated
    from pairing.results.ci import Case, write_junit
    from pairing.studies.selftest import run_selftest

    terminal.configure_logs(quiet=True)
    num_devices, device_bytes = capacity(device)
    tp = (1 if device_bytes and num_devices == 1 else 2) if tp is None else tp
    trials = []
    for trial in run_selftest(updated(Job(), device=device, tp=tp, dp=dp), output.out):
        trials.append(trial)
        if not output.as_json:
            outcome = "ok" if trial.passed else f"FAILED, expected {trial.expected}"
            print(f"{trial.name}: {trial.found} ... {outcome}", flush=True)
    passed = all(trial.passed for trial in trials)
    if output.junit:
        write_junit(
            output.junit, [Case(each.name, "system-out" if each.passed else "failure", each.found) for each in trials]
        )
    if output.as_json:
        print(json.dumps({"passed": passed, "injected": True, "trials": [asdict(each) for each in trials]}, indent=2))
    else:
        print("\nPairing works on this machine." if passed else "\nDo not trust Pairing's verdicts on this machine.")
        print("These faults were injected, and say nothing about its hardware.")
    return 0 if passed else 1
