"""One attention layer, three ways. `eager` and `fused` only round differently, and `unmasked` has a bug.

pairing diff 'python examples/attention.py eager' 'python examples/attention.py fused'
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn


class Attention(nn.Module):
    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind, self.project, self.out = kind, nn.Linear(64, 192), nn.Linear(64, 64)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.project(x).unflatten(-1, (3, 4, 16)).permute(2, 0, 3, 1, 4)
        if self.kind == "eager":
            future = torch.ones(32, 32, dtype=torch.bool).triu(1)
            heads = (q @ k.mT / 4).masked_fill(future, -torch.inf).softmax(-1) @ v
        else:
            heads = F.scaled_dot_product_attention(q, k, v, is_causal=self.kind == "fused")
        return self.out(heads.transpose(1, 2).flatten(2))


torch.manual_seed(0)
model = nn.Sequential()
model.embed, model.attention, model.head = nn.Embedding(100, 64), Attention(sys.argv[1]), nn.Linear(64, 100)
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(10):
    tokens = torch.randint(100, (4, 33))
    F.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:]).backward()
    optimizer.step()
    optimizer.zero_grad()
