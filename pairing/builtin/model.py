"""A Llama-family decoder, as one tensor-parallel rank computes it.

Activations are [S, B, H]: sequence, batch, width. Between layers a rank holds S/tp of the sequence.
Inside one it holds the whole sequence, and 1/tp of the heads, the MLP or the vocabulary.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from pairing.builtin.architecture import Architecture
from pairing.builtin.data import Batch
from pairing.builtin.flow import Flow


@dataclass(frozen=True)
class Llama:
    architecture: Architecture
    weights: dict[str, Tensor]

    def logits(self, batch: Batch, flow: Flow) -> Tensor:
        """[S, B, V/tp]: this rank's part of the vocabulary."""
        rotation = self._rotation(batch.positions)
        x = flow.probe("embed", flow.leave("embed", self._embed(batch.inputs, flow)), forward=False)
        for layer in range(self.architecture.num_layers):
            attention, mlp = f"layers.{layer}.attention", f"layers.{layer}.mlp"
            inputs = flow.enter(attention, self._norm(f"{attention}_norm", x))
            mixed = x + flow.leave(attention, self._attention(attention, inputs, rotation, batch.mask, flow))
            inputs = flow.enter(mlp, self._norm(f"{mlp}_norm", mixed))
            x = flow.block(f"layers.{layer}", x, mixed + flow.leave(mlp, self._mlp(mlp, inputs, flow)))
        head = self.weights["embed.weight" if self.architecture.tied else "head.weight"]
        inputs = flow.enter("head", self._norm("norm", x))
        return flow.probe("head", F.linear(inputs, head[: len(self._vocabulary(flow))]), backward=False)

    def token_losses(self, batch: Batch, flow: Flow, z_loss: float = 0) -> Tensor:
        """[S/tp, B]: the cross-entropy of each token in this rank's part of the sequence."""
        logits = self.logits(batch, flow).float()
        local, is_mine = self._own(batch.targets, flow)
        # Each rank fills its own slot with its log-sum-exp, and the last with the target's logit if it
        # has that. Summing the slots over ranks then moves tp + 1 numbers a token, not the vocabulary.
        slots = [torch.zeros_like(logits[..., 0])] * flow.mesh.tp.size
        slots[flow.mesh.tp.rank] = logits.logsumexp(-1)
        slots.append(logits.gather(-1, local[..., None])[..., 0].where(is_mine, 0))
        summed = flow.scatter(torch.stack(slots, dim=-1))
        normalizer = summed[..., :-1].logsumexp(-1)
        return normalizer - summed[..., -1] + z_loss * normalizer.square() if z_loss else normalizer - summed[..., -1]

    def _embed(self, tokens: Tensor, flow: Flow) -> Tensor:
        local, is_mine = self._own(tokens, flow)
        return F.embedding(local, self.weights["embed.weight"]).where(is_mine[..., None], 0)

    def _attention(
        self, site: str, x: Tensor, rotation: tuple[Tensor, Tensor], mask: Tensor | None, flow: Flow
    ) -> Tensor:
        def heads(name: str) -> Tensor:  # [S, B, heads, head_dim]
            projected = self._linear(f"{site}.{name}", x, flow).view(*x.shape[:2], -1, self.architecture.head_dim)
            is_normed = self.architecture.qk_norm and name != "value"
            return self._norm(f"{site}.{name}_norm", projected) if is_normed else projected

        query = flow.path(f"{site}.query", lambda: _rotate(heads("query"), *rotation))
        key = flow.path(f"{site}.key", lambda: _rotate(heads("key"), *rotation))
        query, key, value = (each.permute(1, 2, 0, 3) for each in (query, key, heads("value")))
        mixed = F.scaled_dot_product_attention(
            query, key, value, attn_mask=mask, is_causal=mask is None, enable_gqa=key.shape != query.shape
        )
        return self._linear(f"{site}.output", mixed.permute(2, 0, 1, 3).flatten(2), flow)

    def _mlp(self, site: str, x: Tensor, flow: Flow) -> Tensor:
        gate, up = self._linear(f"{site}.gate", x, flow), self._linear(f"{site}.up", x, flow)
        return self._linear(f"{site}.down", F.silu(gate) * up, flow)

    def _linear(self, site: str, x: Tensor, flow: Flow) -> Tensor:
        product, bias = flow.linear(site, x, self.weights[f"{site}.weight"]), self.weights.get(f"{site}.bias")
        return product if bias is None else product + bias

    def _norm(self, site: str, x: Tensor) -> Tensor:
        wide = x.float()
        scale = torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.architecture.norm_eps)
        return self.weights[f"{site}.weight"] * (wide * scale).to(x.dtype)

    def _rotation(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        half = self.architecture.head_dim // 2
        frequencies = 1 / self.architecture.rope_theta ** (torch.arange(half, device=positions.device) / half)
        if scaling := self.architecture.rope_scaling:
            factor, low, high, context = scaling
            # A frequency that turns `high` times in that context is kept, and one under `low` is divided by `factor`.
            kept = ((context * frequencies / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
            frequencies = frequencies * (kept + (1 - kept) / factor)
        angles = positions[..., None, None] * frequencies
        dtype = self.weights["embed.weight"].dtype
        return angles.cos().to(dtype), angles.sin().to(dtype)

    def _vocabulary(self, flow: Flow) -> range:
        """This rank's tokens. The last rank has fewer where tp does not divide the vocabulary."""
        rows = len(self.weights["embed.weight"])
        return range(self.architecture.vocab_size)[flow.mesh.tp.rank * rows :][:rows]

    def _own(self, tokens: Tensor, flow: Flow) -> tuple[Tensor, Tensor]:
        mine = self._vocabulary(flow)
        is_mine = (tokens >= mine.start) & (tokens < mine.stop)
        return (tokens - mine.start).where(is_mine, 0), is_mine


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1)
