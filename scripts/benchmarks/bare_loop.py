"""Trains `small` on XLA with no digests. `pairing train` takes them there, so that it cuts its graph as a pair does."""

import json
import sys
import time
from itertools import count
from pathlib import Path

import torch

from pairing.builtin.devices import open_device
from pairing.builtin.inputs import load_inputs
from pairing.builtin.mesh import Mesh
from pairing.builtin.trainer import Trainer
from pairing.config.job import Job
from pairing.probe.loop import train
from pairing.probe.tap import Tap
from pairing.probe.transfers import to_host

torch.set_num_threads(1)
job, tap, out = Job(model="small", seq_len=256, duration="1h"), Tap(), Path(sys.argv[1])
trainer = Trainer(job, load_inputs(job), Mesh(), open_device("xla", 0, 1)[0], tap)
out.mkdir()
with (out / "events.jsonl").open("w") as events:
    for step, loss in train(trainer, count(1), tap):
        to_host(loss)
        print(json.dumps({"event": "step", "step": step, "time": time.time()}), file=events, flush=True)
