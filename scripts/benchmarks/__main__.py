"""Runs the chosen benchmarks, and prints their ratios as a Markdown table."""

import argparse
from collections import defaultdict
from statistics import median

import torch

from pairing.job.inventory import cpu
from scripts.benchmarks import digests, page, pair, scale, script

BENCHMARKS = {
    "pair": pair.overhead,
    "faults": pair.with_faults,
    "guards": pair.guards,
    "start": pair.start_up,
    "digests": digests.throughput,
    "script": script.watching,
    "page": page.scale,
    "ranks": scale.many_ranks,
    "link": scale.long_link,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(BENCHMARKS)}; by default all")
    parser.add_argument("--rounds", type=int, default=3, help="how often each ratio is measured")
    parser.add_argument(
        "--device", choices=("cpu", "cuda", "xla"), default="cpu", help="for the built-in job and digests"
    )
    options = parser.parse_args()
    if unknown := set(options.parts) - BENCHMARKS.keys():
        parser.error(f"no part named {unknown.pop()}")

    print(f"{cpu().id}, torch {torch.__version__}, --device {options.device}")
    print(f"Median (lowest to highest) of {options.rounds} rounds\n")
    print("| ratio | measured | target |\n|---|---|---|")
    for part in options.parts or BENCHMARKS:
        samples = defaultdict(list)
        for _ in range(options.rounds):
            for name, target, ratio in BENCHMARKS[part](options.device):
                samples[name, target].append(ratio)
        for (name, target), ratios in samples.items():
            low, middle, high = (
                f"{x:,.0f}" if x >= 100 else f"{x:.2f}" for x in (min(ratios), median(ratios), max(ratios))
            )
            print(f"| {name} | {middle} ({low} to {high}) | {target} |", flush=True)


main()
