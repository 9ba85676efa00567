"""How often `pairing diff` tells rounding from a bug, beside `torch.testing.assert_close` at its defaults."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path
from statistics import median

import torch

from scripts.benchmarks.turns import PAIRING
from tests.support.changes import BUGS, HARMLESS, Change


def _by_diff(change: Change, folder: Path, other_python: str | None) -> tuple[dict, str | None]:
    """The result, and the first place beyond rounding."""
    line = *PAIRING, "diff", "--json", *change.commands(other_python=other_python)
    result = json.loads(subprocess.run(line, cwd=folder, capture_output=True).stdout)
    first = result["first_divergence"]
    return result, first and f"{first['phase']} {first['site']}"


def _by_assert_close(change: Change, folder: Path, other_python: str | None) -> str | None:
    """Each side runs alone, from the same seed. Types may differ."""

    def tensors_of(command: str) -> dict[tuple[int, str, int], torch.Tensor]:
        if not (path := folder / f"{abs(hash(command))}.pt").exists():
            subprocess.run(f"DUMP={path} {command}", shell=True, check=True, capture_output=True)
        return torch.load(path)

    commands = change.commands(Path(__file__).with_name("dump_tensors.py"), other_python)
    with ThreadPoolExecutor(2) as pool:
        reference, suspect = pool.map(tensors_of, commands)
    for key in filter(suspect.__contains__, reference):
        try:
            torch.testing.assert_close(suspect[key], reference[key], check_dtype=False)
        except AssertionError:
            return key[1]
    return None


def _is_near(found: str | None, place: str) -> bool:
    """For `assert_close`, which sees only modules' outputs, a child of the right module counts too."""
    return bool(found) and (fnmatch(found, place) or fnmatch(found, f"{place}.*"))


def _scores(changes: list[Change], other_python: str | None) -> Iterator[tuple[Change, dict, bool, bool, float]]:
    with tempfile.TemporaryDirectory() as folder:
        for change in changes:
            began = time.monotonic()
            (result, ours), seconds = _by_diff(change, Path(folder), other_python), time.monotonic() - began
            theirs = _by_assert_close(change, Path(folder), other_python)
            print(
                f"{change}: {result['verdict']} at {ours}, {_worst(result):.3g}; assert_close: {theirs}",
                file=sys.stderr,
            )
            if change.place:
                yield change, result, fnmatch(ours or "", change.place), _is_near(theirs, change.place), seconds
            else:
                yield change, result, result["verdict"] == "within-rounding", theirs is None, seconds


def _worst(result: dict) -> float:
    return max((ratio for sites in result["ratios"].values() for ratio in sites.values()), default=0)


def print_grid(other_python: str | None) -> None:
    harmless = [each for each in HARMLESS if other_python or "other-torch" not in each.suspect]
    groups = {"harmless changes that pass": harmless, "bugs placed at the right phase and site": list(BUGS)}
    scores = {name: list(_scores(changes, other_python)) for name, changes in groups.items()}
    print("| | changes | `pairing diff` | `assert_close` | seconds for a diff: median |\n|---|---|---|---|---|")
    for name, rows in scores.items():
        _, _, ours, theirs, seconds = zip(*rows, strict=True)
        print(f"| {name} | {len(rows)} | {sum(ours)} | {sum(theirs)} | {median(seconds):.0f} |")
    for change, result, is_right, *_ in (row for rows in scores.values() for row in rows):
        if not is_right:
            print(f"\nMissed: {change}. {result['reason']}")
