import random
import signal
import sys
from contextlib import ExitStack
from tempfile import TemporaryDirectory
from types import ModuleType

import numpy
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from pairing.script.hooks.signals import Signals
from pairing.script.hooks.torch_hooks import hooked
from pairing.script.launch.instruments import LaunchOptions, Scratch
from pairing.script.probes.generators import generator_states
from pairing.script.probes.sink import Sink
from pairing.script.probes.software import loaded_software
from pairing.script.probes.source import Source

GENERATORS = {
    "torch's generator": (torch.manual_seed, lambda: torch.rand(())),
    "Python's generator": (random.seed, lambda: random.getrandbits(32)),
    "NumPy's generator": (numpy.random.seed, lambda: numpy.random.randint(8)),
}


@given(st.sampled_from(sorted(GENERATORS)), st.integers(0, 2**32 - 1), st.sampled_from([1, 2, 623, 624, 1248]))
def test_a_generator_counts_once_it_has_been_drawn_from_and_each_draw_shows(name, number, num_draws):
    seed, draw = GENERATORS[name]

    def state_after(count):
        seed(number)
        for _ in range(count):
            draw()
        return generator_states()[name]

    assert state_after(0) == "" != state_after(num_draws) == state_after(num_draws) != state_after(num_draws + 1)


class KeySink(Sink):
    def add(self, key, *rest):
        vars(self).setdefault("keys", []).append(key)
        return super().add(key, *rest)


def provenance_at(phase, site, change=lambda model, optimizer: {}, between=nn.Identity):
    """Of one probe in the second step. `change` comes before that step, and gives the model's keyword arguments."""

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.between, self.dropout = nn.Linear(4, 4), between(), nn.Dropout(0.5)
            self.cached = torch.ones(4)

        def forward(self, x, temperature=1.0):
            return self.dropout(self.between(self.first(x)) * self.cached / temperature)

    torch.manual_seed(0)
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    with TemporaryDirectory() as folder, hooked(lambda: source):
        source = Source(LaunchOptions(Scratch(folder), joins_a_pair=True, follows_lineage=True), None, KeySink)
        for step in (1, 2):
            model(torch.ones(4), **(change(model, optimizer) or {} if step == 2 else {})).sum().backward()
            optimizer.step()
        source.close()
    places = [(key.phase, key.site) for key in source.emitter.sink.keys if key.step == 2]
    return source.provenance.at(2, places.index((phase, site)))


def run(*_):
    """Lets a lambda hold a statement's effect and return nothing."""


@pytest.mark.parametrize(
    ("change", "phase", "site", "kind"),
    [
        (lambda model, _: run(torch.rand(1)), "forward", "dropout", "torch's generator"),
        (lambda model, _: run(model.first.bias.data.add_(1)), "forward", "first", "weights"),
        (lambda model, _: run(model.cached.add_(1)), "forward", "first", "buffers"),
        (lambda model, _: setattr(model.dropout, "p", 0.25), "forward", "dropout", "module settings"),
        (lambda *_: {"temperature": 2.0}, "forward", "first", "module inputs"),
        (lambda *_: torch.use_deterministic_algorithms(True), "forward", "first", "torch's settings"),
        (lambda _, optimizer: optimizer.param_groups[0].update(lr=0.2), "update", "first.bias", "optimizer settings"),
        (lambda _, optimizer: optimizer.state.clear(), "update", "first.bias", "optimizer state"),
    ],
)
def test_each_kind_of_cause_shows_alone_and_equal_runs_show_none(change, phase, site, kind):
    plain, again = provenance_at(phase, site), provenance_at(phase, site)
    with ExitStack() as stack:
        stack.callback(torch.use_deterministic_algorithms, False)
        other = provenance_at(phase, site, change)
    assert plain == again and not plain.has_unseen_operands
    ours, theirs = (each.generators | each.operands for each in (plain, other))
    assert [name for name in ours if ours[name] != theirs[name]] == [kind]


def test_a_collective_is_noted_for_the_modules_that_it_ran_in():
    class AllReduce(nn.Module):
        def forward(self, x):
            dist.all_reduce(torch.ones(1))
            return x + 0

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        sites = ("first", "between", "dropout", "Model")
        found = [provenance_at("forward", site, between=AllReduce).follows_collective for site in sites]
    finally:
        dist.destroy_process_group()
    assert found == [False, True, False, True] and provenance_at("forward", "loss").has_unseen_operands


def test_a_scripts_own_module_is_known_by_its_source_and_a_package_by_its_version(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "helper.part", module := ModuleType("helper.part"))
    module.__file__ = str(tmp_path / "part.py")
    found = []
    for source in ("fresh", "stale"):
        (tmp_path / "part.py").write_text(source)
        found.append(loaded_software())
    assert {name for name, _ in found[0].items() ^ found[1].items()} == {"module helper"}
    assert found[0]["numpy"] == numpy.__version__ and not {"json", "module json", "module numpy"} & found[0].keys()


@pytest.mark.parametrize(
    ("number", "steps_later", "has_planned_end", "stopped"),
    [
        (signal.SIGTERM, 100, False, True),
        (signal.SIGUSR1, 1, False, True),
        (signal.SIGUSR1, 100, True, True),
        (signal.SIGUSR1, 100, False, False),
        (signal.SIGWINCH, 0, True, False),
    ],
)
def test_which_signals_count_as_having_stopped_a_script(monkeypatch, number, steps_later, has_planned_end, stopped):
    with ExitStack() as stack:
        for each in (number, signal.SIGINT):
            stack.callback(signal.signal, each, signal.getsignal(each))
        for name in ("signal", "getsignal"):
            monkeypatch.setattr(signal, name, getattr(signal, name))
        signals, handled = Signals(), []
        signals.listen()
        signal.signal(number, handler := lambda *arguments: handled.append(arguments[0]))
        signal.raise_signal(number)
        assert handled == [number] and signal.getsignal(number) is handler
    signals.follow(lambda: steps_later)
    assert signals.that_stopped_it(has_planned_end=has_planned_end) == number.name * stopped
