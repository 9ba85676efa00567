"""The built-in job without a coordinator: in this process, or in real rank processes."""

import multiprocessing
import tempfile

import torch
import torch.distributed as dist

from pairing.builtin.flow import Flow
from pairing.builtin.inputs import load_inputs
from pairing.builtin.mesh import Mesh
from pairing.builtin.trainer import Trainer
from pairing.builtin.weights import gather_whole
from pairing.hardware.gpus import gpu_kind
from pairing.probe.loop import train
from pairing.probe.tap import Tap

NO_TAP = Tap()


class Spy(Tap):
    def __init__(self):
        self.shapes = {}

    def __call__(self, key, tensor):
        self.shapes[key] = tensor.shape
        return tensor


def trainer_for(job, mesh=None, tap=NO_TAP):
    return Trainer(job, load_inputs(job), mesh or Mesh(), torch.device("cpu"), tap)


def train_job(job, mesh=None, tap=NO_TAP):
    trainer = trainer_for(job, mesh, tap)
    return trainer, [loss.item() for _, loss in train(trainer, range(1, job.planned_steps + 1), tap)]


def _as_rank(function, job, rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=job.num_ranks)
    torch.save(function(job, Mesh.of_process_group(job.tp, job.dp)), f"{folder}/{rank}")


def on_ranks(function, job):
    """What `function(job, mesh)` returns on each rank."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with tempfile.TemporaryDirectory() as folder:
        ranks = [context.Process(target=_as_rank, args=(function, job, n, folder)) for n in range(job.num_ranks)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
        return [torch.load(f"{folder}/{number}") for number in range(job.num_ranks)]


def train_and_measure(job, mesh):
    trainer, losses = train_job(job, mesh, spy := Spy())
    return {
        "losses": losses,
        "weights": gather_whole(trainer.inputs.architecture, trainer.model.weights, mesh.tp),
        "held": sum(weight.numel() for weight in trainer.model.weights.values()),
        "owned": sum(moment.numel() for moment in trainer.optimizer.second_moments.values()),
        "stream_lengths": {shape[0] for key, shape in spy.shapes.items() if key.site == "layers.0"},
    }


def logits_and_gradients(job, mesh):
    """This rank's logits in step 1, and the whole gradients."""
    trainer = trainer_for(job, mesh)
    batch = trainer.inputs.dataset.batch(trainer.inputs.dataset.draw(job.seed, 1, job.batch_size))
    parts = {name: torch.empty_like(weight) for name, weight in trainer.model.weights.items()}
    trainer.optimizer.gather(trainer.compute(1, NO_TAP).shards, into=parts)
    logits = trainer.model.logits(batch, Flow(mesh, NO_TAP, step=1)).detach()
    return logits, gather_whole(trainer.inputs.architecture, parts, mesh.tp)


def summed_on_a_gpu(_job, mesh):
    parts = torch.tensor([[1.0, 2.0**24, 2.0**24], [2.0**24, 1.0, -(2.0**24)], [-(2.0**24), -(2.0**24), 1.0]])
    return mesh.world.reduce_scatter(parts[mesh.world.rank].to(gpu_kind())).tolist()
