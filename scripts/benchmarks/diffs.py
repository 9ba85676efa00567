"""How often `pairing diff` tells rounding from a bug, beside `torch.testing.assert_close` at its defaults.

A change that needs no process of its own runs in this one, with a thread for each side, which saves their imports.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path

import torch

from pairing.cli.terminal import configure_logs
from scripts.benchmarks import unpaired_tensors
from scripts.benchmarks.turns import PAIRING
from tests.support.changes import BUGS, HARMLESS, Change


def _by_diff(change: Change, folder: Path, other_python: str | None) -> dict:
    if not change.takes_processes:
        return change.diff_in_memory(folder).result
    line = *PAIRING, "diff", "--json", *change.commands(other_python=other_python)
    return json.loads(subprocess.run(line, cwd=folder, capture_output=True).stdout)


def _by_assert_close(change: Change, folder: Path, other_python: str | None) -> str | None:
    """The first place that fails. Each side runs alone, from the same seed, and types may differ."""

    def in_a_process(command: str, path: Path) -> unpaired_tensors.Tensors:
        subprocess.run(f"DUMP={path} {command}", shell=True, check=True, capture_output=True)
        return torch.load(path)

    if change.takes_processes:
        commands = change.commands(Path(unpaired_tensors.__file__), other_python)
        with ThreadPoolExecutor(2) as pool:
            reference, suspect = pool.map(in_a_process, commands, (folder / "reference", folder / "suspect"))
    else:
        reference, suspect = (unpaired_tensors.of(change.model, *each) for each in change.sides)
    for key in filter(suspect.__contains__, reference):
        try:
            torch.testing.assert_close(suspect[key], reference[key], check_dtype=False)
        except AssertionError:
            return key[1]
    return None


def _scores(changes: list[Change], other_python: str | None) -> Iterator[tuple[bool, bool, str]]:
    """`assert_close` sees only modules' outputs, so for it a child of the right module counts too."""
    for change in changes:
        with tempfile.TemporaryDirectory() as folder:
            result, theirs = (by(change, Path(folder), other_python) for by in (_by_diff, _by_assert_close))
        ours = f"{first['phase']} {first['site']}" if (first := result["first_divergence"]) else ""
        worst = max((ratio for sites in result["ratios"].values() for ratio in sites.values()), default=0)
        print(f"{change}: {result['verdict']} {ours}, {worst:.3g}; assert_close: {theirs}", file=sys.stderr, flush=True)
        if change.place:
            is_near = any(fnmatch(theirs or "", change.place + rest) for rest in ("", ".*"))
            yield fnmatch(ours, change.place), is_near, f"{change}. {result['reason']}"
        else:
            yield result["verdict"] == "within-rounding", theirs is None, f"{change}. {result['reason']}"


def print_grid(other_python: str | None) -> None:
    configure_logs(quiet=True)
    torch.set_num_threads(1)
    harmless = [each for each in HARMLESS if other_python or "other-torch" not in each.suspect]
    groups = {"harmless changes that pass": harmless, "bugs placed at the right phase and site": list(BUGS)}
    scores = {name: list(_scores(changes, other_python)) for name, changes in groups.items()}
    print("| | changes | `pairing diff` | `assert_close` |\n|---|---|---|---|")
    for name, rows in scores.items():
        ours, theirs, _ = zip(*rows, strict=True)
        print(f"| {name} | {len(rows)} | {sum(ours)} | {sum(theirs)} |")
    for is_right, _, words in (row for rows in scores.values() for row in rows):
        if not is_right:
            print(f"\nMissed: {words}")
