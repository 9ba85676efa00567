"""One rank with no partner: the built-in job against `transformers`, and what watching and guards cost."""

import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from scripts.benchmarks.runs import Ratio, Settings
from scripts.benchmarks.turns import PAIRING, in_turns

_LOOP = str(Path(__file__).with_name("llama_loop.py"))
_TRAIN_SDC = [word for name in ("qk-recompute", "residual-gain", "gradient-scaling") for word in ("--guard", name)]


def script(settings: Settings) -> Iterator[Ratio]:
    def loop(how: str) -> tuple[str, ...]:
        return sys.executable, _LOOP, how, settings.device, "{out}"

    contenders = {
        "plain": settings.contender(loop("plain")),
        "check": settings.contender((*PAIRING, "check", "--steps", "1000000", "--", *loop("plain"))),
        "record": settings.contender((*PAIRING, "record", "--trace", "trace", "--", *loop("plain"))),
        "debugged": settings.contender(loop("debug-mode")),
        "ours": settings.contender(settings.small("train")),
    }
    with in_turns(contenders, settings.rounds, launches_twice=settings.is_on_the_cpu) as seconds:
        yield "our tokens a second ÷ `transformers` with fused AdamW", "≥ 1.0", seconds["plain"] / seconds["ours"]
        for command in ("check", "record"):
            name = f"a step of that `transformers` script under `{command}` ÷ a plain one"
            yield name, "≤ 1.05", seconds[command] / seconds["plain"]
        yield "`DebugMode` with tensor hashes ÷ a plain step", "for comparison", seconds["debugged"] / seconds["plain"]


def guards(settings: Settings) -> Iterator[Ratio]:
    contenders = {
        "plain": settings.contender(settings.small("train")),
        "guarded": settings.contender(settings.small("train", *_TRAIN_SDC)),
    }
    with in_turns(contenders, settings.rounds, launches_twice=settings.is_on_the_cpu) as seconds:
        yield "a step with the three TrainSDC guards ÷ a plain one", "≤ 1.07", seconds["guarded"] / seconds["plain"]


def own_loop(settings: Settings) -> Iterator[Ratio]:
    """`Guarded` with its default guards. On a GPU, one rank."""
    torchrun = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"
    layouts = {"one rank": ("plain", ()), "DDP": ("ddp", torchrun), "FSDP2": ("fsdp", torchrun)}
    for name, (how, launcher) in islice(layouts.items(), None if settings.is_on_the_cpu else 1):
        jobs = {
            kind: settings.contender((sys.executable, *launcher, _LOOP, each, settings.device, "{out}"))
            for kind, each in (("plain", how), ("guarded", f"{how}-guarded"))
        }
        with in_turns(jobs, settings.rounds, launches_twice=settings.is_on_the_cpu) as seconds:
            plain, guarded = jobs.values()
            yield f"a `Guarded` step ÷ a plain one, {name}", "≤ 1.05", seconds["guarded"] / seconds["plain"]
            yield f"its peak resident memory ÷ a plain rank's, {name}", "", [guarded.peak_bytes / plain.peak_bytes]
