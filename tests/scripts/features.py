"""Uses many of torch's less usual tensors and transforms in one loop. It prints the bits of what it computed."""

import copy
import io
import sys

import torch
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

torch.manual_seed(0), torch.set_num_threads(1)
with torch.device("meta"):
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Dropout(0.1))
for module in model.to_empty(device="cpu")[:2]:
    module.reset_parameters()
table, recurrent = nn.Embedding(9, 4, sparse=True), nn.LSTM(4, 4)
optimizer = torch.optim.SGD([*model.parameters(), *table.parameters(), *recurrent.parameters()], lr=0.1)
selective = {"context_fn": lambda: create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.MUST_SAVE)}
graphs = []


def counted(graph, _inputs):
    graphs.append(len(graph.graph.nodes))
    return graph


compiled = torch.compile(lambda x: model(x).tanh() * 2, backend=counted) if "compiled" in sys.argv else model
for tokens in torch.utils.data.DataLoader(torch.randint(9, (6,)), batch_size=2, num_workers=1):
    with torch.autocast("cpu", torch.bfloat16):
        x = compiled(table(tokens)).float()
    x = checkpoint(torch.sin, recurrent(x)[0], use_reentrant=False, **selective)
    x = x + torch.fft.ifft(torch.fft.fft(x).conj()).real + torch.func.vmap(torch.func.grad(torch.sum))(x.detach())
    with torch.inference_mode():
        copy.deepcopy(model)(x.to_sparse_csr().to_dense() + x.to_mkldnn().to_dense())
    torch.nested.nested_tensor([torch.ones(1, 2), torch.ones(2, 2)], layout=torch.jagged).sin().values()
    torch.quantize_per_tensor(x.detach(), 0.1, 0, torch.qint8).dequantize()
    torch.add(x.detach(), 1, out=torch.empty(0)).resize_(3).set_()
    if "compiled" in sys.argv:
        flex_attention(*[x.detach().expand(1, 1, 2, 4)] * 3)
    x.square().sum().backward()
    optimizer.step(), optimizer.zero_grad()
    torch.save(model.state_dict(), file := io.BytesIO())
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
print("computed", graphs, model[0].weight.detach().view(torch.int32).sum().item())
