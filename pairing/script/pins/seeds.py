"""Holds one source of nondeterminism still, in a rerun: a generator, or the order of listings.

The runs under test are never pinned.
"""

import json
import os
import random
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from types import ModuleType
from typing import Any

from pairing.probe.callers import line_that_asked
from pairing.script.hooks.file_access import Listing
from pairing.script.hooks.imports import AfterImport
from pairing.script.launch.instruments import LaunchOptions, Pin


def pin_before_torch(options: LaunchOptions) -> None:
    def on_numpy(module: ModuleType) -> None:
        name, words, *rest = module.get_state()
        pin_generator(
            options, Pin.NUMPY, [name, words.tolist(), *rest], lambda state: module.set_state(tuple(state)), module.seed
        )

    pin_generator(
        options, Pin.PYTHON, random.getstate()[1], lambda words: random.setstate((3, tuple(words), None)), random.seed
    )
    AfterImport("numpy.random", on_numpy).__enter__()
    if Pin.DATA in options.pins:
        _order_listings(sorted)
        _seed_private_generators()
    if options.pins.reversed_listings:
        _order_listings(
            lambda entries, **_: entries[::-1] if line_that_asked() in options.pins.reversed_listings else entries
        )


def pin_generator(
    options: LaunchOptions, pin: Pin, state: object, restore: Callable[[Any], object], seed: Callable[[int], object]
) -> None:
    """A pinned generator starts as it did in an earlier launch, so that a rerun can be compared with that launch.

    A process is known there by its command line and its rank. If it is not found, any fixed start will do.
    """
    process = f"{sys.argv} {os.environ.get('RANK')}".replace(options.scratch.folder, "")
    name = f"{pin}-{zlib.crc32(process.encode(errors='replace'))}.json"
    if pin in options.pins:
        path = Path(options.pins.starts_as.get(pin, options.scratch.folder), name)
        restore(json.loads(path.read_text())) if path.exists() else seed(0)
    else:
        with suppress(FileExistsError), Path(options.scratch.folder, name).open("x") as file:
            json.dump(state, file)


def _order_listings(order: Callable[..., list[Any]]) -> None:
    listdir, scandir = os.listdir, os.scandir

    def ordered_scandir(path: Any = ".") -> Listing:
        with scandir(path) as entries:
            return Listing(order(list(entries), key=lambda entry: entry.name))

    vars(os).update(listdir=lambda path=".": order(listdir(path)), scandir=ordered_scandir)


def _seed_private_generators() -> None:
    """The global generators exist by now, so they stay as they were."""
    seeds, seed = count(1), random.Random.seed

    def counted_seed(self: random.Random, a: Any = None, version: int = 2) -> None:
        seed(self, next(seeds) if a is None else a, version)

    random.Random.seed = counted_seed  # type: ignore[method-assign]
    with suppress(ImportError):
        import numpy.random.bit_generator

        vars(numpy.random.bit_generator)["randbits"] = lambda _bits: next(seeds)
