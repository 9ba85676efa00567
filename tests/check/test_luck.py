"""Diagnoses of mismatches that come only now and then. Each launch is a call in this process."""

import random
from collections import Counter
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from pairing.check.check_options import CheckOptions
from pairing.check.comparing import check_determinism
from pairing.script.hooks.attach import attach_to_call
from pairing.script.launch.instruments import Pin
from pairing.script.launch.runner import CommandRunner, Outcome
from pairing.script.pins.seeds import pin_generator

IN_A_KERNEL = ("chip", Pin.OPERATOR)
SOURCES = (*IN_A_KERNEL, "outside state", Pin.HASH, Pin.PYTHON)
"""No pin removes the first and the third."""


class WrongTanh(TorchDispatchMode):
    def __init__(self, error):
        super().__init__()
        self._error = error

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        return result + self._error if operator is torch.ops.aten.tanh.default else result


@dataclass
class Flaky:
    source: str
    rate: float
    has_one_wrong_value: bool
    has_decoy: bool
    """It draws from Python's generator without a seed, for something that no tensor depends on."""
    chance: random.Random
    pins = tuple(pin for pin in Pin if pin is not Pin.ENVIRONMENT)

    def launched_in(self, scratch, _logs):
        self.runner, self.launches = CommandRunner((), scratch), []
        return self

    def run(self, _number, attach, _deadline=None):
        self.launches.append(attach := self.runner.prepare(attach))
        random.seed(self.chance.random())  # As in a new process.
        pin_generator(
            attach, Pin.PYTHON, random.getstate(), lambda s: random.setstate((3, tuple(s[1]), None)), random.seed
        )
        error = self._error(self.chance) if self.source not in (Pin.PYTHON, *attach.pins.names) else 0.0
        with WrongTanh(error if self.source in IN_A_KERNEL else 0.0):
            attach_to_call(partial(self._train, 0.0 if self.source in IN_A_KERNEL else error), attach)
        return Outcome.of(attach)

    def _error(self, generator):
        size = 1.0 if self.has_one_wrong_value else generator.uniform(1, 2)
        return size if generator.random() < self.rate else 0.0

    def _train(self, offset):
        torch.default_generator.manual_seed(0)
        if self.source == Pin.PYTHON:
            offset = self._error(random)
        elif self.has_decoy:
            random.random()
        else:
            random.seed(0)
        nn.Tanh()(torch.rand(2) + offset)


def diagnosed(script, folder):
    options = CheckOptions(runs=200)
    return check_determinism(script.launched_in, options, folder).state.findings.diagnoses


@pytest.fixture(autouse=True)
def own_process(monkeypatch):
    """Listing this process's many modules would be most of a launch's time, and no tester would have its fault."""
    monkeypatch.setattr("pairing.check.alone.stored_block.StoredBlock.read", lambda *_: None)
    monkeypatch.setattr("pairing.script.probes.sink.loaded_software", dict)
    state = random.getstate()
    with torch.random.fork_rng(devices=[]):
        yield
    random.setstate(state)


@pytest.mark.extended
def test_at_most_one_of_200_diagnoses_confirms_a_wrong_cause(tmp_path):
    outcomes = Counter()
    for seed in range(200):
        chance = random.Random(seed)
        source, rate = SOURCES[seed % len(SOURCES)], chance.uniform(0.1, 0.9)
        script = Flaky(source, rate, chance.random() < 0.5, chance.random() < 0.5, chance)
        found = diagnosed(script, tmp_path / str(seed))
        assert found
        confirmed = {each.cause.kind for each in found if each.cause.confirmed}
        outcome = "wrong" if confirmed - {source} else "right" if confirmed else "none"
        outcomes.update([outcome, f"{source}: {outcome}"])
    print(*sorted(outcomes.items()), sep="\n")
    assert outcomes["wrong"] <= 1
    assert all(outcomes[f"{source}: right"] >= 10 for source in (Pin.OPERATOR, Pin.HASH, Pin.PYTHON))


@pytest.mark.parametrize("source", ["chip", "outside state"])
def test_no_launch_is_spent_on_a_generator_that_was_seeded_alike(tmp_path, source):
    script = Flaky(source, 0.9, has_one_wrong_value=False, has_decoy=False, chance=random.Random(0))
    (found,) = diagnosed(script, tmp_path / "run")
    tried = {pin for launch in script.launches for pin in launch.pins.names}
    assert tried and not tried & {Pin.TORCH, Pin.PYTHON, Pin.NUMPY, Pin.CLOCK} and not found.cause.confirmed
    if source == "chip":
        assert (
            tried == {Pin.OPERATOR} and "aten.tanh.default gave another result for equal inputs" in found.cause.detail
        )


def test_a_cause_is_withdrawn_when_its_mismatch_comes_back(tmp_path):
    class Relapsing(Flaky):
        """The pin hides the mismatch for a while, and a later probe keeps the search going."""

        def _train(self, offset):
            num_pinned = sum(Pin.HASH in launch.pins.names for launch in self.launches)
            super()._train(
                len(self.launches) if Pin.HASH in self.launches[-1].pins.names and num_pinned > 10 else offset
            )
            nn.ReLU()(torch.tensor(len(self.launches)))

    script = Relapsing(Pin.HASH, 1, has_one_wrong_value=False, has_decoy=False, chance=random.Random(0))
    found = diagnosed(script, tmp_path / "run")
    assert not any(each.cause.confirmed for each in found) and "came back with hash-order" in found[0].cause.detail
