"""Plants the published fault profiles, and prints what was injected beside what Pairing found.

Arguments are job options, such as `--model small --data FILE --steps 200`. With `--pipeline` alone, it shows how
far a fault spreads in a pipeline instead.
"""

import json
import subprocess
import sys
import time
from itertools import product
from pathlib import Path
from typing import Any

from pairing.store.events import Step
from pairing.store.folder import RunFolder

PLACES = (("forward", "attention"), ("forward", "mlp"), ("backward", "attention"), ("backward", "mlp"))
# Mismatch frequencies of three faulty nodes, from second-hand notes on Ma et al. (arXiv 2502.12340).
PROFILES = {
    "node-1": (1.55e-5, 5.06e-7, 1.56e-4, 2.81e-6),
    "node-10": (4.78e-3, 1.03e-3, 1.92e-3, 7.98e-5),
    "node-11": (2.89e-2, 2.25e-3, 6.71e-3, 1.08e-4),
}
# The profiles name no kinds or bits. This choice is ours: the top bit of a float32's mantissa.
FLIP = "kind=bitflip,bit=22"
ONE_FLIP = [f"site=layers.1.mlp,phase=forward,step=1,rank=0,{FLIP}"]
EXAMPLE = Path(__file__).parents[1] / "examples" / "three_d.py"
STAGE_FAULTS = {"first-stage": "site=1.act,rank=1", "last-stage": "site=0.act,phase=backward,rank=6"}
OUT = f"runs/experiments-{time.strftime('%Y%m%d-%H%M%S')}"


def faults(profile: str) -> list[str]:
    rates = zip(PLACES, PROFILES[profile], strict=True)
    return [f"site=layers.*.{kind},phase={phase},rate={rate},{FLIP}" for (phase, kind), rate in rates]


def run(name: str, mode: str, specs: list[str]) -> dict[str, Any]:
    options = sys.argv[1:] + ([] if "--steps" in sys.argv else ["--steps", "40"])
    injections = [word for spec in specs for word in ("--inject", spec)]
    line = [
        sys.executable,
        "-m",
        "pairing",
        "run",
        "--json",
        "--mode",
        mode,
        "--attribution-budget",
        "1s",
        "--out",
        f"{OUT}/{mode}-{name}",
    ]
    done = subprocess.run([*line, *injections, *options], capture_output=True, text=True)
    if done.returncode not in ((10, 11) if specs else (0,)):
        sys.exit(f"{mode}-{name} exited {done.returncode}:\n{done.stdout or done.stderr}")
    return json.loads(done.stdout)


def table(title: str, *header: str) -> None:
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}")


def row(*cells: object) -> None:
    print("|", " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def stages() -> None:
    """Ranks 0 to 3 are the first stage of the example, and 4 to 7 the second."""
    table("Pipeline", "injected", "mode", "found: first difference", "found: wrong tensors in stage 0", "in stage 1")
    example = ["--nproc-per-node", "8", "--master-port", "{port}", str(EXAMPLE), "--tp", "2", "--dp", "2"]
    for (name, spec), mode in product(STAGE_FAULTS.items(), ("lockstep", "param-sync")):
        out = Path(f"{OUT}/{mode}-{name}")
        flags = ["--json", "--mode", mode, "--max-replays", "0", "--out", str(out), "--inject", f"{spec},step=2,{FLIP}"]
        line = [
            sys.executable,
            "-m",
            "pairing",
            "run",
            *flags,
            "--",
            sys.executable,
            "-m",
            "torch.distributed.run",
            *example,
        ]
        first = json.loads(subprocess.run(line, capture_output=True, text=True).stdout)["first_divergence"]
        tallies = [tally for event in RunFolder(out).events() if isinstance(event, Step) for tally in event.mismatched]
        wrong = (sum(tally.tensors for tally in tallies if tally.rank // 4 == stage) for stage in (0, 1))
        row(spec, mode, f"rank {first['rank']}, {first['phase']} {first['site']}", *wrong)


def main() -> None:
    if sys.argv[1:] == ["--pipeline"]:
        stages()
        return
    table("Control", "injected", "found: verdict", "found: tensors compared")
    control = run("control", "lockstep", [])
    row("nothing", control["verdict"], control["compared"]["tensors"])

    table("Sites", "injected: profile", "site", "injected: rate", "found: frequency", "found: severity")
    for profile, rates in PROFILES.items():
        sites = {(site["phase"], site["kind"]): site for site in run(profile, "lockstep", faults(profile))["sites"]}
        for place, rate in zip(PLACES, rates, strict=True):
            row(profile, " ".join(place), rate, sites[place]["frequency"], sites[place]["severity"] or "–")

    table("Gradient noise", "injected: profile", "found: verdict", "found: WCNTS")
    for profile in PROFILES:
        result = run(profile, "param-sync", faults(profile))
        row(profile, result["verdict"], result["wcnts"])

    table("Drift", "injected", "found: distance", "found: reference's loss", "found: suspect's loss", "found: spikes")
    for name, specs in {"one-flip": ONE_FLIP, **{profile: faults(profile) for profile in PROFILES}}.items():
        result = run(name, "drift", specs)
        losses = [side["losses"][-1] for side in result["workers"].values()]
        spikes = len(result["workers"]["suspect"]["loss_spikes"])
        row(name, result["drift"], *("NaN" if loss is None else f"{loss:.4f}" for loss in losses), spikes)
    print(f"\nThe run folders are under {OUT}.")


main()
