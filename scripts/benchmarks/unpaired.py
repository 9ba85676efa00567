"""One rank with no partner: the built-in job against `transformers`, and what watching and guards cost."""

import sys
from collections.abc import Iterator
from pathlib import Path

from scripts.benchmarks.runs import Ratio, Settings
from scripts.benchmarks.turns import PAIRING, in_turns

_TRAIN_SDC = [word for name in ("qk-recompute", "residual-gain", "gradient-scaling") for word in ("--guard", name)]


def script(settings: Settings) -> Iterator[Ratio]:
    def loop(how: str) -> tuple[str, ...]:
        return sys.executable, str(Path(__file__).with_name("llama_loop.py")), how, settings.device, "{out}"

    contenders = {
        "plain": settings.contender(loop("plain")),
        "watched": settings.contender((*PAIRING, "record", "--trace", "trace", "--", *loop("plain"))),
        "debugged": settings.contender(loop("debug-mode")),
        "ours": settings.contender(settings.small("train")),
    }
    with in_turns(contenders, settings.rounds) as seconds:
        yield "our tokens a second ÷ `transformers` with fused AdamW", "≥ 1.0", seconds["plain"] / seconds["ours"]
        yield (
            "a checked step of that `transformers` script ÷ a plain one",
            "≤ 1.07",
            seconds["watched"] / seconds["plain"],
        )
        yield "`DebugMode` with tensor hashes ÷ a plain step", "for comparison", seconds["debugged"] / seconds["plain"]


def guards(settings: Settings) -> Iterator[Ratio]:
    contenders = {
        "plain": settings.contender(settings.small("train")),
        "guarded": settings.contender(settings.small("train", *_TRAIN_SDC)),
    }
    with in_turns(contenders, settings.rounds) as seconds:
        yield "a step with the three TrainSDC guards ÷ a plain one", "≤ 1.07", seconds["guarded"] / seconds["plain"]
