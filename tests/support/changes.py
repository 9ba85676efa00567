"""The grid that `pairing diff` is scored on: changes to `scripts/changed.py` that only round otherwise, and bugs."""

import runpy
import shlex
import sys
from typing import NamedTuple

from pairing.probe.keys import Role
from tests.support.memory import run_diff
from tests.support.programs import SCRIPTS

_ON_TWO_RANKS = {"ddp", "averaged", "summed"}
_OF_A_PROCESS = {*_ON_TWO_RANKS, "compiled", "two-threads", "no-onednn", "no-simd", "other-torch"}
_ATTENTION, _NORM = "model.layers.1.self_attn", "model.layers.1.input_layernorm"


class Change(NamedTuple):
    model: str
    suspect: str
    reference: str = ""
    place: str = ""
    """Of a bug: its phase, and a pattern for its site."""

    def __str__(self):
        return f"{self.model}: {self.suspect or 'plain'} against {self.reference or 'plain'}"

    @property
    def sides(self):
        return self.reference.split(), self.suspect.split()

    @property
    def takes_processes(self):
        return bool(_OF_A_PROCESS & {*self.reference.split(), *self.suspect.split()})

    def diff_in_memory(self, folder, **options):
        train = runpy.run_path(str(SCRIPTS / "changed.py"))["train"]
        return run_diff(folder, lambda role: train(self.model, *self.sides[role is Role.SUSPECT]), **options)

    def commands(self, script=SCRIPTS / "changed.py", other_python=None):
        for changes in self.sides:
            words = [other_python if "other-torch" in changes else sys.executable]
            if _ON_TWO_RANKS.intersection(changes):
                words += "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"
            if "no-simd" in changes:
                words.insert(0, "ATEN_CPU_CAPABILITY=default")
            yield shlex.join([*words, str(script), self.model, *changes])


HARMLESS = (
    Change("llama", "", "eager"),
    Change("llama", "own-attention"),
    Change("llama", "fused-norm"),
    Change("llama", "compiled"),
    Change("llama", "", "compiled"),
    Change("llama", "two-threads"),
    Change("llama", "no-simd"),
    Change("llama", "fused"),
    Change("llama", "foreach clips", "clips eager"),
    Change("llama", "autocast"),
    Change("llama", "eager", "autocast"),
    Change("llama", "autocast eager", "autocast"),
    Change("llama", "autocast compiled"),
    Change("llama", "bfloat16"),
    Change("llama", "checkpointing eager"),
    Change("llama", "averaged eager", "ddp"),
    Change("llama", "other-torch"),
    Change("convnet", "channels-last"),
    Change("convnet", "no-onednn"),
    Change("convnet", "two-threads"),
    Change("convnet", "compiled"),
    Change("convnet", "autocast"),
    Change("convnet", "float64"),
    Change("convnet", "fused"),
    Change("convnet", "dropout channels-last", "dropout"),
    Change("convnet", "other-torch"),
)
BUGS = (
    Change("llama", "no-mask", place=f"forward {_ATTENTION}"),
    Change("llama", "mask-off-by-one", place=f"forward {_ATTENTION}"),
    Change("llama", "scale", place=f"forward {_ATTENTION}"),
    Change("llama", "scale-by-2%", "eager", f"forward {_ATTENTION}"),
    Change("llama", "interleaved-rotary", place=f"forward {_ATTENTION}"),
    Change("llama", "tiled-heads", place=f"forward {_ATTENTION}"),
    Change("llama", "bfloat16-softmax", place=f"forward {_ATTENTION}"),
    Change("llama", "bfloat16-norm", place=f"forward {_NORM}"),
    Change("llama", "epsilon", place="forward model.layers.0.input_layernorm"),
    Change("llama", "rotary-base", place="forward model.rotary_emb"),
    Change("llama", "bfloat16-rotary", place="forward model.rotary_emb"),
    Change("llama", "swapped-gate", place="forward model.layers.1.mlp"),
    Change("llama", "unshifted-labels", place="forward loss"),
    Change("llama", "wrong-count", place="forward loss"),
    Change("llama", "wrong-slope", place="backward model.layers.1.mlp.act_fn"),
    Change("llama", "detached-variance", place=f"backward {_NORM}"),
    Change("llama", "summed", "ddp", "reduced *"),
    Change("llama", "clips by-largest", "clips", "reduced *"),
    Change("llama", "decay-all", place="update *norm.weight"),
    Change("llama", "adam-epsilon fused", place="update *"),
    Change("llama", "autocast no-mask", place=f"forward {_ATTENTION}"),
    Change("llama", "autocast scale", "autocast", f"forward {_ATTENTION}"),
    Change("llama", "autocast rotary-base", place="forward model.rotary_emb"),
    Change("llama", "autocast wrong-slope", place="backward model.layers.1.mlp.act_fn"),
    Change("llama", "autocast bfloat16-norm", "autocast", f"forward {_NORM}"),
    Change("llama", "autocast bfloat16-softmax", "autocast", f"forward {_ATTENTION}"),
    Change("convnet", "no-bias", place="forward head"),
    Change("convnet", "epsilon", place="forward blocks.1.norm"),
    Change("convnet", "reflected-padding", place="forward blocks.1.conv"),
    Change("convnet", "tanh-gelu", place="forward blocks.1.act"),
    Change("convnet", "transposed", place="forward pool"),
    Change("convnet", "more-dropout", "dropout", "forward drop"),
    Change("convnet", "pixel-range", place="input ConvNet"),
    Change("convnet", "label-smoothing", place="forward loss"),
    Change("convnet", "momentum", place="update blocks.1.norm.running_*"),
    Change("convnet", "nesterov", place="update *"),
    Change("convnet", "decay-all", place="update stem.bias"),
    Change("convnet", "autocast no-bias", place="forward head"),
    Change("convnet", "autocast tanh-gelu", "autocast", "forward blocks.1.act"),
)
