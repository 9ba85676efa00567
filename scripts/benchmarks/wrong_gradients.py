"""A paired script with 1 GiB of gradients. The suspect's are right, then wrong in a few elements, then all wrong.

It writes how many bytes the suspect's peak memory grew by in the wrong steps.
"""

import os
import resource
import sys
from pathlib import Path

import torch

torch.set_num_threads(1)
torch.manual_seed(0)
is_suspect, right = os.environ["PAIRING_RUN"] == "2", torch.rand(32 << 20) + 1
parameters = [torch.nn.Parameter(torch.zeros_like(right)) for _ in range(8)]
optimizer, peaks = torch.optim.SGD(parameters, foreach=False), []
for parameter in parameters:
    parameter.grad = right.clone()
for wrong in (slice(0), slice(0), slice(5, 6), slice(None)):
    for parameter in parameters if is_suspect else ():
        parameter.grad[wrong] *= 1.001
    optimizer.step()
    peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10)
if is_suspect:
    Path(sys.argv[1]).write_text(str(peaks[3] - peaks[1]))
