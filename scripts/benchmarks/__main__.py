"""Runs the chosen benchmarks, and prints their ratios as a Markdown table."""

import argparse
from functools import partial
from pathlib import Path
from statistics import median

import torch

from pairing.hardware.inventory import cpu
from scripts.benchmarks import (
    checks,
    convictions,
    diffs,
    digests,
    history,
    page,
    pair,
    probes,
    ranks,
    shares,
    sweep,
    unpaired,
    watch,
)
from scripts.benchmarks.runs import Settings

BENCHMARKS = {
    "pair": pair.healthy,
    "attribution": pair.idle_attribution,
    "cores": pair.equal_cores,
    "faults": pair.with_faults,
    "param-sync": pair.wrong_forward,
    "fetch": pair.fetch,
    "link": pair.long_link,
    "profile": shares.of_a_step,
    "probes": probes.host_time,
    "digests": digests.throughput,
    "script": unpaired.script,
    "paired-script": pair.script,
    "launches": checks.launches,
    "check-memory": checks.memory,
    "guards": unpaired.guards,
    "guarded": unpaired.own_loop,
    "watch": watch.eager,
    "watch-compiled": watch.compiled,
    "watch-ddp": watch.under_ddp,
    "start": pair.start_up,
    "page": page.scale,
    "ranks": ranks.many_ranks,
    "sweep": sweep.healthy_node,
    "nodes": sweep.many_nodes,
    "history": history.many_folders,
}
WATCH_STUDIES = {
    "two-nodes": partial(watch.print_grid, is_alone=False),
    "lone-host": partial(watch.print_grid, is_alone=True, every=3),
    "first-hits": partial(watch.plot_first_hits, Path("docs/first-hits.png")),
    "healthy": watch.print_healthy,
}
USUAL_PARTS = {
    "cpu": list(BENCHMARKS),
    "cuda": ["pair", "faults", "param-sync", "digests", "script", "guards", "guarded", "watch"],
    "xla": ["pair"],
}


def _figure(ratio: float) -> str:
    return f"{ratio:,.0f}" if ratio >= 100 or isinstance(ratio, int) else f"{ratio:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"any of {', '.join(BENCHMARKS)}; by default all that suit the device"
    )
    parser.add_argument("--rounds", type=int, default=5, help="how often each ratio of times is measured")
    parser.add_argument("--device", choices=USUAL_PARTS, default="cpu")
    parser.add_argument("--convictions", action="store_true", help="in place of ratios: how many faults are convicted")
    parser.add_argument("--watch", choices=WATCH_STUDIES, help="in place of ratios: what a watch finds")
    parser.add_argument(
        "--diff", action="store_true", help="in place of ratios: how well a diff tells bugs from rounding"
    )
    parser.add_argument("--other-python", help="for --diff: a Python with Pairing, transformers and another torch")
    options = parser.parse_args()
    if unknown := set(options.parts) - BENCHMARKS.keys():
        parser.error(f"no part named {unknown.pop()}")
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")

    print(f"{cpu().id}, torch {torch.__version__}, --device {options.device}")
    if options.diff:
        diffs.print_grid(options.other_python)
        return
    if options.convictions or options.watch:
        WATCH_STUDIES.get(options.watch, convictions.print_tables)()
        return
    print(f"Median (lowest to highest) of {options.rounds} rounds\n")
    print("| ratio | measured | target |\n|---|---|---|")
    for part in options.parts or USUAL_PARTS[options.device]:
        for name, target, ratios in BENCHMARKS[part](Settings(options.device, options.rounds)):
            spread = f" ({_figure(min(ratios))} to {_figure(max(ratios))})" if len(ratios) > 1 else ""
            print(f"| {name} | {_figure(median(ratios))}{spread} | {target} |", flush=True)


main()
