"""Trains a model with the changes that its arguments name: `changed.py llama|convnet CHANGE...`.

Some changes only round otherwise, and some are bugs. None alters anything outside its own model, so that two
threads can each train one.
"""

import os
import sys
import threading
from contextlib import nullcontext
from functools import partial
from types import MethodType

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

DEVICE = os.environ.get("DEVICE", "cpu")
_seeding = threading.Lock()


class WrongSlope(torch.autograd.Function):
    """SiLU, whose backward pass forgets the derivative of the sigmoid."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return F.silu(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].sigmoid()


def attention(changes, self, hidden_states, position_embeddings, **_):
    def heads(projection):
        return projection(hidden_states).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)

    def rotated(x):
        cos, sin = (each.unsqueeze(1) for each in position_embeddings)
        if "interleaved-rotary" in changes:
            return x * cos + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * sin
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat((-second, first), -1) * sin

    q, k, v = rotated(heads(self.q_proj)), rotated(heads(self.k_proj)), heads(self.v_proj)
    k, v = (x.repeat(1, 2, 1, 1) if "tiled-heads" in changes else x.repeat_interleave(2, 1) for x in (k, v))
    scores = q @ k.mT * self.scaling
    if "no-mask" not in changes:
        ahead = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device)
        scores = scores.masked_fill(ahead.triu(2 if "mask-off-by-one" in changes else 1), -torch.inf)
    weights = scores.softmax(-1, dtype=torch.bfloat16 if "bfloat16-softmax" in changes else torch.float32)
    return self.o_proj((weights.to(v.dtype) @ v).transpose(1, 2).flatten(2)), None


def rms_norm(changes, self, x):
    if "fused-norm" in changes:
        return F.rms_norm(x, self.weight.shape, self.weight, self.variance_epsilon)
    wide = x.bfloat16() if "bfloat16-norm" in changes else x.float()
    variance = wide.pow(2).mean(-1, keepdim=True)
    variance = variance.detach() if "detached-variance" in changes else variance
    return self.weight * (wide * (variance + self.variance_epsilon).rsqrt()).to(x.dtype)


def llama(changes):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        use_cache=False,
        rms_norm_eps=1e-5 if "epsilon" in changes else 1e-6,
        rope_theta=500_000 if "rotary-base" in changes else 10_000,
        attention_dropout=0.1 if "dropout" in changes else 0,
        attn_implementation="eager" if "eager" in changes else "sdpa",
    )
    model = LlamaForCausalLM(config)
    last, rotary = model.model.layers[1], model.model.rotary_emb
    in_attention = {"no-mask", "mask-off-by-one", "bfloat16-softmax", "interleaved-rotary", "tiled-heads"}
    if changes & {*in_attention, "own-attention"}:
        last.self_attn.forward = MethodType(partial(attention, changes), last.self_attn)
    if changes & {"fused-norm", "bfloat16-norm", "detached-variance"}:
        last.input_layernorm.forward = MethodType(partial(rms_norm, changes), last.input_layernorm)
    last.self_attn.scaling = 1 / 32 if "scale" in changes else 33**-0.5 if "scale-by-2%" in changes else 32**-0.5
    if "bfloat16-rotary" in changes:
        rotary.inv_freq = rotary.inv_freq.bfloat16()
    if "wrong-slope" in changes:
        last.mlp.act_fn.forward = WrongSlope.apply
    if "swapped-gate" in changes:
        mlp = last.mlp
        mlp.forward = lambda x: mlp.down_proj(mlp.act_fn(mlp.up_proj(x)) * mlp.gate_proj(x))
    if "checkpointing" in changes:
        model.gradient_checkpointing_enable({"use_reentrant": "reentrant" in changes})

    def loss(model, data):
        tokens = torch.randint(256, (4, 32), generator=data).to(DEVICE)
        logits = model(input_ids=tokens).logits[:, :-1].flatten(0, 1).float()
        labels = tokens[:, :-1] if "unshifted-labels" in changes else tokens[:, 1:]
        total = F.cross_entropy(logits, labels.flatten(), reduction="sum")
        return total / (tokens.numel() if "wrong-count" in changes else len(logits))

    eps = 1e-6 if "adam-epsilon" in changes else 1e-8
    return model, loss, partial(torch.optim.AdamW, lr=1e-3, eps=eps)


class Residual(nn.Module):
    def __init__(self, changes):
        super().__init__()
        padding = "reflect" if "reflected-padding" in changes else "zeros"
        self.conv = nn.Conv2d(16, 16, 3, padding=1, padding_mode=padding)
        eps, momentum = 1e-3 if "epsilon" in changes else 1e-5, 0.9 if "momentum" in changes else 0.1
        self.norm, self.act = nn.BatchNorm2d(16, eps, momentum), nn.GELU("tanh" if "tanh-gelu" in changes else "none")

    def forward(self, x):
        return x + self.act(self.norm(self.conv(x)))


class ConvNet(nn.Module):
    def __init__(self, changes):
        super().__init__()
        self.stem, self.relu, self.pool = nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)
        self.blocks = nn.Sequential(Residual(set()), Residual(changes))
        self.rows = nn.GRU(16, 32, batch_first=True)
        self.drop = nn.Dropout(0.2 if "more-dropout" in changes else 0.1 if "dropout" in changes else 0)
        self.head = nn.Linear(32, 10)
        if "no-bias" in changes:
            self.head.bias = None
        if "transposed" in changes:
            self.pool.forward = lambda x: F.max_pool2d(x, 2).mT

    def forward(self, images):
        x = self.blocks(self.pool(self.relu(self.stem(images))))
        return self.head(self.drop(self.rows(x.mean(-1).mT)[0][:, -1]))


def convnet(changes):
    model = ConvNet(changes).to(
        memory_format=torch.channels_last if "channels-last" in changes else torch.contiguous_format
    )

    def loss(model, data):
        images = torch.rand(8, 3, 16, 16, generator=data) * (255 / 256 if "pixel-range" in changes else 1)
        labels = torch.randint(10, (8,), generator=data).to(DEVICE)
        logits = model(images.to(DEVICE, next(model.parameters()).dtype))
        return F.cross_entropy(logits, labels, label_smoothing=0.1 if "label-smoothing" in changes else 0)

    return model, loss, partial(torch.optim.SGD, lr=0.05, momentum=0.9, nesterov="nesterov" in changes)


def train(name, *changes, steps=12, on_model=None, on_step=None):
    changes, rank = set(changes), dist.get_rank() if dist.is_initialized() else 0
    with _seeding:
        torch.manual_seed(int("seed" in changes))
        model, loss_of, make_optimizer = {"llama": llama, "convnet": convnet}[name](changes)
    weights = list(model.to(DEVICE).parameters())
    for dtype in changes & {"bfloat16", "float64"}:
        for each in weights if name == "llama" else [*weights, *filter(torch.is_floating_point, model.buffers())]:
            each.data = each.data.to(getattr(torch, dtype))
    groups = [
        {"params": [each for each in weights if each.ndim > 1], "weight_decay": 0.1},
        {"params": [each for each in weights if each.ndim == 1], "weight_decay": 0.1 if "decay-all" in changes else 0},
    ]
    optimizer = make_optimizer(groups, fused="fused" in changes or None, foreach="foreach" in changes or None)
    if on_model:
        on_model(model)
    if "ddp" in changes:
        model = nn.parallel.DistributedDataParallel(model)
    if "compiled" in changes:
        model = torch.compile(model)
    data = torch.Generator().manual_seed(rank)
    for _ in range(steps):
        with torch.autocast(DEVICE, torch.bfloat16) if "autocast" in changes else nullcontext():
            loss = loss_of(model, data)
        loss.backward()
        for each in weights if changes & {"averaged", "summed"} else ():
            dist.all_reduce(each.grad)
            each.grad /= dist.get_world_size() if "averaged" in changes else 1
        if "clips" in changes:
            nn.utils.clip_grad_norm_(weights, 0.1, torch.inf if "by-largest" in changes else 2)
        optimizer.step()
        if on_step:
            on_step(loss)
        optimizer.zero_grad()


def start(arguments):
    torch.set_num_threads(2 if "two-threads" in arguments else 1)
    torch.backends.mkldnn.enabled = "no-onednn" not in arguments
    if "RANK" in os.environ:
        dist.init_process_group("gloo")


if __name__ == "__main__":
    start(sys.argv)
    train(*sys.argv[1:])
