"""The host's time for each probe, on tensors so small that nothing else counts. It decides the cost on a GPU."""

import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import nn

from pairing.compare.streams import read_streams
from pairing.config.comparison import Comparison, Mode
from pairing.pair.protocol import pairing_pb2 as pb
from pairing.pair.worker.exchange import Exchange
from pairing.pair.worker.policies import Reference, Suspect, policy_for
from pairing.probe.digest import Digests
from pairing.probe.keys import Phase, ProbeKey
from pairing.script.hooks.attach import attach_to_call
from pairing.script.launch.instruments import LaunchOptions, Probing, Scratch
from scripts.benchmarks.runs import Ratio, Settings

_LAYERS, _TRIES = 32, 30
_WEIGHTS_IN_A_LAYER, _SITES_IN_A_LAYER = 9, 3


def _least_seconds(work: Callable[[], object]) -> float:
    """Of this thread's time. Noise only ever adds to it."""
    spent = []
    for _ in range(_TRIES):
        began = time.thread_time()
        work()
        spent.append(time.thread_time() - began)
    return min(spent)


def _seconds_for_an_add() -> float:
    tensors = [torch.ones(4)] * 2000
    return _least_seconds(lambda: list(map(torch.add, tensors, tensors))) / len(tensors)


def _script_step() -> Callable[[], None]:
    layers = (each for _ in range(4 * _LAYERS) for each in (nn.Linear(4, 4, bias=False), nn.Tanh()))
    model, inputs = nn.Sequential(*layers), torch.ones(2, 4)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step() -> None:
        model(inputs).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _in_a_script(probing: Probing) -> float:
    """With the hooks and the stream."""
    plain, checked = _least_seconds(_script_step()), []
    with tempfile.TemporaryDirectory() as folder:
        attach_to_call(
            lambda: checked.append(_least_seconds(_script_step())),
            LaunchOptions(scratch=Scratch(folder), probing=probing),
        )
        (stream,) = read_streams(Path(folder)).values()
        return (checked[0] - plain) / sum(probe.key.step == 2 for probe in stream)


def _in_a_pair(mode: Mode) -> float:
    """The built-in job's probes on the slower side. The wire is a function call, and nothing waits."""

    def wire(to: int, message: pb.PeerMessage) -> None:
        exchanges[to].deliver(pb.PeerMessage.FromString(message.SerializeToString()))

    exchanges = [Exchange(partial(wire, 1 - side), 1 << 30, 0, print) for side in range(2)]
    policy, kept, tensor = policy_for(Comparison(mode=mode)), [], torch.ones(4)
    reference = Reference(policy, kept.extend, Digests(), exchanges[0].publisher)
    suspect = Suspect(policy, kept.extend, Digests(), exchanges[1].subscriber, print)

    def keys(phase: Phase, per_layer: int, parts: int = 1) -> list[ProbeKey]:
        sites = (f"layers.{layer}.mlp.{each}" for layer in range(_LAYERS) for each in range(per_layer))
        return [ProbeKey(1, 0, phase, site, part, 0) for site in sites for part in range(parts)]

    singly = keys(Phase.FORWARD, _SITES_IN_A_LAYER) + keys(Phase.BACKWARD, _SITES_IN_A_LAYER)
    rows = [keys(Phase.GRADIENT, _WEIGHTS_IN_A_LAYER), keys(Phase.REDUCED, _WEIGHTS_IN_A_LAYER)]
    rows = [dict.fromkeys(each, tensor) for each in (*rows, keys(Phase.UPDATE, _WEIGHTS_IN_A_LAYER, parts=3))]

    def step(side: Reference | Suspect) -> float:
        began = time.thread_time()
        for key in singly:
            side(key, tensor)
        for row in rows:
            side.together(row)
        side.resolve(1)
        side.end_stage(pb.Report(step=1))
        kept.clear()
        return time.thread_time() - began

    sides = zip(*([step(reference), step(suspect)] for _ in range(_TRIES)), strict=True)
    return max(map(min, sides)) / (len(singly) + sum(map(len, rows)))


def host_time(settings: Settings) -> Iterator[Ratio]:
    torch.set_num_threads(1)
    paths = {
        f"the built-in job in a {mode} pair": partial(_in_a_pair, mode) for mode in (Mode.LOCKSTEP, Mode.PARAM_SYNC)
    }
    paths["a script under `check`"] = partial(_in_a_script, Probing(reuses_digests=True))
    paths["a script under `record`"] = partial(_in_a_script, Probing())
    for name, measure in paths.items():
        rounds = [(measure(), _seconds_for_an_add()) for _ in range(settings.rounds)]
        yield f"host time for a probe ÷ a tiny `torch.add`: {name}", "report", [each / add for each, add in rounds]
    yield "that `torch.add`, in microseconds", "report", [add * 1e6 for _, add in rounds]
