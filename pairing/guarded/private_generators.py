"""Finds the random number generators that a step's own code refers to. No replay puts those back."""

import gc
import inspect
import pickle
import random
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch import nn

from pairing.probe.callers import is_users

_MOST_OBJECTS, _MOST_ITEMS = 50_000, 200
_GENERATORS = random.Random, np.random.Generator, np.random.RandomState, torch.Generator


class PrivateGenerators:
    def __init__(self, roots: Iterable[object]) -> None:
        public = random.random.__self__, np.random.mtrand._rand, torch.default_generator  # type: ignore[attr-defined]
        found = (each for each in _reachable_from(roots) if issubclass(type(each), _GENERATORS))
        self._states = [(each, _state_of(each)) for each in found if all(each is not other for other in public)]

    def drawn_from(self) -> str | None:
        """The kind of one that has been drawn from since."""
        kinds = (type(each) for each, state in self._states if _state_of(each) != state)
        return next((f"{each.__module__.partition('.')[0]}.{each.__name__}" for each in kinds), None)


_never_the_same = count()


def _state_of(generator: Any) -> object:
    if isinstance(generator, random.SystemRandom):
        return next(_never_the_same)
    return generator.get_state().tolist() if isinstance(generator, torch.Generator) else pickle.dumps(generator)


def _reachable_from(roots: Iterable[object]) -> Iterator[object]:
    waiting, seen = list(roots), set[int]()
    for each in waiting:
        if id(each) not in seen and len(seen) < _MOST_OBJECTS:
            seen.add(id(each))
            yield each
            waiting += _referred_to_by(each)


def _referred_to_by(value: Any) -> list[object]:
    """It enters modules, containers, and the user's own functions and objects."""
    if isinstance(value, dict | list | tuple):
        return list(islice(value.values() if isinstance(value, dict) else value, _MOST_ITEMS))
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if inspect.isfunction(value):
        return _variables_of(value) if is_users(value.__code__.co_filename) else [getattr(value, "__wrapped__", None)]
    methods = [each for each in vars(type(value)).values() if inspect.isfunction(each)]
    if isinstance(value, nn.Module) or any(is_users(each.__code__.co_filename) for each in methods):
        return [*getattr(value, "__dict__", {}).values(), getattr(type(value), "forward", None)]
    return []


def _variables_of(function: Any) -> list[object]:
    codes, names = [function.__code__], set[str]()
    for code in codes:
        names.update(code.co_names)
        codes += filter(inspect.iscode, code.co_consts)
    cells = gc.get_referents(*function.__closure__ or ())  # A cell may be empty.
    return [*cells, function.__defaults__, *map(function.__globals__.get, names)]
