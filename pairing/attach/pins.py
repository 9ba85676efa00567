"""Holds one source of nondeterminism still, in a diagnostic rerun. The runs under test are never pinned."""

import os
import random
from collections.abc import Collection
from contextlib import suppress
from itertools import count
from typing import Any

from pairing.attach.leftovers import Listing
from pairing.attach.options import Pin


def pin_before_torch(pins: Collection[str]) -> None:
    if Pin.PYTHON in pins:
        random.seed(0)
    if Pin.NUMPY in pins:
        with suppress(ImportError):
            import numpy

            numpy.random.seed(0)
    if Pin.DATA in pins:
        _sort_listings()
        _seed_private_generators()


def _sort_listings() -> None:
    listdir, scandir = os.listdir, os.scandir

    def sorted_scandir(path: Any = ".") -> Listing:
        with scandir(path) as entries:
            return Listing(sorted(entries, key=lambda entry: entry.name))

    vars(os).update(listdir=lambda path=".": sorted(listdir(path)), scandir=sorted_scandir)


def _seed_private_generators() -> None:
    """The global generators exist by now, so they stay as they were."""
    seeds, seed = count(1), random.Random.seed

    def counted_seed(self: random.Random, a: Any = None, version: int = 2) -> None:
        seed(self, next(seeds) if a is None else a, version)

    random.Random.seed = counted_seed  # type: ignore[method-assign]
    with suppress(ImportError):
        import numpy.random.bit_generator

        vars(numpy.random.bit_generator)["randbits"] = lambda _bits: next(seeds)
